"""Spans that follow OpenTelemetry's GenAI conventions: OTLP JSON, an SDK's console output, or Langfuse's export.

Each span of a model call holds the whole conversation so far, and the reply. So a span continues the thread that its
input starts with, and adds only what that thread lacks. Any other span begins a new thread.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from keepline.pipeline.transcripts import parts
from keepline.pipeline.transcripts.copies import call_id
from keepline.pipeline.transcripts.model import Builder, Json, LocatedValue, ThreadBuilder, entries, located
from keepline.pipeline.transcripts.parts import ChatMessage, PartsReader
from keepline.pipeline.transcripts.times import milliseconds
from keepline.pipeline.transcripts.usage import inclusive_usage
from keepline.schemas import jsontext
from keepline.schemas.vocabulary import SYSTEM_ROLES

_INPUT, _OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
_HOLDERS = (
    *("resourceSpans", "scopeSpans", "spans", "resourceLogs", "scopeLogs", "logRecords", "events"),
    *("resource_spans", "scope_spans", "observations"),
)
_STARTS = ("startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime", "timeUnixNano", "timestamp")
_ENDS = ("endTimeUnixNano", "end_time_unix_nano", "end_time", "endTime", *_STARTS)
# The span of a whole agent repeats the messages of the model calls inside it, and sums their usage.
_AGENT_OPERATIONS = ("invoke_agent", "invoke_workflow", "create_agent")
_MODEL_OPERATIONS = ("chat", "text_completion", "generate_content", "embeddings")


class _TraceSpan(NamedTuple):
    where: str
    attributes: Json
    start: object
    end: object
    id: object

    @property
    def has_messages(self) -> bool:
        return bool(self.attributes.get(_INPUT) or self.attributes.get(_OUTPUT))

    @property
    def model(self) -> object:
        return self.attributes.get("gen_ai.response.model") or self.attributes.get("gen_ai.request.model")

    @property
    def usage(self) -> Json:
        kinds = ("input", "cache_read.input", "cache_creation.input", "output")
        return inclusive_usage(*(self.attributes.get(f"gen_ai.usage.{kind}_tokens") for kind in kinds))


def recognises(record: Json) -> bool:
    return any(span.has_messages for span in _spans("", record))


def read(records: Sequence[LocatedValue], builder: Builder) -> None:
    builder.exempt("scores", "resource", "resourceAttributes", "scope")
    found = [span for where, record in records for span in _spans(where, record)]
    spans = [span for span in found if span.has_messages]
    calls = [span for span in spans if span.attributes.get("gen_ai.operation.name") not in _AGENT_OPERATIONS]
    threads = _Threads(builder)
    for span in sorted(calls or spans, key=lambda span: milliseconds(span.start) or 0):
        with located(span.where):
            threads.add(span)
    for span in found:
        if calls and not span.has_messages:
            # A framework and the SDK below it may each have a span for one call.
            builder.paid_elsewhere(span.usage, span.model, call_id(span.id, span.start, span.usage), is_echo=True)


class _Threads:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._count = 0
        # Each thread is kept under the digest of its conversation so far. `_openings` has its tools and system text.
        self._by_digest: dict[bytes, ThreadBuilder] = {}
        self._openings: dict[str, list[object]] = {}

    def add(self, span: _TraceSpan) -> None:
        attributes, reader = span.attributes, PartsReader(self._builder)
        given = [*reader.read("system", _parsed(attributes.get("gen_ai.system_instructions")))]
        given += _messages(reader, attributes, _INPUT)
        reply = _messages(reader, attributes, _OUTPUT)
        system = [each.message for each in given if _is_system(each)]
        asked = [each for each in given if not _is_system(each)]
        digests = _digests(asked + reply)
        scope = jsontext.dumps(attributes.get("gen_ai.conversation.id"))
        known = next((n for n in range(len(asked), 0, -1) if scope + digests[n] in self._by_digest), 0)
        thread = self._by_digest.pop(scope + digests[known]) if known else self._new_thread()
        self._by_digest[scope + digests[-1]] = thread
        thread.at(span.start)
        self._open(thread, _parsed(attributes.get("gen_ai.tool.definitions")), system)
        for messages, time in ((asked[known:], span.start), (reply, span.end)):
            thread.at(time)
            for message, origin, error in messages:
                thread.message(message, "openai-chat", origin, error)
        facts = (attributes.get("gen_ai.response.id"), span.id, span.start)
        id = call_id(*facts, span.usage, digests[-1]) if any(facts) else ""
        thread.paid_for(thread.take_reply(), span.usage, span.model, id)

    def _new_thread(self) -> ThreadBuilder:
        self._count += 1
        return self._builder.thread(str(self._count) if self._count > 1 else "")

    def _open(self, thread: ThreadBuilder, tools: object, system: list[Json]) -> None:
        stored = self._openings.setdefault(thread.name, [])
        if tools not in stored:
            stored.append(tools)
            thread.tools(tools, "openai-chat")
        for message in system:
            if message not in stored:
                stored.append(message)
                thread.message(message, "openai-chat")


def _is_system(each: ChatMessage) -> bool:
    return each.message["role"] in SYSTEM_ROLES


def _messages(reader: PartsReader, attributes: Json, name: str) -> list[ChatMessage]:
    read: list[ChatMessage] = []
    for where, message in entries(_parsed(attributes.get(name)) or [], name):
        with located(where):
            read += reader.read(message["role"], message["parts"])
    return read


def _digests(messages: list[ChatMessage]) -> list[bytes]:
    """A digest for each prefix of the conversation.

    Reasoning and call arguments are left out. When a reply is sent again in the next span, it has lost its reasoning
    and its arguments may be spaced differently.
    """
    digests = [b""]
    for message, _, _ in messages:
        calls = [(call["id"], call["function"]["name"]) for call in message.get("tool_calls") or ()]
        said = jsontext.dumps([message["role"], message["content"] or "", calls])
        digests.append(hashlib.sha256(digests[-1] + said).digest())
    return digests


def _spans(where: str, value: object) -> Iterator[_TraceSpan]:
    """The spans within `value` that hold messages, or that are of a model call."""
    if not isinstance(value, dict):
        return
    attributes = _observed(value) if "traceId" in value and "input" in value else _attributes(value.get("attributes"))
    if (
        attributes.get(_INPUT)
        or attributes.get(_OUTPUT)
        or attributes.get("gen_ai.operation.name") in _MODEL_OPERATIONS
    ):
        start, end = (next(filter(None, map(value.get, names)), None) for names in (_STARTS, _ENDS))
        id = value.get("spanId") or value.get("span_id") or value.get("context") or value.get("id")
        yield (span := _TraceSpan(where, attributes, start, end, id))
        if span.has_messages:
            return
    for key in _HOLDERS:
        if isinstance(value.get(key), list):
            for index, inner in enumerate(value[key]):
                yield from _spans(f"{where}: {key}[{index}]", inner)


def _observed(observation: Json) -> Json:
    """Langfuse moves a span's messages, model and usage out of its attributes."""
    metadata = _parsed(observation.get("metadata"))
    attributes = _attributes(metadata.get("attributes")) if isinstance(metadata, dict) else {}
    for name, key in ((_INPUT, "input"), (_OUTPUT, "output")):
        # A tool's input and output may be any text.
        listed = observation.get(key)
        listed = _parsed(listed) if isinstance(listed, str) and '"parts"' in listed else listed
        if isinstance(listed, list) and any(map(parts.is_message, listed)):
            attributes[name] = listed
    moved = {"request.model": "model", "usage.input_tokens": "inputUsage", "usage.output_tokens": "outputUsage"}
    return {f"gen_ai.{name}": observation.get(key) for name, key in moved.items()} | attributes


def _attributes(given: object) -> Json:
    """OTLP has a list of keys and typed values where an SDK prints an object."""
    if isinstance(given, list):
        return {str(pair.get("key")): _plain(pair.get("value")) for pair in given if isinstance(pair, dict)}
    return dict(given) if isinstance(given, dict) else {}


def _plain(typed: object) -> object:
    match typed:
        case {"arrayValue": {"values": list(values)}}:
            return [_plain(inner) for inner in values]
        case {"kvlistValue": {"values": values}}:
            return _attributes(values)
        case {"intValue": str(digits)} if digits.removeprefix("-").isdecimal() and len(digits) <= 20:
            return int(digits)
    return next(iter(typed.values()), None) if isinstance(typed, dict) else typed


def _parsed(value: object) -> Any:
    """An attribute is JSON text wherever a span cannot hold a structure. Text that is cut off is an error."""
    return jsontext.loads(value) if isinstance(value, str) and value.startswith(("[{", '{"', "[\n", "[]")) else value

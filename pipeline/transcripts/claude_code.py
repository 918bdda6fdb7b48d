"""Claude Code session logs."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from keepline.pipeline.transcripts.copies import call_id, is_random
from keepline.pipeline.transcripts.model import (
    Builder,
    Json,
    LocatedValue,
    ThreadBuilder,
    as_object,
    as_text,
    only,
)
from keepline.pipeline.transcripts.usage import beyond, disjoint_usage, model_call, whole_counts
from keepline.schemas.usage import Usage
from keepline.schemas.vocabulary import Origin

# The order of a turn's events. The log has them as they happened, with results between the assistant's pieces.
_PIECE, _RESULT, _AFTER = range(3)


def recognises(record: Json) -> bool:
    return record.get("type") in ("user", "assistant") and isinstance(record.get("message"), dict)


def read(records: Sequence[LocatedValue], builder: Builder) -> None:
    builder.exempt("toolUseResult", "tool_use_result")
    reader = _RecordReader(builder)
    for record in records:
        with builder.reading(record):
            reader.read(as_object(record.value))
    reader.add_the_rest()
    for conversation in reader.conversations.values():
        conversation.put_in_order()


class _Conversation:
    """Brings the pieces of each assistant message together, ahead of their results.

    The pieces stay separate events, which the assembler joins. If they were merged into one body, a message that was
    imported while half written would be published a second time once it was whole.
    """

    def __init__(self, thread: ThreadBuilder) -> None:
        self.thread = thread
        self._places: list[tuple[int, int]] = []
        self._turn = 0
        self._open_message: object = None
        self._call = ""

    def assistant(self, message: Json, record: Json) -> None:
        recorded = record["message"]
        identity = (recorded["id"], record.get("requestId")) if recorded.get("id") else None
        if identity is None or identity != self._open_message:
            self._turn += 1
            self._call = _call_id(record)
        self._open_message = identity
        if recorded.get("model") == "<synthetic>":
            self._add(message, "host", _PIECE)
            return
        self._add(message, None, _PIECE)
        # Each piece repeats the call's usage, with the output counted so far.
        self.thread.paid_for(self.thread.take_reply(), recorded.get("usage"), recorded.get("model"), self._call)

    def user(self, message: Json, origin: Origin | None, queued: bool = False) -> None:
        content = message["content"]
        answers = isinstance(content, list) and any(block["type"] == "tool_result" for block in content)
        if not (answers or origin or queued):
            self._open_message = None
        self._add(message, origin, _RESULT if answers else _AFTER)

    def put_in_order(self) -> None:
        placed = sorted(zip(self._places, self.thread.events, strict=True), key=lambda pair: pair[0])
        self.thread.events = [event for _, event in placed]

    def _add(self, message: Json, origin: Origin | None, phase: int) -> None:
        self.thread.message(message, "anthropic", origin)
        self._places.append((self._turn, phase))


class _RecordReader:
    def __init__(self, builder: Builder) -> None:
        self.conversations: dict[str, _Conversation] = {}
        self._builder = builder
        self._sidechains: dict[str, str] = {}
        self._seen: dict[str, object] = {}
        self._queue: deque[object] = deque()
        # Newer logs record a queued message twice: as it leaves the queue, and as an attachment.
        self._deliveries: Counter[tuple[str, str]] = Counter()
        # What `claude -p` prints at its end: the totals for each model, and the session that they are of.
        self._totals: Json = {}
        self._session: object = None

    def read(self, record: Json) -> None:
        conversation = self._conversation(record)
        conversation.thread.at(record.get("timestamp"))
        conversation.thread.began(record.get("cwd"), conversation.thread.name, record.get("forkedFrom"))
        kind = record.get("type")
        has_role = isinstance(record.get("message"), dict) and "role" in record["message"]
        if kind in ("user", "assistant") or "role" in record or has_role:
            self._message(record, conversation)
            report: Any = record.get("toolUseResult") or record.get("tool_use_result")
            match report:
                # A subagent's report has the usage of its last call, which may be all that is left of its log.
                case {"usage": dict(usage), "totalTokens": _}:
                    id = call_id(record.get("uuid"), report.get("agentId"), usage)
                    self._builder.paid_elsewhere(usage, report.get("resolvedModel"), id, is_echo=True)
        elif kind == "queue-operation":
            self._queue_operation(record, conversation)
        elif kind == "attachment" and record["attachment"].get("type") == "queued_command":
            self._deliver(record["attachment"]["prompt"], "attachment", conversation, _origin(record["attachment"]))
        else:
            self._builder.skip(kind, record)
            match record:
                # Some versions keep a subagent's conversation elsewhere, and show only its calls as they happen.
                case {"type": "progress", "data": {"message": {"message": {"usage": usage} as reply} as nested}}:
                    self._builder.paid_elsewhere(usage, reply.get("model"), _call_id(nested))
                case {"type": "result", "modelUsage": dict(totals)}:
                    self._totals, self._session = totals, record.get("session_id")
                # A piece of a streamed reply, and the progress of a task, repeat usage that is logged elsewhere.
                case {"type": "stream_event"} | {"subtype": "task_progress" | "task_notification"}:
                    pass
                case _:
                    self._builder.check_for_usage(kind, record)

    def add_the_rest(self) -> None:
        """The totals also cover calls that are not logged, such as those that summarise a web page."""
        if not self._totals:
            return
        turns = (event.call for each in self.conversations.values() for event in each.thread.events if event.call)
        calls = {call.id or call: call for call in (*self._builder.other_calls, *turns) if not call.is_echo}.values()
        # The totals mark a large window in the model's name.
        totals = {model.partition("[")[0]: counts for model, counts in self._totals.items()}
        if len(totals) < len(self._totals) or any(call.model not in totals for call in calls):
            self._builder.gap("the closing totals name other models than the replies do, so they are not counted")
            return
        for model, given in totals.items():
            counts = whole_counts(given, self._builder.gap)
            kinds = ("input", "cacheReadInput", "cacheCreationInput", "output")
            id = call_id(self._session, model) if self._session else ""
            if total := model_call(disjoint_usage(*(counts.get(f"{kind}Tokens") for kind in kinds)), model, id):
                rest = beyond(total.usage, sum((call.usage for call in calls if call.model == model), Usage()))
                if rest.prompt or rest.output:
                    self._builder.other_calls.append(total._replace(usage=rest, typical_prompt=0))

    def _conversation(self, record: Json) -> _Conversation:
        name = ""
        if record.get("isSidechain"):
            uuid = record.get("uuid", "")
            parent = record.get("parentUuid") or record.get("logicalParentUuid") or ""
            inherited = self._sidechains.get(parent) or f"agent-{uuid[:8]}"
            name = self._sidechains[uuid] = f"agent-{record['agentId']}" if record.get("agentId") else inherited
        elif record.get("parent_tool_use_id"):
            name = f"agent-{record['parent_tool_use_id']}"
        if name not in self.conversations:
            self.conversations[name] = _Conversation(self._builder.thread(name))
        return self.conversations[name]

    def _message(self, record: Json, conversation: _Conversation) -> None:
        recorded = as_object(record["message"])
        message = {"role": record["type"], "content": recorded["content"]} | only(recorded, "role")
        if uuid := record.get("uuid"):
            if self._seen.get(uuid) == message:
                self._builder.skip("repeated record")
                return
            self._seen[uuid] = message
        if message["role"] != "assistant":
            conversation.user(message, _origin(record))
        else:
            conversation.assistant(message, record)

    def _queue_operation(self, record: Json, conversation: _Conversation) -> None:
        """Follows the queue of messages that a person types during a turn.

        A dequeued message appears later as a user record. A removed one was shown to the model within the turn, so it
        is added here.
        """
        operation = record.get("operation")
        if operation == "enqueue":
            self._queue.append(record.get("content"))
        elif operation == "popAll":
            self._queue.clear()
        elif self._queue:
            content = record["content"] if record.get("content") in self._queue else self._queue[0]
            self._queue.remove(content)
            if operation == "remove" and content:
                self._deliver(content, "queue", conversation, None)
                return
        self._builder.skip("queue-operation", record)

    def _deliver(self, content: object, way: str, conversation: _Conversation, origin: Origin | None) -> None:
        text = _typed_text(content)
        other = "queue" if way == "attachment" else "attachment"
        self._deliveries[text, way] += 1
        if self._deliveries[text, way] > self._deliveries[text, other]:
            conversation.user({"role": "user", "content": content}, origin, queued=True)
        else:
            self._builder.skip("repeated record")


def _call_id(record: Json) -> str:
    """A copy of a reply may have another request's id, or none. But a proxy may give all its replies one short id."""
    reply = record["message"].get("id")
    if is_random(reply):
        return call_id(reply)
    if reply and record.get("requestId"):
        return call_id(reply, record["requestId"])
    if record.get("uuid") or record.get("timestamp"):
        return call_id(reply, record.get("uuid"), record.get("timestamp"))
    return call_id(reply, record["message"]) if reply else ""


def _typed_text(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(block.get("text") or as_text(block) for block in content)
    return as_text(content)


def _origin(record: Json) -> Origin | None:
    sender = record["origin"].get("kind") if isinstance(record.get("origin"), dict) else record.get("commandMode")
    return "host" if record.get("isMeta") or record.get("isCompactSummary") or sender == "task-notification" else None

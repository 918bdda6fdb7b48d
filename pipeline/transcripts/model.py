"""What a transcript is read into, and the builder that the readers of all formats share."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

from keepline.pipeline.formats.messages import message_from
from keepline.pipeline.formats.tools import tools_from
from keepline.pipeline.formats.unread import check_all_read
from keepline.pipeline.transcripts.copies import call_id, is_random
from keepline.pipeline.transcripts.times import milliseconds
from keepline.pipeline.transcripts.usage import ModelCall, header_text, model_call, model_name, side_runs, whole_counts
from keepline.schemas import headers, jsontext
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.limits import MAX_EVENT_BYTES
from keepline.schemas.usage import Asked, read_usage
from keepline.schemas.vocabulary import SYSTEM_ROLES, Format, Origin

Json = dict[str, Any]
_USAGE_FIELDS = ("usage", "modelUsage", "token_usage", "tokenUsage")


class NotATranscript(KeeplineError):
    """A well-formed file that holds no conversation. A caller that walks a folder may skip it."""


class UnknownFormat(NotATranscript):
    """A well-formed file in none of the formats that keepline knows."""


@dataclass(frozen=True)
class TranscriptEvent:
    id: str
    body: bytes
    headers: dict[str, str]
    # The model call that produced this event. If several events of one reply have it, the last has the fullest usage.
    call: ModelCall | None = None


@dataclass(frozen=True)
class Thread:
    """One conversation. The first of a transcript has the name ""."""

    name: str
    events: list[TranscriptEvent]
    # Where its host began to work, if the log says.
    folder: str = ""
    # The log says that another session's model started it, even if it has a file of its own.
    has_a_parent: bool = False
    # The log says that it began as a copy of another session.
    is_fork: bool = False

    @property
    def is_derived(self) -> bool:
        """Whether it may open with a copy of another conversation."""
        return self.is_fork or self.has_a_parent or self.is_subagent

    @property
    def calls(self) -> list[ModelCall]:
        return [event.call for event in self.events if event.call]

    @property
    def is_subagent(self) -> bool:
        """A thread that is named by a number is not a subagent, but a further session in the same file."""
        return bool(self.name) and not self.name.isdigit()


@dataclass(frozen=True)
class Transcript:
    source: str
    threads: list[Thread]
    notes: list[str]
    # Usage that belongs to none of the messages, such as that of a subagent whose conversation is not in the file.
    other_calls: list[ModelCall] = field(default_factory=list)
    # Those of the notes that tell of something which could not be read, and whether a record was among it.
    gaps: list[str] = field(default_factory=list)
    is_damaged: bool = False
    # A hash of all that was read, by which a second copy of the file is known.
    digest: str = ""


class LocatedValue(NamedTuple):
    """A value from the file, and where it is in words that an error can use."""

    where: str
    value: Any


class ThreadBuilder:
    """Collects events in the order of the log, and gives each an id that it keeps when the log grows.

    An id covers the message and the conversation before it. Content alone would make the "yes" of a second file
    a duplicate of the first file's. System text and tool lists stand outside that chain, since hosts rewrite them
    (today's date) while the conversation stays the same.
    """

    def __init__(self, name: str, builder: "Builder") -> None:
        self.name = name
        self.time = ""
        self.folder, self.has_a_parent, self.is_fork = "", False, False
        self._builder = builder
        # The place in `events` of the newest assistant message that has no usage yet.
        self._reply: int | None = None
        self.events: list[TranscriptEvent] = []
        self._chain = b""
        self._standalone: Counter[bytes] = Counter()

    def at(self, time: object) -> None:
        """The log's time for the events that follow."""
        moment = milliseconds(time)
        self.time = "" if moment is None else headers.time_text(moment)
        if time and moment is None:
            self._builder.note("some times have no zone or cannot be read; those events get the time of the import")

    def began(self, folder: object, has_a_parent: object = False, is_fork: object = False) -> None:
        """Only the first folder counts, since a host may move about, and a fork repeats its parent's opening."""
        self.folder = self.folder or (folder if isinstance(folder, str) else "")
        self.has_a_parent |= bool(has_a_parent)
        self.is_fork |= bool(is_fork)

    def take_reply(self) -> int | None:
        """The place of the newest assistant message, unless it has been taken before."""
        reply, self._reply = self._reply, None
        return reply

    def paid(self, usage: object, model: object, logged_id: object = None) -> None:
        """What the log says of the model call that gave the newest assistant message. Any of it may be unknown.

        The call is known by a random id if the log has one, and otherwise by its time and the conversation up to it.
        """
        reply, counted = self.take_reply(), read_usage(whole_counts(usage, self._builder.gap))
        if is_random(logged_id):
            id = call_id(
                logged_id, counted, None if reply is None else hashlib.sha256(self.events[reply].body).digest()
            )
        else:
            history = self._chain if reply is None else self.events[reply].id
            id = call_id(logged_id, counted, self.time, history) if logged_id or self.time else ""
        self.paid_for(reply, usage, model, id)

    def paid_for(self, reply: int | None, usage: object, model: object, id: str) -> None:
        """As `paid`, for a reader that knows the call's id. It is empty if nothing in the log identifies the call."""
        if reply is None:
            self._builder.paid_elsewhere(usage, model, id)
            return
        event, counts = self.events[reply], whole_counts(usage, self._builder.gap)
        call = model_call(counts, model, id)
        self._builder.paid_aside(usage, model, id or call_id(event.id, self.name))
        labels = dict(event.headers)
        name, known_as = model_name(model), id if call and id else None
        if name or known_as:
            format = cast(Format, labels[headers.FORMAT])
            labels[headers.REQUEST] = headers.request_text(Asked(format=format, answered_by=name, call=known_as))
        if call:
            labels[headers.PAID] = header_text(counts)
        self.events[reply] = replace(event, headers=labels, call=call)

    def message(self, message: Json, format: Format, origin: Origin | None = None, error: bool = False) -> None:
        labels: dict[str, str] = {headers.FORMAT: format}
        if origin:
            labels[headers.ORIGIN] = origin
        if error:
            labels[headers.ERROR] = "true"
        with self._builder.checking():
            read = message_from(format, message)
            check_all_read(read)
            if read.role == "assistant":
                self._reply = len(self.events)
        self.add(jsontext.dumps(message), labels, chained=message.get("role") not in SYSTEM_ROLES)

    def system(self, content: object, format: Format) -> None:
        if content:
            self.message({"role": "system", "content": content}, format)

    def tools(self, tools: object, format: Format) -> None:
        if tools and isinstance(tools, list):
            with self._builder.checking():
                tools_from(tools)
            self.add(jsontext.dumps(tools), {headers.FORMAT: format, headers.KIND: "tools"}, chained=False)

    def add(self, body: bytes, labels: Mapping[str, str], chained: bool = True, id: str = "") -> None:
        if len(body) > MAX_EVENT_BYTES:
            raise KeeplineError("too_large", f"the message is larger than the limit of {MAX_EVENT_BYTES:,} bytes")
        digest = hashlib.sha256(body).digest()
        if chained:
            identity = self._chain = hashlib.sha256(self._chain + digest).digest()
        else:
            self._standalone[digest] += 1
            identity = hashlib.sha256(b"%d:%b" % (self._standalone[digest], digest)).digest()
        timed = {headers.TIME: self.time} if self.time else {}
        self.events.append(TranscriptEvent(id or f"import-{identity[:16].hex()}", body, {**labels, **timed}))


class Builder:
    """Collects a transcript's threads and notes.

    With `partial`, a message that the server would reject is no error here. It is kept, and the server rejects it.
    A record that cannot be read at all is left out, with a note.
    """

    def __init__(self, partial: bool = False) -> None:
        self._notes: dict[str, None] = {}
        self._gaps: dict[str, None] = {}
        self._faults: list[str] = []
        self._rejected: list[str] = []
        self._partial = partial
        self.other_calls: list[ModelCall] = []
        # What `coverage.py` should not expect to find in any event: values by their `id()`, and fields by their name.
        self.skipped_values: set[int] = set()
        self.exempt_fields: set[str] = set()
        self._threads: dict[str, ThreadBuilder] = {}
        self._skipped: Counter[str] = Counter()

    def thread(self, name: str = "") -> ThreadBuilder:
        if name not in self._threads:
            self._threads[name] = ThreadBuilder(name, self)
        return self._threads[name]

    def note(self, text: str) -> None:
        """Tell the user, once however often it happens."""
        self._notes[text] = None

    def gap(self, text: str) -> None:
        """Tell the user of something that the file should hold, but that could not be read."""
        self._notes[text] = self._gaps[text] = None

    def unreadable(self, error: KeeplineError) -> None:
        """A record cannot be read. The error says where and why."""
        if not self._partial:
            raise error
        self._faults.append(error.message)

    @contextmanager
    def reading(self, record: LocatedValue) -> Iterator[None]:
        try:
            with located(record.where):
                yield
        except KeeplineError as error:
            self.unreadable(error)
            self.skipped_values.add(id(record.value))

    def check_for_usage(self, kind: object, record: Json) -> None:
        """Hosts gain new kinds of record. One that has token counts must not be passed over in silence."""
        holders = [record, *(inner for inner in record.values() if isinstance(inner, dict))]
        if any(isinstance(holder.get(name), dict) and holder[name] for holder in holders for name in _USAGE_FIELDS):
            self.gap(f"records of the kind {quoted(kind)} have usage that keepline does not know; it is not counted")

    def exempt(self, *fields: str) -> None:
        """Name fields that hold a host's bookkeeping, or a second copy of what is read from elsewhere."""
        self.exempt_fields.update(fields)

    def hold_back(self, running: Sequence[LocatedValue]) -> None:
        """Leave out the end of a log, which its host is still changing in place."""
        self.gap(f"{running[0].where} is still running, so it and what follows were left out; import again later")
        self.skipped_values.update(id(value) for _, value in running)

    def paid_elsewhere(self, usage: object, model: object, id: str, is_echo: bool = False) -> None:
        """A call that gave none of the log's messages."""
        if call := model_call(whole_counts(usage, self.gap), model, id):
            self.other_calls.append(call._replace(is_echo=is_echo))
        if not is_echo:
            self.paid_aside(usage, model, id)

    def paid_aside(self, usage: object, model: object, id: str) -> None:
        """The calls that a provider made on its own while it answered one."""
        for position, run in side_runs(usage):
            # An advisor is another model, so it must not get this one's price.
            ran_on = run.get("model") or (None if run.get("type") == "advisor_message" else model)
            self.paid_elsewhere(run, ran_on, id and call_id(id, position))

    def paid_in_total(self, usage: object, model: object, id: str, requests: object = None) -> None:
        """The sum of a session's calls, where the log does not have them one by one."""
        if call := model_call(whole_counts(usage, self.gap), model, id):
            count = requests if isinstance(requests, int) and requests > 0 else 0
            typical = call.usage.prompt // count if count else 0
            self.other_calls.append(call._replace(requests=count or 1, typical_prompt=typical))

    @contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except KeeplineError as error:
            if not self._partial:
                raise
            self._rejected.append(error.message)

    def skip(self, kind: object, record: object = None) -> None:
        """Count a record that holds no message. If it is given, its text need not be found in any event."""
        self.skipped_values.add(id(record))
        plain = isinstance(kind, str) and kind.isprintable() and len(kind) <= 60
        self._skipped[str(kind) if plain else quoted(kind)] += 1

    def finish(self, source: str) -> Transcript:
        """With `partial`, a log that has usage but no messages gives a transcript without threads."""
        filled = sorted((thread for thread in self._threads.values() if thread.events), key=lambda t: t.name != "")
        if self._faults:
            self.gap(f"{_some(self._faults, 'record')} left out as unreadable: {_first(self._faults)}")
        if self._rejected:
            self.gap(f"{_some(self._rejected, 'message')} would be in no prompt: {_first(self._rejected)}")
        notes = list(self._notes)
        if self._skipped:
            counts = ", ".join(f"{count} {kind}" for kind, count in self._skipped.most_common(20))
            others = len(self._skipped) - 20
            notes.append(f"not messages, so left out: {counts}" + (f" and {others} more kinds" if others > 0 else ""))
        if not filled and not (self._partial and self.other_calls):
            if self._faults:
                raise bad_request(self._faults[0])
            raise NotATranscript("bad_request", "; ".join(["the file holds no messages", *notes]))
        digest = call_id([(one.id, one.headers, one.call) for each in filled for one in each.events], self.other_calls)
        threads = [
            Thread(one.name if index else "", _with_ids(one, digest), one.folder, one.has_a_parent, one.is_fork)
            for index, one in enumerate(filled)
        ]
        other_calls = [call._replace(id=call.id or call_id(digest, at)) for at, call in enumerate(self.other_calls)]
        return Transcript(source, threads, notes, other_calls, list(self._gaps), bool(self._faults), digest)


def _with_ids(thread: ThreadBuilder, digest: str) -> list[TranscriptEvent]:
    """A call that has neither an id nor a time may be another run of the same task. Only an equal file repeats it."""
    return [
        replace(event, call=event.call._replace(id=call_id(digest, thread.name, at)))
        if event.call and not event.call.id
        else event
        for at, event in enumerate(thread.events)
    ]


def _some(causes: list[str], noun: str) -> str:
    return f"1 {noun}" if len(causes) == 1 else f"{len(causes):,} {noun}s"


def _first(causes: list[str]) -> str:
    distinct = list(dict.fromkeys(causes))
    return "; ".join(distinct[:3]) + ("; and so on" if len(distinct) > 3 else "")


@contextmanager
def located(where: str) -> Iterator[None]:
    """Adds the place in the file to any error.

    Readers index records without checking their shape. The KeyError or TypeError that a wrong shape causes becomes an
    error for the user here.
    """
    prefix = f"{where}: " if where else ""
    try:
        yield
    except KeeplineError as error:
        raise KeeplineError(error.code, prefix + error.message) from None
    except KeyError as error:
        raise bad_request(f"{prefix}the field {quoted(error.args[0])} is missing") from None
    except (TypeError, AttributeError, IndexError) as error:
        raise bad_request(f"{prefix}a field has the wrong type ({error})") from None


def entries(values: object, path: str) -> list[LocatedValue]:
    if not isinstance(values, list):
        raise bad_request(f"{path} must be a list, not {quoted(values)}")
    return [LocatedValue(f"{path}[{index}]", value) for index, value in enumerate(values)]


def as_object(value: object) -> Json:
    if not isinstance(value, dict):
        raise bad_request(f"expected a JSON object, not {quoted(value)}")
    return value


def only(source: Json, *keys: str) -> Json:
    return {key: value for key, value in source.items() if key in keys}


def as_text(value: object) -> str:
    return value if isinstance(value, str) else jsontext.dumps(value).decode()


def chat_call(id: str, name: str, arguments: object) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": as_text(arguments)}}


def chat_assistant(content: object, calls: list[Json], reasoning: object = None) -> Json:
    message: Json = {"role": "assistant", "content": content or (None if calls else "")}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message

"""What a transcript is read into, and the builder that the readers of all formats share."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from keepline.schemas import headers, jsontext
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.limits import MAX_EVENT_BYTES
from keepline.schemas.vocabulary import Format, Origin

Json = dict[str, Any]


@dataclass(frozen=True)
class Event:
    id: str
    body: bytes
    headers: dict[str, str]


@dataclass(frozen=True)
class Thread:
    """One conversation. The first of a transcript has the name ""."""

    name: str
    events: list[Event]

    @property
    def is_subagent(self) -> bool:
        """The other threads are sessions of their own, named by their position in the file."""
        return bool(self.name) and not self.name.isdigit()


@dataclass(frozen=True)
class Transcript:
    source: str
    threads: list[Thread]
    notes: list[str]


class Entry(NamedTuple):
    """A value from the file, and where it is in words that an error can use."""

    where: str
    value: Any


class ThreadBuilder:
    """Collects events in the order of the log, and gives each an id that it keeps when the log grows.

    An id covers the message and the conversation before it. Content alone would make the "yes" of a second file
    a duplicate of the first file's. System text and tool lists stand outside that chain, since hosts rewrite them
    (today's date) while the conversation stays the same.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.events: list[Event] = []
        self._chain = b""
        self._standalone: Counter[bytes] = Counter()

    def message(self, message: Json, format: Format, origin: Origin | None = None, error: bool = False) -> None:
        labels: dict[str, str] = {headers.FORMAT: format}
        if origin:
            labels[headers.ORIGIN] = origin
        if error:
            labels[headers.ERROR] = "true"
        self.add(jsontext.dumps(message), labels, chained=message.get("role") not in ("system", "developer"))

    def system(self, content: object, format: Format) -> None:
        if content:
            self.message({"role": "system", "content": content}, format)

    def tools(self, tools: object, format: Format) -> None:
        if tools and isinstance(tools, list):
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
        self.events.append(Event(id or f"import-{identity[:16].hex()}", body, dict(labels)))


class Builder:
    def __init__(self, notes: list[str]) -> None:
        self.notes = notes
        self._threads: dict[str, ThreadBuilder] = {}
        self._skipped: Counter[str] = Counter()

    def thread(self, name: str = "") -> ThreadBuilder:
        if name not in self._threads:
            self._threads[name] = ThreadBuilder(name)
        return self._threads[name]

    def skip(self, kind: object) -> None:
        """Count a record that holds no message."""
        plain = isinstance(kind, str) and kind.isprintable() and len(kind) <= 60
        self._skipped[str(kind) if plain else quoted(kind)] += 1

    def finish(self, source: str) -> Transcript:
        filled = sorted((thread for thread in self._threads.values() if thread.events), key=lambda t: t.name != "")
        threads = [Thread(thread.name if index else "", thread.events) for index, thread in enumerate(filled)]
        notes = list(self.notes)
        if self._skipped:
            counts = ", ".join(f"{count} {kind}" for kind, count in self._skipped.most_common(20))
            others = len(self._skipped) - 20
            notes.append(f"not messages, so left out: {counts}" + (f" and {others} more kinds" if others > 0 else ""))
        if not threads:
            raise bad_request("; ".join(["the file holds no messages", *notes]))
        return Transcript(source, threads, notes)


@contextmanager
def located(where: str) -> Iterator[None]:
    """Name the place in any error. Readers index freely, so a record of another shape fails here, with its place."""
    prefix = f"{where}: " if where else ""
    try:
        yield
    except KeeplineError as error:
        raise KeeplineError(error.code, prefix + error.message) from None
    except KeyError as error:
        raise bad_request(f"{prefix}the field {quoted(error.args[0])} is missing") from None
    except (TypeError, AttributeError, IndexError) as error:
        raise bad_request(f"{prefix}a field has the wrong type ({error})") from None


def entries(values: object, path: str) -> list[Entry]:
    if not isinstance(values, list):
        raise bad_request(f"{path} must be a list, not {quoted(values)}")
    return [Entry(f"{path}[{index}]", value) for index, value in enumerate(values)]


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

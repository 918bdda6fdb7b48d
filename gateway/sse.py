"""Server-sent events. An event keeps its bytes, so that one that needs no change is passed on as it came."""

import re
from itertools import pairwise
from typing import Any, NamedTuple

from keepline.schemas import jsontext

_DATA = re.compile(rb"^data: ?(.*)$", re.MULTILINE)
_END = re.compile(rb"\r?\n\r?\n")


class ServerEvent(NamedTuple):
    raw: bytes
    # Empty for a comment, and for data that is not a JSON object.
    data: dict[str, Any]

    @classmethod
    def of(cls, raw: bytes) -> "ServerEvent":
        return cls(raw, json_object(b"\n".join(_DATA.findall(raw))))

    @property
    def is_done(self) -> bool:
        """OpenAI's formats end a stream with this."""
        return not self.data and self.raw.rstrip().endswith(b"[DONE]")


class EventSplitter:
    """Turns the chunks of a stream, which may end anywhere, into whole events. Together they have all its bytes."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, chunk: bytes) -> list[ServerEvent]:
        searched = max(len(self._rest) - 3, 0)
        self._rest += chunk
        ends = [match.end() for match in _END.finditer(self._rest, searched)]
        events = [ServerEvent.of(bytes(self._rest[start:end])) for start, end in pairwise([0, *ends])]
        del self._rest[: max(ends, default=0)]
        return events

    def last(self) -> list[ServerEvent]:
        """A stream's last event may lack its empty line."""
        return [ServerEvent.of(bytes(self._rest))] if self._rest else []


def json_object(text: bytes | str) -> dict[str, Any]:
    """Empty unless `text` is a JSON object."""
    try:
        value = jsontext.loads_trusted(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def unnamed_event(data: dict[str, Any]) -> bytes:
    return b"data: " + jsontext.dumps(data) + b"\n\n"


def named_event(data: dict[str, Any]) -> bytes:
    return f"event: {data.get('type')}\n".encode() + unnamed_event(data)

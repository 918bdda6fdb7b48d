"""Server-sent events. An event keeps its bytes, so that one that needs no change is passed on as it came."""

import re
from typing import Any, NamedTuple

from keepline.schemas import jsontext

_DATA = re.compile(rb"^data: ?(.*)$", re.MULTILINE)


class ServerEvent(NamedTuple):
    raw: bytes
    # Empty for a comment, and for data that is not a JSON object.
    data: dict[str, Any]


class EventSplitter:
    """Turns the chunks of a stream, which may end anywhere, into whole events."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> list[ServerEvent]:
        *whole, self._rest = (self._rest + chunk).replace(b"\r\n", b"\n").split(b"\n\n")
        return [ServerEvent(raw + b"\n\n", json_object(b"\n".join(_DATA.findall(raw)))) for raw in whole if raw]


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

"""`Keepline-Part`: an event or a reply above the server's max_payload travels in pieces."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from keepline.schemas import headers
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.limits import MAX_EVENT_BYTES, MAX_EVENT_PIECES

PIECE_BYTES = 512 * 1024
_HEADER = re.compile(r"([A-Za-z0-9_-]{1,64})/([1-9][0-9]{0,8}|end)")


class PieceName(NamedTuple):
    upload: str
    # From 1; None on the closing message.
    number: int | None

    def __str__(self) -> str:
        return f"{self.upload}/{self.number or 'end'}"


class Closing(msgspec.Struct, frozen=True):
    """The body of the message that closes an event sent in pieces."""

    count: Annotated[int, Meta(ge=1, le=MAX_EVENT_PIECES)]
    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")]
    # The sequence in the first piece's ack. It only saves a search.
    first: Annotated[int, Meta(ge=1, le=2**63 - 1)] = 1


def read_piece_name(value: str) -> PieceName:
    match = _HEADER.fullmatch(value)
    if not match:
        raise bad_request(f'{headers.PART} is {quoted(value)}; it must be "<upload>/<number>" or "<upload>/end"')
    return PieceName(match[1], None if match[2] == "end" else int(match[2]))


def split(body: bytes, max_payload: int) -> Iterator[bytes]:
    size = min(PIECE_BYTES, max_payload // 2)
    return (body[start : start + size] for start in range(0, len(body), size))


def check_event_size(size: int) -> None:
    if size > MAX_EVENT_BYTES:
        raise KeeplineError("too_large", f"the event is {size:,} bytes; the limit is {MAX_EVENT_BYTES:,} (64 MiB)")


def join(closing: Closing, pieces: Mapping[int, bytes]) -> bytes:
    numbers = range(1, closing.count + 1)
    check_event_size(sum(len(pieces.get(number, b"")) for number in numbers))
    for number in numbers:
        if number not in pieces:
            raise bad_request(f"part {number} of {closing.count} did not arrive before the closing message")
    body = b"".join(pieces[number] for number in numbers)
    if hashlib.sha256(body).hexdigest() != closing.sha256.lower():
        raise bad_request("the joined parts do not have the sha256 that the closing message gives")
    return body

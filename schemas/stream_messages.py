"""A message as it is read from a stream, and a place in a stream."""

import hashlib
from typing import NamedTuple

import msgspec


class Position(msgspec.Struct, frozen=True):
    """The last message applied from a stream, with enough to recognise it again."""

    seq: int = 0
    time_ns: int = 0
    sha256: bytes = b""


class StreamMessage(NamedTuple):
    """A message read from a stream. `headers` are its Keepline headers."""

    seq: int
    time_ns: int
    subject: str
    headers: dict[str, str]
    body: bytes

    @property
    def position(self) -> Position:
        return Position(self.seq, self.time_ns, hashlib.sha256(self.body).digest())

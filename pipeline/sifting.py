"""From one session's messages to its events, without a store: parts are joined, duplicates and stray acks dropped.

The store's writer applies the same rules to its tables. `keepline verify` holds the two against each other.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from keepline.pipeline import intake
from keepline.schemas import headers as header_names
from keepline.schemas import pieces
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Tag
from keepline.schemas.subjects import Scope


class Event(NamedTuple):
    """What takes a ref."""

    seq: int
    sha256: bytes
    headers: dict[str, str]
    body: bytes
    tag: Tag | None = None


class Sifter:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._seen: set[bytes] = set()
        self._uploads: dict[str, dict[int, bytes]] = {}

    def sift(self, seq: int, headers: dict[str, str], body: bytes) -> Event | None:
        """The event that a message completes, if any."""
        match intake.identify(self._scope, headers, body):
            case intake.Whole():
                return self._unless_seen(_event(seq, headers, body))
            case intake.Unusable():
                return _event(seq, headers, body)
            case intake.Piece(upload, number):
                self._uploads.setdefault(upload, {})[number] = body
            case intake.Closer(upload, closing):
                found = self._uploads.get(upload, {})
                try:
                    pieces.check_event_size(sum(map(len, found.values())))
                    whole = pieces.join(closing, found)
                except KeeplineError:
                    is_repeat = _identity(headers, bytes.fromhex(closing.sha256)) in self._seen
                    return None if is_repeat else _event(seq, headers, body)
                del self._uploads[upload]
                own = {name: value for name, value in headers.items() if name != header_names.PART}
                return self._unless_seen(_event(seq, own, whole))
        return None

    def _unless_seen(self, event: Event) -> Event | None:
        if identity := _identity(event.headers, event.sha256):
            if identity in self._seen:
                return None
            self._seen.add(identity)
        return event


def merged(wanted: Sequence[Event], logged: Sequence[Event]) -> list[Event] | None:
    """`wanted`, then what only `logged` has. None if `logged` begins with all of `wanted`, and so needs no change."""
    shared = 0
    while shared < min(len(wanted), len(logged)) and _is_same(wanted[shared], logged[shared]):
        shared += 1
    if shared == len(wanted):
        return None
    by_id = {_identity(event.headers, event.sha256) for event in wanted} - {b""}
    by_place = {(event.seq, event.sha256) for event in wanted}
    later = (event for event in logged[shared:] if (event.seq, event.sha256) not in by_place)
    return [*wanted, *(event for event in later if _identity(event.headers, event.sha256) not in by_id)]


def _is_same(one: Event, other: Event) -> bool:
    return one.sha256 == other.sha256 and one.headers.get(header_names.ID) == other.headers.get(header_names.ID)


def _event(seq: int, headers: dict[str, str], body: bytes) -> Event:
    return Event(seq, hashlib.sha256(body).digest(), headers, body)


def _identity(headers: dict[str, str], sha256: bytes) -> bytes:
    event_id = headers.get(header_names.ID)
    return hashlib.blake2b(sha256 + event_id.encode(), digest_size=16).digest() if event_id else b""

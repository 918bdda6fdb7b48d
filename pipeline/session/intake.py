"""From the messages in EVENTS to a session's events: pieces are joined, and repeats are dropped.

The store, the classifier, `verify` and the in-memory session must agree on this, so all of them ask here.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec

from keepline.schemas import headers as header_names
from keepline.schemas import pieces
from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.limits import MAX_NAME_BYTES
from keepline.schemas.pieces import Closing, read_piece_name
from keepline.schemas.records import Tag
from keepline.schemas.requests import read_request
from keepline.schemas.subjects import Scope

_ACK_FIELDS = frozenset({"stream", "seq", "duplicate", "domain", "error"})
_LONGEST_ACK = 1024
_DIGEST_BYTES = 16


class Whole(NamedTuple):
    """An event in one message."""


class StrayAck(NamedTuple):
    """The server's ack for a publish that named this session as its reply subject."""


class Piece(NamedTuple):
    upload: str
    number: int


class Closer(NamedTuple):
    upload: str
    closing: Closing


class Unusable(NamedTuple):
    """An event that is rejected without a tag."""

    reason: str


Arrival = Whole | StrayAck | Piece | Closer | Unusable


def identify(scope: Scope, headers: Mapping[str, str], body: bytes) -> Arrival:
    if not headers and _is_ack(body):
        return StrayAck()
    if not scope.within_limit:
        return Unusable(f"the agent's or session's name is longer than the limit of {MAX_NAME_BYTES} bytes")
    if header_names.PART not in headers:
        return Whole()
    try:
        upload, number = read_piece_name(headers[header_names.PART])
        return Closer(upload, read_request(body, Closing)) if number is None else Piece(upload, number)
    except KeeplineError as error:
        return Unusable(f"an event in parts: {error.message}")


def _is_ack(body: bytes) -> bool:
    if len(body) > _LONGEST_ACK or b'"stream"' not in body:
        return False
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except (msgspec.MsgspecError, RecursionError, UnicodeError):
        return False
    return "stream" in fields and "seq" in fields and fields.keys() <= _ACK_FIELDS


class Packed(NamedTuple):
    """An event's bytes as a store keeps them."""

    size: int
    compressed: bytes


class LoggedEvent(NamedTuple):
    """What takes a ref."""

    seq: int
    sha256: bytes
    headers: dict[str, str]
    body: bytes
    tag: Tag | None = None
    # Why it is rejected without waiting for a tag, and why it is rejected whatever its tag says.
    unusable: str = ""
    refused: str = ""
    # When the log stored it; 0 where that is not known.
    time_ms: int = 0
    # In place of the body, if the memory had it ready.
    packed: Packed | None = None

    def with_body(self, body: bytes) -> "LoggedEvent":
        """Its tag quotes the old body, so it has none, and is classified again."""
        return self._replace(body=body, sha256=hashlib.sha256(body).digest(), tag=None)


class Upload:
    """The pieces of one event. A piece that is sent again replaces the earlier one."""

    def __init__(self, found: Iterable[tuple[int, bytes]] = ()) -> None:
        self._pieces: dict[int, bytes] = {}
        self._size = 0
        for number, body in found:
            self.add(number, body)

    def add(self, number: int, body: bytes) -> None:
        self._size += len(body) - len(self._pieces.get(number, b""))
        pieces.check_event_size(self._size)
        self._pieces[number] = body

    def joined(self, closing: Closing) -> bytes:
        return pieces.join(closing, self._pieces)


class Memory(Protocol):
    """What is remembered of one session between its messages: open uploads, and the ids that were used."""

    def keep_piece(self, piece: Piece, body: bytes) -> None: ...

    def pieces_of(self, upload: str) -> Iterable[tuple[int, bytes]]: ...

    def packed(self, closer: Closer) -> Packed | None:
        """The event, if the memory has checked it against its hash already, so that its pieces need no joining."""

    def drop_pieces(self, upload: str) -> None: ...

    def keep_digest(self, event_id: str, digest: bytes) -> None: ...

    def digests_of(self, event_id: str) -> Collection[bytes]: ...


class _PlainMemory:
    def __init__(self) -> None:
        self._uploads: dict[str, dict[int, bytes]] = {}
        self._digests: dict[str, tuple[bytes, ...]] = {}

    def keep_piece(self, piece: Piece, body: bytes) -> None:
        self._uploads.setdefault(piece.upload, {})[piece.number] = body

    def pieces_of(self, upload: str) -> Iterable[tuple[int, bytes]]:
        return sorted(self._uploads.get(upload, {}).items())

    def packed(self, closer: Closer) -> None:
        return None

    def drop_pieces(self, upload: str) -> None:
        del self._uploads[upload]

    def keep_digest(self, event_id: str, digest: bytes) -> None:
        self._digests[event_id] = (*self.digests_of(event_id), digest)

    def digests_of(self, event_id: str) -> Collection[bytes]:
        return self._digests.get(event_id, ())


class Intake:
    def __init__(self, scope: Scope, memory: Memory | None = None) -> None:
        self._scope = scope
        self._memory = memory or _PlainMemory()

    def receive(self, seq: int, headers: dict[str, str], body: bytes) -> LoggedEvent | None:
        """The new event that the session's next message completes, if any."""
        match identify(self._scope, headers, body):
            case Whole():
                return self._unless_repeated(seq, hashlib.sha256(body).digest(), headers, body)
            case Unusable(reason):
                return LoggedEvent(seq, hashlib.sha256(body).digest(), headers, body, unusable=reason)
            case Piece() as piece:
                self._memory.keep_piece(piece, body)
            case Closer() as closer:
                return self._close(closer, seq, headers, body)
        return None

    def _close(self, closer: Closer, seq: int, headers: dict[str, str], body: bytes) -> LoggedEvent | None:
        sha256, packed = bytes.fromhex(closer.closing.sha256), self._memory.packed(closer)
        try:
            whole = b"" if packed else Upload(self._memory.pieces_of(closer.upload)).joined(closer.closing)
        except KeeplineError as error:
            if error.code == "corrupt":
                raise
            # A closing message sent twice finds its pieces gone, and is a repeat like any other.
            if sha256[:_DIGEST_BYTES] in self._memory.digests_of(headers.get(header_names.ID, "")):
                return None
            # An upload that failed does not use up its id: the publisher may send the event again.
            reason = f"an event in parts: {error.message}"
            return LoggedEvent(seq, hashlib.sha256(body).digest(), headers, body, unusable=reason)
        self._memory.drop_pieces(closer.upload)
        own = {name: value for name, value in headers.items() if name != header_names.PART}
        event = self._unless_repeated(seq, sha256, own, whole)
        return event and event._replace(packed=packed)

    def _unless_repeated(self, seq: int, sha256: bytes, headers: dict[str, str], body: bytes) -> LoggedEvent | None:
        refused = ""
        if event_id := headers.get(header_names.ID):
            earlier = self._memory.digests_of(event_id)
            if sha256[:_DIGEST_BYTES] in earlier:
                return None
            refused = f"the id {quoted(event_id)} was already used for other bytes" if earlier else ""
            self._memory.keep_digest(event_id, sha256[:_DIGEST_BYTES])
        return LoggedEvent(seq, sha256, headers, body, refused=refused)


def merged(wanted: Sequence[LoggedEvent], logged: Sequence[LoggedEvent]) -> list[LoggedEvent] | None:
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


def _is_same(one: LoggedEvent, other: LoggedEvent) -> bool:
    return one.sha256 == other.sha256 and one.headers.get(header_names.ID) == other.headers.get(header_names.ID)


def _identity(headers: dict[str, str], sha256: bytes) -> bytes:
    event_id = headers.get(header_names.ID)
    return hashlib.blake2b(sha256 + event_id.encode(), digest_size=16).digest() if event_id else b""

"""The store's tables, keys and encodings. docs/operations.md describes the format."""

import hashlib
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import msgspec
import zstandard

from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.session.log import Edit
from keepline.schemas.errors import KeeplineError
from keepline.schemas.limits import MAX_EVENT_BYTES
from keepline.schemas.records import Item, Sha256, Tag
from keepline.schemas.stream_messages import Position
from keepline.schemas.subjects import Scope

if TYPE_CHECKING:
    import lmdb

Transaction: TypeAlias = "lmdb.Transaction[bytes]"
Shape = TypeVar("Shape")

STORE_VERSION = 3
VERSION_KEY = b"version"
PROGRESS_KEY = b"progress"
# Before a scope key: how many events a copy will have, of a session that the store has nothing of yet.
AWAITED = b"awaited:"

NUMBER = struct.Struct(">Q")
PAIR = struct.Struct(">QQ")


@dataclass(slots=True)
class Tables:
    # Large values sit under counters, so that pages fill completely; the other tables point to them.
    meta: Any  # VERSION_KEY, PROGRESS_KEY, AWAITED. See also deletions.py
    sessions: Any  # scope key -> Ledger
    items: Any  # item number -> scope key + Item
    order: Any  # session number, position -> item number
    edits: Any  # session number, position -> Edit
    payloads: Any  # payload id -> compressed bytes
    hashes: Any  # sha256 -> payload id, number of events that use it
    ids: Any  # session number, hash of Keepline-Id, start of sha256 -> nothing
    waiting: Any  # session number, seq -> Waiting
    early_tags: Any  # seq, scope key, start of sha256 -> Tag
    pieces: Any  # session number, hash of upload name, piece number -> compressed bytes
    paths: Any = None  # hash of an agent and a key of a session's path, scope key -> nothing. See also spaces.py


TABLE_NAMES = tuple(field.name for field in fields(Tables))


class Progress(msgspec.Struct):
    """Committed together with the data, so that reading a message twice changes nothing."""

    store_id: str
    events: Position = Position()
    tags: Position = Position()
    sessions: int = 0
    items: int = 0
    payloads: int = 0
    # Pointers have been emitted for items up to this number.
    emitted: int = 0
    # Events up to this sequence had their pointers before this store was built.
    quiet_through: int = 0
    # Sessions removed so far. Assemblers drop what they hold of them when it changes.
    forgotten: int = 0
    # The newest message that overtook others, or that a replay of single sessions read. It may lie beyond `events`.
    ahead: Position = Position()
    # The EVENTS stream that it copies.
    stream: str = ""
    # The last probe that came through, and its tag. Probes are deleted from the log, so they never move `events`.
    probe: Position = Position()
    probe_tag: bytes = b""
    # What `forgotten` was when this file was made. While the two differ, its free pages hold text that was removed.
    scrubbed: int = 0

    @property
    def furthest(self) -> Position:
        return self.ahead if self.ahead.seq > self.events.seq else self.events


class Waiting(msgspec.Struct, array_like=True):
    """An event whose payload is stored, and that has no position yet."""

    seq: int
    sha256: Sha256
    bytes: int
    payload_id: int
    headers: dict[str, str]
    refused: str = ""
    tag: Tag | None = None
    time_ms: int = 0

    def offer(self, tag: Tag) -> bool:
        """Take the tag if it is this event's, and the first of a newer generation."""
        if is_better := self.sha256 == tag.sha256 and (self.tag is None or tag.generation > self.tag.generation):
            self.tag = tag
        return is_better


def decoder(shape: type[Shape], what: str) -> Callable[[bytes], Shape]:
    decode = msgspec.msgpack.Decoder(shape).decode

    def checked(value: bytes) -> Shape:
        try:
            return decode(value)
        except (msgspec.MsgspecError, UnicodeError):
            raise damaged(f"{what} cannot be read") from None

    return checked


encode = msgspec.msgpack.encode
decode_progress = decoder(Progress, "the record of its stream positions")
decode_ledger = decoder(Ledger, "a session's record")
decode_waiting = decoder(Waiting, "the record of an untagged event")
decode_edit = decoder(Edit, "the record of a retract or rewind")
decode_tag = decoder(Tag, "a tag")
_decode_item = decoder(Item, "an item record")

SCOPE_KEY_BYTES = 16
# Every session waits while the writer compresses, so what is huge gets less care. It then takes twice the room.
HUGE_BYTES, HASTY_LEVEL = 4 * 1024 * 1024, -20


def short_hash(text: str) -> bytes:
    """LMDB keys hold 511 bytes at most, so names and ids go in by their hash."""
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=SCOPE_KEY_BYTES).digest()


@lru_cache(maxsize=4096)
def scope_key(scope: Scope) -> bytes:
    return short_hash(str(scope))


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        self.compress_hastily = zstandard.ZstdCompressor(level=HASTY_LEVEL, write_checksum=True).compress
        self.compress_barely = zstandard.ZstdCompressor(level=-5000, write_checksum=True).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_codecs = _Codecs()


def compress(data: bytes) -> bytes:
    return _codecs.compress_hastily(data) if len(data) > HUGE_BYTES else _codecs.compress(data)


def compress_piece(data: bytes) -> bytes:
    """Little more than a copy with a checksum, since a piece is kept only until its event is whole."""
    return _codecs.compress_barely(data)


def decompress(data: bytes | None, what: str) -> bytes:
    if data is None:
        raise damaged(f"{what} is missing")
    try:
        # An event that was compressed piece by piece does not say how large it is.
        return _codecs.decompress(data, max_output_size=MAX_EVENT_BYTES)
    except (zstandard.ZstdError, MemoryError) as error:
        raise damaged(f"{what} cannot be read ({error})") from None


def encode_item(key: bytes, item: Item) -> bytes:
    return key + compress(encode(item))


def decode_item(value: bytes | None) -> Item:
    return _decode_item(decompress(value and value[SCOPE_KEY_BYTES:], "an item record"))


_DAMAGED, _REMEDY = "the store is damaged: ", ". Run `keepline replay --rebuild`, or delete it"


def damaged(what: str) -> KeeplineError:
    return KeeplineError("corrupt", f"{_DAMAGED}{what}{_REMEDY}")


def damage_of(error: KeeplineError) -> str:
    return error.message.removeprefix(_DAMAGED).removesuffix(_REMEDY)

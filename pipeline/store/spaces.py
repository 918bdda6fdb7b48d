"""The sessions of each space, as entries in the table `paths`, and each space's index on disk."""

import sqlite3
import struct
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.spaces.index import SPACE_INDEX_VERSION
from keepline.pipeline.spaces.members import Member, Space, is_among
from keepline.pipeline.store.files import shelf_folder
from keepline.pipeline.store.reader import Store, StoredLog, read_ledger, with_prefix
from keepline.pipeline.store.tables import SCOPE_KEY_BYTES, Tables, Transaction, scope_key, short_hash
from keepline.schemas.errors import KeeplineError
from keepline.schemas.refs import HANDLE_CHARS
from keepline.schemas.spaces import MAX_SPACE_EVENTS, MAX_SPACE_SESSIONS
from keepline.schemas.subjects import Scope, unescape

# An entry has a `Member`'s numbers, whether the session is busy, and its agent. So listing a space reads no ledger.
_NUMBERS = struct.Struct(">QQQQ")
_BUSY_AT, _AGENT_AT = _NUMBERS.size, _NUMBERS.size + 1
_LOCK_SECONDS = 10


def handle_of(scope: Scope) -> str:
    """What stands for a session in the refs that other sessions use. It says nothing of the session's name."""
    return scope_key(scope).hex()[:HANDLE_CHARS]


def space_keys(ledger: Ledger) -> list[bytes]:
    """Of its agent's own space, and of the one that a team may share. They name the indexes' folders too."""
    return [_key(ledger.space, agent) for agent in (ledger.agent, None)] if ledger.space else []


def note_member(txn: Transaction, tables: Tables, ledger: Ledger) -> None:
    for key in space_keys(ledger):
        is_busy = bool(ledger.waiting) or not ledger.may_be_served
        numbers = _NUMBERS.pack(ledger.number, ledger.head, ledger.revision, ledger.last_edit)
        txn.put(key + scope_key(ledger.scope), numbers + bytes([is_busy]) + ledger.agent.encode(), db=tables.paths)


def remove_member(txn: Transaction, tables: Tables, ledger: Ledger) -> None:
    for key in space_keys(ledger):
        txn.delete(key + scope_key(ledger.scope), db=tables.paths)


def _key(name: str, agent: str | None) -> bytes:
    # No agent's token has a space, so these are apart from the keys of paths.
    return short_hash(f" space {agent or ''} {name}")


class StoredSpaces:
    def __init__(self, store: Store) -> None:
        self.store, self._files = store, store.files
        self._variant = f"{SPACE_INDEX_VERSION} {unicodedata.unidata_version} {store.progress().store_id}"

    def members(self, space: Space, handle: str = "") -> list[Member]:
        entries = self._entries(space, handle)
        found = [Member(key.hex()[:HANDLE_CHARS], key, *_NUMBERS.unpack_from(value)) for key, value in entries]
        if len(found) > MAX_SPACE_SESSIONS or sum([member.head for member in found]) > MAX_SPACE_EVENTS:
            limits = f"{MAX_SPACE_SESSIONS:,} sessions or {MAX_SPACE_EVENTS:,} events"
            raise KeeplineError("too_large", f"the space has more than {limits} on one shard; forget some")
        return found

    def busy(self, space: Space, handle: str = "") -> list[Ledger]:
        """The members that have events without an item, or that are being written anew."""
        return list(
            filter(None, (self._ledger_at(key) for key, value in self._entries(space, handle) if value[_BUSY_AT]))
        )

    def _entries(self, space: Space, handle: str) -> list[tuple[bytes, bytes]]:
        prefix = _key(space.name, None if space.sharers else space.agent) + bytes.fromhex(handle)
        with self._files.read() as txn:
            found = [
                (key[-SCOPE_KEY_BYTES:], value) for key, value in with_prefix(txn, self._files.tables.paths, prefix)
            ]
        return [one for one in found if _is_a_sharer(one[1][_AGENT_AT:], space.sharers)] if space.sharers else found

    def _ledger_at(self, key: bytes) -> Ledger | None:
        with self._files.read() as txn:
            return read_ledger(txn, self._files.tables, key)

    def ledger_of(self, member: Member) -> Ledger:
        ledger = self._ledger_at(member.key)
        if ledger is None or ledger.number != member.number or not ledger.may_be_served:
            raise KeeplineError("behind", "a session of the space is being forgotten or written anew")
        return ledger

    def may_quote(self, name: str, handle: str, after: tuple[str, str] | None) -> list[Ledger]:
        """In a fixed order, from the session `after`. Of any agent, since the teams may have changed since a brief."""
        ledgers = self.ledgers_in(name, scope_key(Scope(*after)) + b"\0" if after else b"")
        return [one for one in ledgers if handle in one.quoted or one.waiting or not one.may_be_served]

    def ledgers_in(self, name: str, start: bytes) -> Iterator[Ledger]:
        """Of any agent, in the order of their keys, from the key `start`."""
        keys = (key for key, _ in self._entries(Space(name, "", ("*",)), "") if key >= start)
        return filter(None, map(self._ledger_at, keys))

    def log(self, ledger: Ledger) -> StoredLog:
        return self.store.log(ledger)

    def database(self, space: Space) -> tuple[sqlite3.Connection, object]:
        """The externalizer deletes its folder as it removes one of the space's sessions.

        A process that had read that session by then writes to a file that no longer has a name.
        """
        path = self._path(space)
        try:
            for folder in (path.parent.parent, path.parent):
                folder.mkdir(mode=0o700, exist_ok=True)
            path.touch(mode=0o600)
        except OSError as error:
            raise KeeplineError(
                "full", f"the space's index cannot be written to {path.parent}: {error.strerror}"
            ) from None
        database_id = self.database_id(space)
        return sqlite3.connect(
            f"{path.absolute().as_uri()}?mode=rw", _LOCK_SECONDS, check_same_thread=False, uri=True
        ), database_id

    def database_id(self, space: Space) -> object:
        # A file that is open keeps its number, even once it is deleted.
        with suppress(OSError):
            return self._path(space).stat().st_ino
        return None

    def discard_database(self, space: Space) -> None:
        for path in self._path(space).parent.glob(f"{self._path(space).name}*"):
            path.unlink(missing_ok=True)

    def _path(self, space: Space) -> Path:
        folder = shelf_folder(self._files.path) / _key(space.name, None if space.sharers else space.agent).hex()
        return folder / f"words.{short_hash(f'{self._variant} {space.sharers}').hex()}"


@lru_cache(maxsize=4096)
def _is_a_sharer(agent: bytes, sharers: tuple[str, ...]) -> bool:
    return is_among(unescape(agent.decode()), sharers)

"""Reading a store. Every call is its own short transaction, because a long one makes the file grow."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice
from typing import Any

from keepline.pipeline.session.intake import LoggedEvent
from keepline.pipeline.session.ledger import Ledger, as_tagged
from keepline.pipeline.session.log import Edit
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.tables import (
    AWAITED,
    NUMBER,
    PAIR,
    PROGRESS_KEY,
    SCOPE_KEY_BYTES,
    Progress,
    Tables,
    Transaction,
    Waiting,
    damaged,
    decode_edit,
    decode_item,
    decode_ledger,
    decode_progress,
    decode_waiting,
    decompress,
    scope_key,
)
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Item, Tag
from keepline.schemas.subjects import Scope

_ITEMS_A_TRANSACTION = 256


def with_prefix(txn: Transaction, table: Any, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
    cursor = txn.cursor(db=table)
    if cursor.set_range(prefix):
        for key, value in cursor:
            if not key.startswith(prefix):
                return
            yield key, value


class StoredLog:
    """One session's items and payloads."""

    def __init__(self, begin: Callable[[], AbstractContextManager[Transaction]], tables: Tables, number: int) -> None:
        self._begin = begin
        self._tables = tables
        self._number = number

    def item(self, position: int) -> Item:
        with self._begin() as txn:
            return self._read(txn, position)

    def items(self, first: int, last: int) -> Iterator[Item]:
        for start in range(first, last + 1, _ITEMS_A_TRANSACTION):
            with self._begin() as txn:
                stop = min(last + 1, start + _ITEMS_A_TRANSACTION)
                batch = [self._read(txn, position) for position in range(start, stop)]
            yield from batch

    def payload(self, item: Item | Waiting) -> bytes:
        what = f"the payload of ref {item.position}" if isinstance(item, Item) else "the payload of an untagged event"
        with self._begin() as txn:
            stored = txn.get(NUMBER.pack(item.payload_id), db=self._tables.payloads)
        payload = decompress(stored, what)
        if hashlib.sha256(payload).digest() != item.sha256:
            raise damaged(f"{what} fails its hash")
        return payload

    def edits(self) -> list[Edit]:
        with self._begin() as txn:
            found = with_prefix(txn, self._tables.edits, NUMBER.pack(self._number))
            return [decode_edit(value) for _, value in found]

    def _read(self, txn: Transaction, position: int) -> Item:
        number = txn.get(PAIR.pack(self._number, position), db=self._tables.order)
        if number is None:
            raise KeeplineError("not_found", f"ref {position} does not exist in this session")
        return decode_item(txn.get(number, db=self._tables.items))


class Store:
    def __init__(self, files: StoreFiles) -> None:
        self.files = files
        self._tables = files.tables

    def progress(self) -> Progress:
        with self.files.read() as txn:
            return read_progress(txn, self._tables)

    def ledger(self, scope: Scope) -> Ledger | None:
        with self.files.read() as txn:
            return read_ledger(txn, self._tables, scope_key(scope))

    def ledgers(self) -> Iterator[Ledger]:
        resume = b"\0"
        while True:
            with self.files.read() as txn:
                cursor = txn.cursor(db=self._tables.sessions)
                if not cursor.set_range(resume):
                    return
                resume, ledger = cursor.key() + b"\0", decode_ledger(cursor.value())
            yield ledger

    def log(self, ledger: Ledger) -> StoredLog:
        return StoredLog(self.files.read, self._tables, ledger.number)

    def settled(self, scope: Scope, seq: int) -> tuple[bool, Ledger | None]:
        """Whether every event of the session up to `seq` has its item, and the session as it stands."""
        with self.files.read() as txn:
            ledger = read_ledger(txn, self._tables, scope_key(scope))
            if (ledger is None or ledger.seq < seq) and read_progress(txn, self._tables).events.seq < seq:
                return False, ledger
            if ledger is None:
                return txn.get(AWAITED + scope_key(scope), db=self._tables.meta) is None, None
            if not ledger.may_be_served:
                return False, ledger
            if not ledger.waiting:
                return True, ledger
            key, _ = next(with_prefix(txn, self._tables.waiting, NUMBER.pack(ledger.number)))
            return PAIR.unpack(key)[1] > seq, ledger

    def awaits_a_copy(self, scope: Scope | None = None) -> bool:
        """Whether a copy is promised of this session, or of any, while the store has nothing of it."""
        with self.files.read() as txn:
            return any(with_prefix(txn, self._tables.meta, AWAITED + (scope_key(scope) if scope else b"")))

    def waiting_count(self) -> int:
        with self.files.read() as txn:
            return txn.stat(self._tables.waiting)["entries"]

    def waiting(self, ledger: Ledger) -> list[Waiting]:
        with self.files.read() as txn:
            found = with_prefix(txn, self._tables.waiting, NUMBER.pack(ledger.number))
            return [decode_waiting(value) for _, value in found]

    def untagged(self, through: int, at_once: int) -> Iterator[list[int]]:
        """The sequences, up to `through`, of events that wait for their own tag."""
        resume = b"\0"
        while True:
            with self.files.read() as txn:
                cursor = txn.cursor(db=self._tables.waiting)
                page = list(islice(cursor, at_once)) if cursor.set_range(resume) else []
            if not page:
                return
            resume = page[-1][0] + b"\0"
            held = (decode_waiting(value) for _, value in page)
            if seqs := [waiting.seq for waiting in held if waiting.tag is None and waiting.seq <= through]:
                yield seqs

    def events(self, scope: Scope) -> Iterator[LoggedEvent]:
        """All that the store has of a session, tagged or not."""
        ledger = self.ledger(scope)
        # In this order, so that an event admitted meanwhile is seen twice and not missed.
        waiting = self.waiting(ledger) if ledger else []
        if not (ledger := self.ledger(scope)):
            return
        log, seq = self.log(ledger), 0
        for item in log.items(1, ledger.head):
            tag, seq = Tag(item.seq, item.sha256, item.generation, "", as_tagged(item.reading)), item.seq
            yield LoggedEvent(item.seq, item.sha256, item.headers, log.payload(item), tag, time_ms=item.time_ms)
        for held in waiting:
            if held.seq > seq:
                yield LoggedEvent(
                    held.seq, held.sha256, held.headers, log.payload(held), held.tag, time_ms=held.time_ms
                )

    def totals(self) -> dict[str, int]:
        tables = {"sessions": self._tables.sessions, "events": self._tables.items, "untagged": self._tables.waiting}
        with self.files.read() as txn:
            return {name: txn.stat(table)["entries"] for name, table in tables.items()}

    def is_current(self, ledger: Ledger) -> bool:
        """False once the session was forgotten or written anew."""
        now = self.ledger(ledger.scope)
        return now is not None and now.number == ledger.number

    def complete_through(self) -> tuple[int, int]:
        """A sequence up to which every event has its item, and the number of the newest item."""
        with self.files.read() as txn:
            progress = read_progress(txn, self._tables)
            held = (PAIR.unpack(key)[1] - 1 for key in txn.cursor(db=self._tables.waiting).iternext(values=False))
            # An event that has overtaken others waits beyond the position.
            return min(chain(held, [progress.events.seq])), progress.items

    def items_after(self, number: int, limit: int) -> list[tuple[int, Scope, Item]]:
        """Items of all sessions in the order of their commits, each with its number."""
        found: list[tuple[int, Scope, Item]] = []
        scopes: dict[bytes, Scope] = {}
        with self.files.read() as txn:
            cursor = txn.cursor(db=self._tables.items)
            if not cursor.set_range(NUMBER.pack(number + 1)):
                return []
            for key, value in cursor:
                owner = value[:SCOPE_KEY_BYTES]
                if owner not in scopes:
                    ledger = read_ledger(txn, self._tables, owner)
                    if ledger is None:
                        raise damaged("an item belongs to no session")
                    scopes[owner] = ledger.scope
                found.append((NUMBER.unpack(key)[0], scopes[owner], decode_item(value)))
                if len(found) == limit:
                    break
        return found


def read_progress(txn: Transaction, tables: Tables) -> Progress:
    stored = txn.get(PROGRESS_KEY, db=tables.meta)
    if stored is None:
        raise damaged("its stream positions are missing")
    return decode_progress(stored)


def read_ledger(txn: Transaction, tables: Tables, key: bytes) -> Ledger | None:
    stored = txn.get(key, db=tables.sessions)
    return None if stored is None else decode_ledger(stored)

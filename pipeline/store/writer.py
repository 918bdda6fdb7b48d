"""Writing a store: a batch of stream messages becomes one transaction."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import lmdb
from msgspec.structs import replace

from keepline.pipeline.session import intake
from keepline.pipeline.session.ledger import Ledger, admit, as_tagged
from keepline.pipeline.session.tally import Tally
from keepline.pipeline.store import paths, removal, spaces
from keepline.pipeline.store.deletions import note_deletion
from keepline.pipeline.store.files import DAMAGE, StoreFiles
from keepline.pipeline.store.intake_memory import StoredMemory
from keepline.pipeline.store.packing import Packer
from keepline.pipeline.store.reader import StoredLog, read_ledger, read_progress, with_prefix
from keepline.pipeline.store.tables import (
    AWAITED,
    NUMBER,
    PAIR,
    PROGRESS_KEY,
    Tables,
    Transaction,
    Waiting,
    compress,
    damaged,
    decode_tag,
    decode_waiting,
    encode,
    encode_item,
    scope_key,
)
from keepline.pipeline.store.tombstones import copy_after, key_of, read_tombstone, time_forgotten
from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.headers import PATH
from keepline.schemas.records import TAG_HEADER, TAG_VERSION, Item, Reading, Tag
from keepline.schemas.stream_messages import StreamMessage
from keepline.schemas.subjects import Scope, verb_of

_HASH_PREFIX = 16


@contextmanager
def commit(files: StoreFiles, packer: Packer | None = None) -> Iterator["Batch"]:
    """A writer that brings the same `packer` to each commit spreads the work on a huge event over them."""
    with writing(files) as txn:
        batch = Batch(txn, files.tables, packer or Packer())
        yield batch
        batch.finish()


@contextmanager
def writing(files: StoreFiles) -> Iterator[Transaction]:
    """A transaction whose failures are keepline's own errors."""
    try:
        with files.write() as txn:
            yield txn
    except lmdb.MapFullError:
        raise KeeplineError("full", f"the store in {files.path} has reached store.max_bytes; raise it") from None
    except lmdb.DiskError:
        raise KeeplineError("full", f"the disk that holds {files.path} is full") from None
    except DAMAGE as error:
        raise damaged(str(error)) from None
    except lmdb.Error as error:
        # A write that the disk cuts short comes as an I/O error.
        raise KeeplineError("full", f"cannot write to {files.path}; is its disk full? {error}") from None


class Batch:
    def __init__(self, txn: Transaction, tables: Tables, packer: Packer) -> None:
        self.progress = read_progress(txn, tables)
        self.touched: dict[Scope, Ledger] = {}
        self.admitted: list[tuple[Scope, Item]] = []
        # The scope keys of the sessions that this batch removed, and the keys of their spaces.
        self.forgotten: list[bytes] = []
        self._txn = txn
        self._tables = tables
        self._packer = packer
        self._relabelled: set[Scope] = set()
        # This batch's events, by session number and sequence. Most are admitted before they need a place in `waiting`.
        self._arrived: defaultdict[int, dict[int, Waiting]] = defaultdict(dict)
        # While a session is written anew: the numbers that its items had, by position.
        self._renewed: dict[int, bytes] | None = None

    def add_events(self, records: list[StreamMessage]) -> None:
        fresh = [record for record in records if record.seq > self.progress.events.seq]
        for record in fresh:
            if verb_of(record.subject) == "events":
                self._add_event(record)
            elif key := read_tombstone(record):
                self._forget(key, record)
            elif (time_ns := time_forgotten(record)) and (key := key_of(record)):
                note_deletion(self._txn, self._tables, key, time_ns)
        if fresh:
            self.progress.events = fresh[-1].position

    def add_ahead(self, records: list[StreamMessage]) -> None:
        """Events beyond the store's position. Each must be the next one of its session."""
        for record in records:
            self._add_event(record)
        if records and records[-1].seq > self.progress.ahead.seq:
            self.progress.ahead = records[-1].position

    def add_tags(self, records: list[StreamMessage]) -> None:
        fresh = [record for record in records if record.seq > self.progress.tags.seq]
        for record in fresh:
            if tag := read_tag(record):
                self._add_tag(Scope.of(record.subject), tag)
        if fresh:
            self.progress.tags = fresh[-1].position

    def renew(self, scope: Scope, events: list[StreamMessage], tags: list[StreamMessage], awaited: int) -> bool:
        """Write a session anew from all its messages, mending its payloads. It must be the batch's only work.

        `awaited` is how many events the tombstone before them has promised.
        False if the store has more of the session than was given; the transaction must then be undone.
        """
        key = scope_key(scope)
        old = read_ledger(self._txn, self._tables, key)
        if old and old.seq > events[-1].seq:
            return False
        # Items keep their numbers, so that their pointers are not emitted again.
        self._renewed, unreadable = removal.remove_session(self._txn, self._tables, key) if old else ({}, [])
        self.add_ahead(events)
        for record in tags:
            if tag := read_tag(record):
                self._tag_stored_event(self.touched[scope], tag)
        ledger = self.touched[scope]
        ledger.awaited = awaited
        self._admit_tagged(ledger)
        if old and ledger.head < old.head:
            return False
        for position in unreadable:
            removal.release_payload(self._txn, self._tables, self._log(ledger).item(position).sha256)
        return True

    def admit_again(self, scope: Scope, times: Mapping[int, int]) -> None:
        """Items that have no time take theirs from `times`, by sequence."""
        if ledger := self._find(scope):
            self._rejoin(ledger, times)

    def finish(self) -> None:
        for scope, ledger in self.touched.items():
            if scope in self._relabelled:
                self._rejoin(ledger, {})
            self._admit_tagged(ledger)
            self._write_session(ledger)
        # Tags of duplicates and of events that are gone from the log.
        passed = self._txn.cursor(db=self._tables.early_tags)
        while passed.first() and NUMBER.unpack_from(passed.key())[0] <= self.progress.events.seq:
            passed.delete()
        self._packer.drop_abandoned()
        self._txn.put(PROGRESS_KEY, encode(self.progress), db=self._tables.meta)

    def _write_session(self, ledger: Ledger) -> None:
        for seq, waiting in self._arrived.pop(ledger.number, {}).items():
            self._txn.put(PAIR.pack(ledger.number, seq), encode(waiting), db=self._tables.waiting)
        self._txn.put(scope_key(ledger.scope), encode(ledger), db=self._tables.sessions)
        paths.note_erasures(self._txn, self._tables, ledger)
        spaces.note_member(self._txn, self._tables, ledger)

    def _find(self, scope: Scope) -> Ledger | None:
        ledger = self.touched.get(scope) or read_ledger(self._txn, self._tables, scope_key(scope))
        if ledger:
            self.touched[scope] = ledger
        return ledger

    def _forget(self, key: bytes, tombstone: StreamMessage) -> None:
        for scope in [scope for scope in self.touched if scope_key(scope) == key]:
            self._write_session(self.touched.pop(scope))
        old, copy = read_ledger(self._txn, self._tables, key), copy_after(tombstone)
        self._txn.delete(AWAITED + key, db=self._tables.meta)
        note_deletion(self._txn, self._tables, key, time_forgotten(tombstone), self._began_ms(old) if old else 0)
        if old:
            _, unreadable = removal.remove_session(self._txn, self._tables, key)
            if unreadable:
                raise damaged("a session that is to be forgotten cannot be read")
            self.forgotten += spaces.space_keys(old)
            if copy:
                self.progress.sessions += 1
                self.touched[old.scope] = Ledger(
                    self.progress.sessions, *old.scope, awaited=copy.events, space=old.space
                )
        elif copy and copy.events:
            # A ledger needs the session's names, which only its first event will tell.
            self._txn.put(AWAITED + key, NUMBER.pack(copy.events), db=self._tables.meta)
        self.progress.forgotten += 1
        self.forgotten.append(key)

    def _began_ms(self, ledger: Ledger) -> int:
        """When the log stored its first event; 0 if it has none."""
        if ledger.head:
            return self._log(ledger).item(1).time_ms
        waiting = with_prefix(self._txn, self._tables.waiting, NUMBER.pack(ledger.number))
        return next((decode_waiting(value).time_ms for _, value in waiting), 0)

    def _add_event(self, record: StreamMessage) -> None:
        scope = Scope.of(record.subject)
        ledger = self._find(scope)
        if ledger is None:
            self.progress.sessions += 1
            ledger = self.touched[scope] = Ledger(self.progress.sessions, *scope)
            if awaited := self._txn.pop(AWAITED + scope_key(scope), db=self._tables.meta):
                (ledger.awaited,) = NUMBER.unpack(awaited)
        if record.seq <= ledger.seq:
            # It has overtaken, or a replay of this session alone has been here already.
            return
        ledger.seq = record.seq
        memory = StoredMemory(self._txn, self._tables, ledger.number, self._packer)
        if event := intake.Intake(scope, memory).receive(record.seq, record.headers, record.body):
            self._hold(ledger, event, record.time_ns // 1_000_000)

    def _hold(self, ledger: Ledger, event: intake.LoggedEvent, time_ms: int) -> None:
        seq, sha256 = event.seq, event.sha256
        if event.unusable:
            tag: Tag | None = Tag(seq, sha256, 0, "", Reading(rejected=event.unusable))
        else:
            early = self._txn.pop(_early_key(seq, ledger.scope, sha256), db=self._tables.early_tags)
            tag = decode_tag(early) if early else None
        size = event.packed.size if event.packed else len(event.body)
        waiting = Waiting(seq, sha256, size, self._put_payload(event), event.headers, event.refused, tag, time_ms)
        self._arrived[ledger.number][seq] = waiting
        if PATH in event.headers:
            paths.set_path(self._txn, self._tables, ledger, event.headers[PATH])
        ledger.waiting += 1

    def _put_payload(self, event: intake.LoggedEvent) -> int:
        known = self._txn.get(event.sha256, db=self._tables.hashes)
        if known:
            payload_id, users = PAIR.unpack(known)
            if self._renewed is not None:
                self._txn.put(NUMBER.pack(payload_id), _compressed(event), db=self._tables.payloads)
        else:
            self.progress.payloads += 1
            payload_id, users = self.progress.payloads, 0
            self._txn.put(NUMBER.pack(payload_id), _compressed(event), db=self._tables.payloads, append=True)
        self._txn.put(event.sha256, PAIR.pack(payload_id, users + 1), db=self._tables.hashes)
        return int(payload_id)

    def _add_tag(self, scope: Scope, tag: Tag) -> None:
        if tag.seq > self.progress.events.seq:
            key = _early_key(tag.seq, scope, tag.sha256)
            held = self._txn.get(key, db=self._tables.early_tags)
            if held is None or tag.generation > decode_tag(held).generation:
                self._txn.put(key, encode(tag), db=self._tables.early_tags)
        # An event that is stored ahead needs both: a tombstone before it would have it stored once more.
        if tag.seq <= self.progress.furthest.seq and (ledger := self._find(scope)):
            self._tag_stored_event(ledger, tag)

    def _tag_stored_event(self, ledger: Ledger, tag: Tag) -> None:
        key = PAIR.pack(ledger.number, tag.seq)
        if waiting := self._arrived[ledger.number].get(tag.seq):
            waiting.offer(tag)
        elif stored := self._txn.get(key, db=self._tables.waiting):
            if (waiting := decode_waiting(stored)).offer(tag):
                self._txn.put(key, encode(waiting), db=self._tables.waiting)
        elif tag.generation:
            self._relabel(ledger, tag)

    def _admit_tagged(self, ledger: Ledger) -> None:
        log, prefix, arrived = self._log(ledger), NUMBER.pack(ledger.number), self._arrived[ledger.number]
        while ledger.waiting:
            if ledger.waiting > len(arrived):
                held = decode_waiting(next(with_prefix(self._txn, self._tables.waiting, prefix))[1])
            else:
                held = next(iter(arrived.values()))
            if held.tag is None:
                return
            item = Item(
                ledger.head + 1,
                held.seq,
                held.sha256,
                held.bytes,
                held.tag.reading,
                held.headers,
                held.payload_id,
                held.tag.generation,
                held.refused,
                held.time_ms,
            )
            number = self._renewed.get(item.position) if self._renewed else None
            if is_new := number is None:
                if self.progress.emitted == self.progress.items and item.seq <= self.progress.quiet_through:
                    self.progress.emitted += 1
                self.progress.items += 1
            number = number or NUMBER.pack(self.progress.items)
            self._txn.put(PAIR.pack(ledger.number, item.position), number, db=self._tables.order)
            self.admitted.append((ledger.scope, self._admit(ledger, item, log, number, append=is_new)))
            if not arrived.pop(held.seq, None):
                self._txn.delete(PAIR.pack(ledger.number, held.seq), db=self._tables.waiting)
            ledger.waiting -= 1

    def _admit(self, ledger: Ledger, item: Item, log: StoredLog, number: bytes, append: bool = False) -> Item:
        item, edit = admit(ledger, item, log)
        value = encode_item(scope_key(ledger.scope), item)
        self._txn.put(number, value, db=self._tables.items, append=append)
        if edit:
            self._txn.put(PAIR.pack(ledger.number, item.position), encode(edit), db=self._tables.edits)
        return item

    def _relabel(self, ledger: Ledger, tag: Tag) -> None:
        log = self._log(ledger)
        position = 1 + bisect_left(range(1, ledger.head + 1), tag.seq, key=lambda at: log.item(at).seq)
        item = log.item(position) if position <= ledger.head else None
        if item and (item.seq, item.sha256) == (tag.seq, tag.sha256) and tag.generation > item.generation:
            reading = item.reading
            if tag.reading != as_tagged(reading):
                reading = tag.reading
                self._relabelled.add(ledger.scope)
            value = encode_item(scope_key(ledger.scope), replace(item, reading=reading, generation=tag.generation))
            self._txn.put(self._item_number(ledger, position), value, db=self._tables.items)

    def _rejoin(self, ledger: Ledger, times: Mapping[int, int]) -> None:
        """Admit the whole session again, so that results take their calls' new labels."""
        head, log = ledger.head, self._log(ledger)
        for key, _ in list(with_prefix(self._txn, self._tables.edits, NUMBER.pack(ledger.number))):
            self._txn.delete(key, db=self._tables.edits)
        ledger.head = ledger.bytes = ledger.tokens = ledger.last_edit = ledger.tools = ledger.turn = 0
        ledger.pending, ledger.rejected, ledger.tally = [], [], Tally()
        ledger.revision += 1
        for item in log.items(1, head):
            dated = replace(item, time_ms=item.time_ms or times.get(item.seq, 0))
            self._admit(ledger, dated, log, self._item_number(ledger, item.position))

    def _item_number(self, ledger: Ledger, position: int) -> bytes:
        number = self._txn.get(PAIR.pack(ledger.number, position), db=self._tables.order)
        assert number is not None
        return number

    def _log(self, ledger: Ledger) -> StoredLog:
        return StoredLog(lambda: nullcontext(self._txn), self._tables, ledger.number)


def read_tag(record: StreamMessage) -> Tag | None:
    """None for what is no tag: a publisher can steer the server's acks into TAGS, but not give them a header."""
    version = record.headers.get(TAG_HEADER)
    if version is None:
        return None
    if version != str(TAG_VERSION):
        raise KeeplineError(
            "unsupported_version",
            f"tag {record.seq} has format {quoted(version)}; this keepline reads {TAG_VERSION}. Upgrade it",
        )
    try:
        return decode_tag(record.body)
    except KeeplineError:
        return None


def _compressed(event: intake.LoggedEvent) -> bytes:
    return event.packed.compressed if event.packed else compress(event.body)


def _early_key(seq: int, scope: Scope, sha256: bytes) -> bytes:
    return NUMBER.pack(seq) + scope_key(scope) + sha256[:_HASH_PREFIX]

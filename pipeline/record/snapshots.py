"""Snapshots of the record along a session, so that the record at any point is a few hundred items away.

They are a cache. A snapshot's name says all that it depends on, so a stale one is never found.
"""

import hashlib
from contextlib import suppress
from typing import Protocol, TypeVar

import msgspec

from keepline.pipeline.caches import SizedCache
from keepline.pipeline.record.notes import Notes
from keepline.pipeline.record.sizes import weight_of
from keepline.pipeline.record.structure import Structure
from keepline.pipeline.record.talk import MAX_TALK_EVENTS, SPAN_EVENTS, TalkSpan
from keepline.pipeline.session.allowance import Meter
from keepline.pipeline.session.branch import Branch
from keepline.pipeline.session.ledger import Ledger
from keepline.schemas.records import Item
from keepline.schemas.vocabulary import Format

# Raise it with any change to what the record holds, or to how it reads an item.
RECORD_VERSION = 4
# In events. The notes hold file text, and so are saved less often.
EVERY: dict[type, int] = {Structure: 256, Notes: 512, TalkSpan: SPAN_EVENTS}
# A host's system text is among a session's first few events.
_OPENING_EVENTS = 64

Half = TypeVar("Half", Structure, Notes)


class Shelf(Protocol):
    """Where snapshots are kept. A `name` says which half of the record it is, and at which position."""

    def load(self, ledger: Ledger, name: str, variant: str) -> bytes | None: ...

    def save(self, ledger: Ledger, name: str, variant: str, snapshot: bytes) -> None: ...


class MemoryShelf:
    def __init__(self, most_bytes: int) -> None:
        self._saved: SizedCache[tuple[str, str], bytes] = SizedCache(most_bytes)

    def load(self, ledger: Ledger, name: str, variant: str) -> bytes | None:
        return self._saved.get((name, variant))

    def save(self, ledger: Ledger, name: str, variant: str, snapshot: bytes) -> None:
        self._saved.put((name, variant), snapshot, len(snapshot))


class Recorder:
    """Makes the two halves of one branch's record, its structure and its notes, and saves them as it goes."""

    def __init__(self, ledger: Ledger, branch: Branch, protected: tuple[str, ...], shelf: Shelf, meter: Meter) -> None:
        self._ledger, self.branch, self._protected, self._shelf, self._meter = ledger, branch, protected, shelf, meter
        self._system_text = self._replaced_system_text()
        # The positions of the snapshots that were last loaded or saved.
        self._shelved: dict[type, int] = {}

    def structure_at(self, position: int) -> Structure:
        return self.brought_to(Structure(), position)

    def weight_at(self, position: int, format: Format) -> int:
        """The running sum of the items' weights. Past the opening it needs no more of the structure than a snapshot."""
        structure = self._nearest(Structure(), position)
        # From further back, making the structure leaves the snapshots that the view needs next.
        if not structure.opened_at or self.branch.lineage.count(structure.head + 1, position) > 2 * EVERY[Structure]:
            return self.brought_to(structure, position).sizes.weights[format]
        later = self.branch.items(structure.head + 1, position)
        added = sum([weight_of(item.reading, self.branch.parts(item), format) for item in later])
        return structure.sizes.weights[format] + added

    def no_notes(self) -> Notes:
        return Notes(self._protected)

    def brought_to(self, half: Half, position: int) -> Half:
        """`half`, or a snapshot that is nearer, with the items up to `position`. Raises `LongWork` if they are many."""
        half = self._nearest(half, position)
        self._meter.check_behind(self.branch.lineage.count(half.head + 1, position))
        for item in self.branch.items(half.head + 1, position):
            # Stopping here loses nothing, since the next attempt finds the snapshot.
            if self.save_before(half, item) and position - item.position >= EVERY[type(half)]:
                self._meter.check_time()
            if isinstance(half, Notes) and item.position > half.talk.start + (every := EVERY[TalkSpan]):
                self._save_span(half.talk)
                half.talk = TalkSpan((item.position - 1) // every * every)
            half.note(item, self.branch)
        return half

    def talk_before(self, start: int, held: dict[int, TalkSpan]) -> list[TalkSpan]:
        """The full spans before the one at `start`, kept in `held`. Raises `LongWork` if many must be made anew."""
        every = EVERY[TalkSpan]
        starts = range(max(start + every - MAX_TALK_EVENTS, 0) // every * every, start, every)
        for old in held.keys() - starts:
            del held[old]
        held |= {at: span for at in starts if at not in held and (span := self._saved_span(at))}
        missing = [at for at in starts if at not in held]
        self._meter.check_behind(sum(self.branch.lineage.count(at + 1, at + every) for at in missing))
        for at in missing:
            span = TalkSpan(at)
            for item in self.branch.items(at + 1, at + every):
                span.note(item, self.branch)
            held[at] = self._save_span(span)
            self._meter.check_time()
        return [held[at] for at in starts]

    def _saved_span(self, start: int) -> TalkSpan | None:
        with suppress(msgspec.MsgspecError):
            if saved := self._shelf.load(self._ledger, *self._named(TalkSpan, start + EVERY[TalkSpan])):
                return msgspec.msgpack.decode(saved, type=TalkSpan)
        return None

    def _save_span(self, span: TalkSpan) -> TalkSpan:
        name = self._named(TalkSpan, span.start + EVERY[TalkSpan])
        self._shelf.save(self._ledger, *name, msgspec.msgpack.encode(span))
        return span

    def save_before(self, half: Structure | Notes, item: Item) -> bool:
        """Save a snapshot if one lies between the last item and this one."""
        every = EVERY[type(half)]
        boundary = (item.position - 1) // every * every
        if not 0 < half.head <= boundary or self._shelved.get(type(half)) == boundary:
            return False
        self._shelf.save(self._ledger, *self._named(type(half), boundary), msgspec.msgpack.encode(half))
        self._shelved[type(half)] = boundary
        return True

    def _nearest(self, half: Half, position: int) -> Half:
        every = EVERY[type(half)]
        if position - half.head < every:
            return half
        # A snapshot is saved just before an item of the branch, so none lies in what a rewind left behind.
        for first, last in reversed(list(self.branch.lineage.spans_within(half.head + 1, position))):
            lowest = max((first - 1) // every * every, half.head + 1)
            for boundary in range(last // every * every, lowest - 1, -every):
                with suppress(msgspec.MsgspecError):
                    if saved := self._shelf.load(self._ledger, *self._named(type(half), boundary)):
                        half = msgspec.msgpack.decode(saved, type=type(half))
                        self._shelved[type(half)] = boundary
                        return half
        return half

    def _named(self, kind: type, boundary: int) -> tuple[str, str]:
        last, changes = self.branch.lineage.up_to(boundary)
        changes = [edit for edit in changes if edit.kind != "replace" or edit.first not in self._system_text]
        session = (self._ledger.number, self._ledger.revision, last, changes, self._system_text)
        depends_on = msgspec.msgpack.encode((RECORD_VERSION, self._protected, self.branch.use_labels, session))
        return f"{kind.__name__.lower()}-{boundary}", hashlib.sha256(depends_on).hexdigest()[:32]

    def _replaced_system_text(self) -> dict[int, bytes]:
        """What the record takes from each opening message that was replaced.

        Some hosts replace their system text with every call. The record holds its place and not its words, so the
        snapshots hold for as long as this stays the same.
        """
        replacements, taken = self.branch.lineage.replacements, dict[int, bytes]()
        if not replacements or min(replacements) > _OPENING_EVENTS:
            return taken
        structure, notes = Structure(), self.no_notes()
        for item in self.branch.items(1, max(place for place in replacements if place <= _OPENING_EVENTS)):
            structure.note(item, self.branch)
            notes.note(item, self.branch)
            if structure.opened_at:
                break
            if item.position in replacements:
                taken[item.position] = hashlib.sha256(msgspec.msgpack.encode((structure, notes))).digest()
        return taken

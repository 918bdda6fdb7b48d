"""A session's search index. Only a search makes it, so it costs a turn nothing.

It has every event as it was published, and knows nothing of edits, which each search applies. It comes in pieces whose
bounds the log alone fixes. A full piece never changes, and goes on the shelf like a snapshot of the record. The last
piece grows in memory.
"""

import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from keepline.pipeline.caches import SizedCache
from keepline.pipeline.queries.later_events import marks_of
from keepline.pipeline.queries.searched_texts import Searched, is_recall, texts_of
from keepline.pipeline.record.snapshots import Shelf
from keepline.pipeline.session.allowance import Meter
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.session.log import SessionLog
from keepline.pipeline.text.brief import digest
from keepline.pipeline.text.matching import ESCAPED_CHARS, PASSAGE_CHARS
from keepline.pipeline.text.plain import reader_for, stretches
from keepline.pipeline.text.word_index import OVERLAP_CHARS, Numbers, WordIndex
from keepline.schemas.records import Item
from keepline.schemas.subjects import Scope

# Raise it with any change to what a piece holds, or to how it reads an item.
INDEX_VERSION = 1
# A catalog has this many events. They are one segment, or several if they have more bytes than this.
CATALOG_EVENTS, SEGMENT_BYTES = 1024, 4 << 20
_FOLLOWING_CHARS = ESCAPED_CHARS * OVERLAP_CHARS

TEXT = np.dtype(
    [
        ("position", "<i8"),
        # Which of its item's `texts_of` it is, and which of its results.
        ("number", "<i4"),
        ("result", "<i4"),
        # Of a result: where its call is.
        ("call", "<i8"),
        ("digest", "<i8"),
        ("sort", "u1"),
        # A text that is never a hit has none.
        ("passages", "<i4"),
    ]
)
LENGTH = np.dtype("<u2")


def joined(texts: list[NDArray[Any]]) -> NDArray[Any]:
    """`np.concatenate` would copy arrays of `TEXT` field by field, which is many times slower."""
    return np.frombuffer(b"".join(one.data for one in texts), TEXT)


class _SavedSegment(NamedTuple):
    last: int
    texts: bytes
    lengths: bytes
    words: bytes


Saved = TypeVar("Saved")


class Catalog(msgspec.Struct, array_like=True):
    """What is known of a run of events without their payloads."""

    sizes: list[int] = []
    # The positions of the items with each of `later_events.marks_of`.
    marked: dict[int, list[int]] = {}


class Passages:
    """Cuts texts into passages for `WordIndex.add`, and notes where each is from."""

    def __init__(self) -> None:
        self._rows, self._lengths = list[tuple[int, ...]](), list[int]()

    def of(self, item: Item, texts: list[Searched]) -> Iterator[tuple[str, str, str]]:
        for number, one in enumerate(texts):
            text, call = "" if is_recall(one) else one.text, one.part.call_at if one.part else 0
            readable, cuts = reader_for(text), list(stretches(text, PASSAGE_CHARS)) if text else []
            self._rows.append((item.position, number, one.result, call, digest(text), one.sort, len(cuts)))
            for start, end in cuts:
                self._lengths.append(end - start)
                yield readable(text[start:end]), readable(text[end : end + _FOLLOWING_CHARS]), one.source

    def arrays(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """A `TEXT` for each text so far, and the length of each passage."""
        return np.array(self._rows, TEXT), np.array(self._lengths, LENGTH)


class Segment:
    """The texts and words of a run of events. `texts` has a `TEXT` for each, and `lengths` is of each passage."""

    def __init__(self, last: int, texts: bytes = b"", lengths: bytes = b"", words: bytes = b"") -> None:
        self.last, self.words, self.is_shelved = last, WordIndex(words), bool(words)
        self.texts, self.lengths = np.frombuffer(texts, TEXT), np.frombuffer(lengths, LENGTH)

    def grow(self, log: SessionLog, last: int) -> None:
        """If reading fails, nothing has changed."""
        new, items = Passages(), log.items(self.last + 1, last)
        self.words.add(len(self.lengths), chain.from_iterable(new.of(item, texts_of(item, log)) for item in items))
        texts, lengths = new.arrays()
        self.texts, self.lengths = joined([self.texts, texts]), np.concatenate([self.lengths, lengths])
        self.last = last

    def packed(self) -> _SavedSegment:
        return _SavedSegment(self.last, self.texts.tobytes(), self.lengths.tobytes(), self.words.packed())

    @property
    def size(self) -> int:
        return self.words.size + self.texts.nbytes + self.lengths.nbytes


class _Key(NamedTuple):
    scope: Scope
    session: int
    revision: int
    name: str


class _Bounds(NamedTuple):
    first: int
    last: int
    is_full: bool


class Indexes:
    def __init__(self, cache_bytes: int, meter: Meter, shelf: Shelf) -> None:
        self._held: SizedCache[_Key, Catalog | Segment] = SizedCache(cache_bytes)
        self._meter, self._shelf = meter, shelf

    def of(self, ledger: Ledger, log: SessionLog) -> "Index":
        return Index(ledger, log, self._held, self._meter, self._shelf)

    def keep_only(self, ledger_of: Callable[[Scope], Ledger | None]) -> None:
        """Drop what is held of sessions that were forgotten or written anew."""
        for key in self._held.keys():  # noqa: SIM118
            if (ledger := ledger_of(key.scope)) is None or ledger.number != key.session:
                self._held.discard(key)


class Index:
    """One session's, for one request. Its methods make what is missing, and raise `LongWork` if that is much."""

    def __init__(
        self, ledger: Ledger, log: SessionLog, held: SizedCache[_Key, Catalog | Segment], meter: Meter, shelf: Shelf
    ) -> None:
        self._ledger, self._log, self._held, self._meter, self._shelf = ledger, log, held, meter, shelf
        self._variant = f"{INDEX_VERSION} {unicodedata.unidata_version} {ledger.number} {ledger.revision}"
        self._catalogs: dict[int, Catalog] = {}

    def sizes(self, first: int, last: int) -> Numbers:
        """The bytes of each event in a range."""
        starts = _catalog_starts(first, last)
        every = np.concatenate([np.array(self._catalog(start).sizes) for start in starts])
        return every[first - starts[0] : last + 1 - starts[0]]

    def marked(self, first: int, last: int) -> Callable[[int], list[int]]:
        """Gives the positions in a range that have a mark."""
        tables = [self._catalog(start).marked for start in _catalog_starts(first, last)]
        return lambda mark: [at for table in tables for at in table.get(mark, ()) if first <= at <= last]

    def segments(self, first: int, last: int) -> list[Segment]:
        """Those that cover a range, oldest first. They may hold events on both sides of it."""
        every = chain.from_iterable(map(self._bounds, _catalog_starts(first, last)))
        wanted = {one: self._segment(one.first) for one in every if one.first <= last and first <= one.last}
        unread = [self.sizes(segment.last + 1, one.last) for one, segment in wanted.items() if segment.last < one.last]
        # Large events count as several.
        weight = sum(int(sizes.sum()) for sizes in unread) * CATALOG_EVENTS // SEGMENT_BYTES
        self._meter.check_behind(max(sum(map(len, unread)), weight))
        for bounds, segment in wanted.items():
            if segment.last < bounds.last or (bounds.is_full and not segment.is_shelved):
                self._complete(segment, bounds)
        return list(wanted.values())

    def _complete(self, segment: Segment, bounds: _Bounds) -> None:
        name = f"words-{bounds.first}"
        segment.grow(self._log, bounds.last)
        if bounds.is_full:
            self._save(name, segment.packed())
            segment.is_shelved = True
        self._held.put(self._key(name), segment, segment.size)
        if bounds.is_full:
            # Stopping here loses nothing, since the next attempt finds the segment.
            self._meter.check_time()

    def _bounds(self, start: int) -> Iterator[_Bounds]:
        sizes, first, total = self._catalog(start).sizes, start, 0
        if sum(sizes) > SEGMENT_BYTES:
            for position, size in enumerate(sizes, start):
                if position > first and total + size > SEGMENT_BYTES:
                    yield _Bounds(first, position - 1, True)
                    first, total = position, 0
                total += size
        yield _Bounds(first, start + len(sizes) - 1, len(sizes) == CATALOG_EVENTS or total > SEGMENT_BYTES)

    def _segment(self, first: int) -> Segment:
        name = f"words-{first}"
        held = self._held.get(self._key(name))
        if isinstance(held, Segment) and held.is_shelved:
            return held
        # Another process may have filled the segment that was growing here.
        if saved := self._load(name, _SavedSegment):
            held = Segment(*saved)
            self._held.put(self._key(name), held, held.size)
        return held if isinstance(held, Segment) else Segment(first - 1)

    def _catalog(self, start: int) -> Catalog:
        if start not in self._catalogs:
            name, last = f"catalog-{start}", min(start + CATALOG_EVENTS - 1, self._ledger.head)
            held = self._held.get(self._key(name))
            catalog = held if isinstance(held, Catalog) else self._load(name, Catalog) or Catalog()
            added = list(self._log.items(start + len(catalog.sizes), last))
            for item in added:
                catalog.sizes.append(item.bytes)
                for mark in marks_of(item):
                    catalog.marked.setdefault(mark, []).append(item.position)
            self._held.put(self._key(name), catalog, 40 * len(catalog.sizes) + 200 * len(catalog.marked))
            self._catalogs[start] = catalog
            if added and len(catalog.sizes) == CATALOG_EVENTS:
                self._save(name, catalog)
                self._meter.check_time()
        return self._catalogs[start]

    def _key(self, name: str) -> _Key:
        return _Key(self._ledger.scope, self._ledger.number, self._ledger.revision, name)

    def _save(self, name: str, piece: object) -> None:
        self._shelf.save(self._ledger, name, self._variant, msgspec.msgpack.encode(piece))

    def _load(self, name: str, shape: type[Saved]) -> Saved | None:
        with suppress(msgspec.MsgspecError):
            if saved := self._shelf.load(self._ledger, name, self._variant):
                return msgspec.msgpack.decode(saved, type=shape)
        return None


def _catalog_starts(first: int, last: int) -> range:
    return range(first - (first - 1) % CATALOG_EVENTS, last + 1, CATALOG_EVENTS)

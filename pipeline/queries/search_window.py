"""The texts that one search may see: those of a range of events, with the edits of the history applied.

All that is counted for the ranking is counted here, so nothing that is hidden can sway it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from keepline.pipeline.queries.reach import Reach
from keepline.pipeline.queries.search_index import joined
from keepline.pipeline.queries.searched_texts import Sort
from keepline.pipeline.text.word_index import Counts, Numbers, WordIndex

Flags = NDArray[np.bool_]


# A session has fewer events than this.
_RANK = 1 << 40


class Indexed(Protocol):
    """Texts with their passages, as a segment of a session's index or a space's index has them."""

    words: WordIndex
    texts: NDArray[Any]
    lengths: NDArray[Any]


class Reachable(NamedTuple):
    """Each has a value for each text."""

    # Where it is shown, or 0. A replacement stands in the place of an earlier message.
    places: Numbers
    # A result's title quotes its call as it was published, so it does not count once that is hidden or replaced.
    titled: Flags
    # It is a fact that is no longer in memory.
    withdrawn: Flags
    # Its session's place among the window's sessions, oldest first.
    ranks: Numbers


def shown_in(reach: Reach, texts: NDArray[Any], first: int, last: int) -> Reachable:
    """Of one session's texts, those that lie in a range and that its edits have left."""
    positions, count = texts["position"], len(texts)
    places, titled = np.where((first <= positions) & (positions <= last), positions, 0), np.ones(count, bool)
    if reach.lineage.last_edit:
        edited = np.flatnonzero(_may_be_edited(reach, positions) & (places > 0))
        places[edited] = [_place(reach, *text) for text in texts[["position", "result", "sort"]][edited].tolist()]
        calls = np.unique(texts["call"][_may_be_edited(reach, texts["call"])]).tolist()
        titled = ~np.isin(texts["call"], [call for call in calls if reach.place_of(call) != call])
    return Reachable(places, titled, np.zeros(count, bool), np.zeros(count, np.int64))


class Window:
    """The texts and the passages of its segments are numbered through. An array has a value for each of either."""

    def __init__(self, segments: Sequence[Indexed], shown: Reachable) -> None:
        self.texts = texts = joined([segment.texts for segment in segments])
        self.lengths = np.concatenate([segment.lengths for segment in segments]).astype(np.int64)
        ends = np.cumsum([len(segment.lengths) for segment in segments])
        self._indexes = [
            (one.words, slice(end - len(one.lengths), end)) for one, end in zip(segments, ends, strict=True)
        ]
        self._firsts = np.concatenate([[0], texts["passages"].cumsum()])
        # The text of each passage.
        self.owners = np.repeat(np.arange(len(texts)), texts["passages"])
        self.places, self.titled, self.withdrawn = shown.places, shown.titled[self.owners], shown.withdrawn
        # A text that came later has a higher one, and a text that is not shown has 0.
        self.moments = np.where(self.places > 0, shown.ranks * _RANK + self.places, 0)
        self._shown = np.argsort(self.moments, kind="stable")[np.count_nonzero(self.places == 0) :]
        # The texts that can be searched, in the order of the conversation.
        self.order = self._shown[texts["passages"][self._shown] > 0]
        # Of equal texts only the newest counts, and it has the number of copies.
        _, groups, copies = np.unique(texts["digest"][self.order], return_inverse=True, return_counts=True)
        newest, self._copies = np.zeros(len(copies), np.int64), np.zeros(len(texts), np.int64)
        np.maximum.at(newest, groups, np.arange(len(groups)))
        self._copies[self.order[newest]] = copies
        self.counts = self._copies[self.owners] > 0

    def find(self, lookup: Callable[[WordIndex], Numbers | None]) -> Flags:
        """The passages that count, of those that a lookup gives. None is all of its segment's."""
        found = np.zeros(len(self.owners), bool)
        for words, own in self._indexes:
            listed = lookup(words)
            found[own][slice(None) if listed is None else listed] = True
        return found & self.counts

    def counted(self, start: str) -> Counts:
        """It lists passages that do not count too."""
        words, times, sizes, passages = list[str](), list[int](), list[int](), list[Numbers]()
        for index, own in self._indexes:
            found = index.counted(start)
            words, times, sizes = words + found.words, times + found.times, sizes + found.sizes
            passages.append(found.passages + own.start)
        return Counts(words, times, sizes, np.concatenate(passages))

    def owner_of(self, passage: int) -> int:
        return int(self.owners[passage])

    def passages_of(self, text: int) -> slice:
        return slice(int(self._firsts[text]), int(self._firsts[text + 1]))

    def bounds_of(self, passage: int) -> tuple[int, int]:
        """Where it starts and ends in its text."""
        start = int(self.lengths[self._firsts[self.owners[passage]] : passage].sum())
        return start, start + int(self.lengths[passage])

    def copies_of(self, text: int) -> int:
        return 1 if self.texts["sort"][text] == Sort.FACT else int(self._copies[text])

    def answers(self) -> Flags:
        """What the agent said at the end of a turn, as opposed to what it says while it works."""
        sorts = np.append(self.texts["sort"][self._shown], Sort.OTHER)
        # Some formats spread one turn over several events, so the call may be in a later one.
        said, others = np.flatnonzero(sorts == Sort.SAID), np.flatnonzero((sorts != Sort.SAID) & (sorts != Sort.WORK))
        is_answer = np.zeros(len(self.texts), bool)
        is_answer[self._shown[said]] = sorts[others[np.searchsorted(others, said)]] != Sort.CALL
        return is_answer


def _place(reach: Reach, position: int, result: int, sort: int) -> int:
    lineage = reach.lineage
    if not (place := reach.place_of(position)):
        is_kept = sort == Sort.SHARE and not lineage.is_retracted(position) and reach.has(reach.log.item(position))
        return position if is_kept else 0
    return 0 if result and (lineage.is_retracted(place, result) or lineage.is_retracted(position, result)) else place


def _may_be_edited(reach: Reach, positions: Numbers) -> Flags:
    """Only these need a closer look."""
    changes = reach.lineage.changes_to(1, reach.head)
    named = [*((edit.first, edit.last) for edit in changes), *((edit.position, edit.position) for edit in changes)]
    return (_within(named, positions) | ~_within(reach.lineage.spans, positions)) & (positions > 0)


def _within(ranges: list[tuple[int, int]], positions: Numbers) -> Flags:
    """A position is in some range if more have begun by it than have ended before it."""
    firsts, lasts = np.sort(np.array(ranges, np.int64).reshape(-1, 2), axis=0).T
    return np.searchsorted(firsts, positions, "right") > np.searchsorted(lasts, positions, "left")

"""How well each text in a window matches a query: BM25 of its best passage, and a share of its neighbours' scores."""

import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from keepline.pipeline.queries.search_window import Flags, Window
from keepline.pipeline.queries.searched_texts import Sort
from keepline.pipeline.text.matching import Clue, Query
from keepline.pipeline.text.ranking import length_factor, rarity, saturated, terms
from keepline.pipeline.text.word_index import OVERLAP_CHARS, Numbers, is_code
from keepline.schemas.spaces import WordCounts

# What the person and the agent said to each other states what happened. Files and outputs mostly just share its words.
_DIALOGUE_WEIGHT = 1.5
# Of a fact that is no longer in memory.
_WITHDRAWN_WEIGHT = 0.5
# A reply seldom repeats the words of what it replies to. So a text gains this share of the best score among the two
# texts on each side of it.
_NEIGHBOUR_SHARE = 0.5
# An agent's long answers go over the same ground again, and would crowd out all else. So one of more than `_LONG`
# characters keeps this share of its score for each better hit within `_NEAR` texts of it.
_SAID_AGAIN, _LONG, _NEAR = 0.85, 500, 8
# A hit that scores less than this fraction of the best one is left out.
_WEAKEST_FRACTION = 0.1

Values = NDArray[np.float64]


class PassageScores:
    def __init__(self, window: Window, query: Query, counts: WordCounts | None = None) -> None:
        """`counts` are those of all that is searched, where the window is only one shard's part of it."""
        self._window, self.query = window, query
        self._counted = cache(window.counted)
        found = {clue: self._times(clue) if clue.stem else (self._holding(clue.needle), False) for clue in query.clues}
        having = {clue: times > 0 for clue, (times, _) in found.items()}
        holders = tuple(int(flags.sum()) for flags in having.values())
        self.counts = counts or WordCounts(int(window.counts.sum()), int(window.lengths[window.counts].sum()), holders)
        mean = self.counts.chars / self.counts.passages if self.counts.passages else 1
        self._factors = length_factor(window.lengths.astype(np.float64), mean)
        self._of_passages = np.zeros(len(window.lengths))
        self.worth: dict[Clue, float] = {}
        for (clue, (times, in_title)), held_by in zip(found.items(), self.counts.holders, strict=True):
            self._add(clue, np.maximum(times, in_title), held_by)
        is_enough = self._enough(having)
        self._is_answer = window.answers()
        is_dialogue = self._is_answer | (window.texts["sort"] == Sort.PERSON)
        self._of_passages[is_dialogue[window.owners]] *= _DIALOGUE_WEIGHT
        self._of_passages[window.withdrawn[window.owners]] *= _WITHDRAWN_WEIGHT
        self._of_matches = self._of_passages * is_enough
        self._own = np.zeros(len(window.texts))
        np.maximum.at(self._own, window.owners, self._of_matches)
        self._gains = self._from_neighbours()

    def phrase_candidates(self) -> Iterator[tuple[int, float]]:
        """The passages in which the whole phrase may start, with their scores. Best first, and then newest."""
        window, phrase = self._window, self.query.phrase
        found = np.flatnonzero(window.find(lambda words: words.may_hold(phrase[:OVERLAP_CHARS])))
        if len(found) and len(phrase) > OVERLAP_CHARS:
            # Long paths often differ only at their end.
            ending = window.find(lambda words: words.may_hold(phrase[-OVERLAP_CHARS:]))
            found = found[np.isin(window.owners[found], window.owners[ending])]
        texts = window.owners[found]
        scores = self._of_passages[found] + self._gains[texts]
        return ((int(found[at]), float(scores[at])) for at in np.lexsort((-window.moments[texts], -scores)))

    def best_passages(self) -> Iterator[tuple[int, float]]:
        """One of each text that has enough of the query's words, with its score. Best first."""
        window, order = self._window, self._window.order[::-1]
        totals = np.where(self._own > 0, self._own + self._gains, 0)[order]
        totals[totals < _WEAKEST_FRACTION * totals.max(initial=0)] = 0
        is_long_answer = (self._is_answer & (np.bincount(window.owners, window.lengths, len(self._own)) > _LONG))[order]
        while totals.any():
            best = int(totals.argmax())
            passages, near = window.passages_of(order[best]), slice(max(best - _NEAR, 0), best + _NEAR + 1)
            yield passages.start + int(self._of_matches[passages].argmax()), float(totals[best])
            totals[best] = 0
            totals[near][is_long_answer[near]] *= _SAID_AGAIN

    def _add(self, clue: Clue, times: Numbers, holders: int) -> None:
        """Add a clue's share to the passages' scores."""
        # Rounded, because the last bit of a logarithm differs between platforms.
        rare = round(rarity(holders, self.counts.passages), 6)
        # More than in plain BM25, so that the many common words of a question do not outweigh its few telling ones.
        self.worth[clue] = clue.weight * rare * math.sqrt(rare)
        self._of_passages += self.worth[clue] * saturated(times / self._factors)

    def _times(self, clue: Clue) -> tuple[Numbers, Flags]:
        """How often each passage has a word with the clue's stem, and whether its title has one."""
        window, in_title = self._window, np.zeros(len(self._window.owners), bool)
        passages, counts = self._uses(clue.needle, lambda word: terms(word) == [clue.stem])
        times = np.bincount(passages, counts, len(window.owners)).astype(np.int64)
        in_title[passages[counts == 0]] = True
        if is_code(clue.stem):
            times = np.maximum(times, window.find(lambda words: words.starting(clue.stem)))
        return times * window.counts, in_title & window.titled

    def _holding(self, needle: str) -> Flags:
        window = self._window
        starts = [clue.needle for clue in self.query.clues if clue.stem and needle.startswith(clue.needle)]
        if not (starts and needle.isascii() and needle.isalpha()):
            return window.find(lambda words: words.holding(needle))
        # Most of a plain word's passages have been listed for its stem already.
        found = window.find(lambda words: words.inside(needle))
        passages, counts = self._uses(starts[0], lambda word: word.startswith(needle))
        found[passages[counts > 0]] = True
        return found & window.counts

    def _uses(self, start: str, is_meant: Callable[[str], bool]) -> tuple[Numbers, Numbers]:
        """Of some of the words that start so: each passage that has one, and how often."""
        found = self._counted(start)
        meant = set(filter(is_meant, set(found.words)))
        sizes = np.array(found.sizes, np.int64)
        kept = np.repeat(np.array([word in meant for word in found.words], bool), sizes)
        return found.passages[kept], np.repeat(np.array(found.times, np.int64), sizes)[kept]

    def _enough(self, having: dict[Clue, Flags]) -> Flags:
        if self.query.is_one_name and (words := [flags for clue, flags in having.items() if clue.stem]):
            return np.asarray(np.all(words, axis=0))
        # Single characters count only in a query that has nothing longer.
        longer = [flags for clue, flags in having.items() if len(clue.needle) > 1]
        return np.asarray(np.any(longer or list(having.values()), axis=0) & (not self.query.is_one_name))

    def _from_neighbours(self) -> Values:
        order, gains = self._window.order, np.zeros(len(self._own))
        row = np.pad(self._own[order], 2)
        gains[order] = _NEIGHBOUR_SHARE * np.max([row[:-4], row[1:-3], row[3:-1], row[4:]], axis=0)
        # The facts of a memory stand side by side by chance.
        return np.where(self._window.texts["sort"] == Sort.FACT, 0, gains)

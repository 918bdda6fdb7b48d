"""Ranks the earlier talk against what a person has just written, by BM25."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from functools import cache
from itertools import accumulate, islice

from keepline.pipeline.assemble.reminders import rules
from keepline.pipeline.record.talk import TalkSpan
from keepline.pipeline.text.ranking import length_factor, saturated, words_of


class TalkSearch:
    """A message goes by its number in `said`."""

    def __init__(self, spans: Sequence[TalkSpan], text: str, just_said: Container[str]) -> None:
        """`just_said` has the terms of the answer to which `text` replies."""
        self.said = said = [one for span in spans for one in span.said]
        offsets = accumulate((len(span.said) for span in spans), initial=0)
        lists = [(at, span.terms) for span, at in zip(spans, offsets, strict=False)]
        bar, mean = rules.bar_for(text), sum([one.length for one in said]) / max(len(said), 1) or 1
        # For each term of the text, a word that has it and what it is worth.
        self.words = dict(islice(words_of(text).items(), rules.MOST_TERMS))
        self.worths: dict[str, float] = {}
        self.rare: set[str] = set()
        self._scores, self._with_a_rare_word = defaultdict[int, float](float), set[int]()
        weight = cache(lambda times, length: saturated(times / length_factor(length, mean)))
        self._holders: dict[str, Container[int]] = {}
        for term, word in self.words.items():
            counts = Counter([at + number for at, terms in lists if term in terms for number in terms[term]])
            share = rules.share_with(word, len(counts), len(said))
            if share > rules.COMMON_SHARE:
                continue
            self.worths[term] = worth = rules.term_worth(share, term in just_said)
            self._holders[term] = counts
            for number, times in counts.items():
                self._scores[number] += worth * weight(times, said[number].length)
            # Small numbers meet by chance, however few messages have them.
            if share <= bar.rare_share and not (word.isdigit() and len(word) < 4):
                self.rare.add(term)
                self._with_a_rare_word.update(counts)
        self._least = bar.least_worth(self._worth_of(self.worths), len(said))

    def best(self, in_view: Container[int]) -> list[tuple[float, int]]:
        """The scores and numbers of the best messages that have a rare word of the text, and are not in view."""
        scores, ranked = self._scores, []
        for number in self._with_a_rare_word:
            if (said := self.said[number]).position not in in_view:
                near = max([scores.get(number + step, 0) for step in (-2, -1, 1, 2)])
                score = rules.message_score(scores[number], near, said.is_person, len(self.said) - number)
                # Rounded, because the last bit of a logarithm differs between platforms.
                ranked.append((round(score, 6), number))
        return heapq.nlargest(rules.MOST_CANDIDATES, ranked)

    def is_telling(self, terms: frozenset[str]) -> bool:
        """Whether a passage with these terms is worth a reminder."""
        return self._worth_of(terms) >= self._least and not self.rare.isdisjoint(terms)

    def may_be_telling(self, number: int) -> bool:
        """Whether any passage of a message could be, as the index shows without reading it."""
        return self.is_telling(frozenset([term for term, holders in self._holders.items() if number in holders]))

    def _worth_of(self, terms: Container[str]) -> float:
        return round(sum([worth for term, worth in self.worths.items() if term in terms]), 6)

    def request_of(self, number: int) -> int | None:
        """The person's latest message up to this one."""
        return next((at for at in range(number, -1, -1) if self.said[at].is_person), None)

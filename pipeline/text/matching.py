"""Matches a query against texts that have no index, a passage at a time, and scores the passages with BM25."""

import re
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from keepline.pipeline.text.plain import reader_for, stretches
from keepline.pipeline.text.ranking import UNSPACED, length_factor, rarity, saturated, terms
from keepline.schemas.errors import bad_request

_PASSAGE_CHARS = 1200
_MAX_CLUES = 48
_MOST_KNOWN_WORDS = 200_000
_SNIPPET_CHARS, _SNIPPET_LEAD = 280, 60
# The weight of weak evidence: a word that is found only inside other words, or a single character of a script without
# spaces.
_WEAK = 0.3
_SHORTEST_SUBSTRING = 4
_LOOKS_EXACT = re.compile(r"[\d_]|\w[./:=-]\w|[a-z][A-Z]")
_SENTENCE_MARKS = "\"'`,.;:!?()"
# A table for `bytes.translate` that turns ASCII punctuation into spaces. Splitting text into words this way is several
# times as fast as with a regular expression.
_ONLY_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() else 0x20 for byte in range(256))


class _Clue(NamedTuple):
    # Any text that has the clue contains this string once its case is folded, so a quick look rules most texts out.
    needle: str
    # A word must have this stem to count. If it is empty, the needle counts wherever it stands.
    stem: str
    weight: float


class MatchedPassage(NamedTuple):
    start: int
    end: int
    has_phrase: bool
    # How often it has each of the query's clues, by the clue's number.
    counts: dict[int, int]


class Matcher:
    """One query. It learns how rare each clue is from the texts that it reads, so score only after reading them all."""

    def __init__(self, query: str) -> None:
        query = query.strip()
        is_quoted = len(query) > 2 and query[0] == query[-1] == '"'
        query = query[1:-1] if is_quoted else query
        self.phrase = _folded(query)
        if not self.phrase.strip():
            raise bad_request("the query is blank")
        # A quoted query matches only as a whole phrase. It has no clues, so all its matches score the same.
        self._clues = [] if is_quoted else list(dict.fromkeys(_clues(query)))[:_MAX_CLUES]
        # A query that is one path or identifier means the whole of it, so a passage must have all of its words.
        self.is_one_name = len(query.split()) == 1 and not UNSPACED.search(query) and bool(_LOOKS_EXACT.search(query))
        self._stems = {clue.stem: number for number, clue in enumerate(self._clues) if clue.stem}
        self._needs_a_pair = any(len(clue.needle) > 1 for clue in self._clues)
        self._has_needle = re.compile("|".join(re.escape(clue.needle) for clue in self._clues if clue.stem)).search
        # Stemming is slow, so what each word stands for is remembered.
        self._known_words: set[bytes] = set()
        self._telling_words: dict[bytes, list[int]] = {}
        self._passages = self._chars = 0
        self._passages_with: Counter[int] = Counter()

    def read(self, text: str, title: str = "") -> Iterator[MatchedPassage]:
        """The passages that match. The words of `title` count in each passage that has a match of its own."""
        readable = reader_for(text)
        for start, end in stretches(text, _PASSAGE_CHARS):
            self._passages += 1
            self._chars += end - start
            shown = readable(text[start:end])
            folded = _folded(shown)
            counts = self._counts(shown, folded)
            self._passages_with.update(counts.keys())
            if end < len(text) and self.phrase not in folded:
                # The phrase may start in this passage and end in the next.
                folded += _folded(readable(text[end : end + 8 * len(self.phrase)]))[: len(self.phrase) - 1]
            if (has_phrase := self.phrase in folded) or self._is_enough(counts):
                yield MatchedPassage(start, end, has_phrase, self._counts(title, _folded(title)) | counts)

    def score(self, passage: MatchedPassage) -> float:
        factor = length_factor(passage.end - passage.start, self._chars / self._passages)
        return sum(self._worth(number) * saturated(times / factor) for number, times in passage.counts.items())

    def snippet(self, text: str, passage: MatchedPassage) -> tuple[str, int]:
        """The words around the best match, and an offset in `text` that is at or a little before their start."""
        stretch = text[passage.start : passage.end + max(_SNIPPET_CHARS, 8 * len(self.phrase))]
        readable = reader_for(text)
        shown = readable(stretch)
        folded = _folded(shown)
        at = folded.find(self.phrase) if passage.has_phrase else self._densest(folded, passage)
        # Folding can change a text's length ("ß", ligatures), and so does reading it without escapes.
        at = bisect_left(range(len(shown)), at, key=lambda end: len(_folded(shown[:end])))
        start = max(at - _SNIPPET_LEAD, 0)
        if start and (space := re.search(r"\s", shown[start:at])):
            start += space.end()
        length = _SNIPPET_CHARS
        if passage.has_phrase:
            length += min(len(self.phrase), _SNIPPET_CHARS)
        return " ".join(shown[start : start + length].split()), passage.start + start

    def _worth(self, number: int) -> float:
        return self._clues[number].weight * rarity(self._passages_with[number], self._passages)

    def _is_enough(self, counts: dict[int, int]) -> bool:
        if not counts:
            return False
        if self.is_one_name:
            return bool(self._stems) and all(number in counts for number in self._stems.values())
        return not self._needs_a_pair or any(len(self._clues[number].needle) > 1 for number in counts)

    def _counts(self, text: str, folded: str) -> dict[int, int]:
        present = [(number, clue) for number, clue in enumerate(self._clues) if clue.needle in folded]
        counts = {number: folded.count(clue.needle) for number, clue in present if not clue.stem}
        if len(counts) < len(present):
            found = text.encode(errors="replace").translate(_ONLY_WORDS).split()
            if not self._known_words.issuperset(found):
                self._learn(set(found) - self._known_words)
            for numbers in filter(None, map(self._telling_words.get, found)):
                for number in numbers:
                    counts[number] = counts.get(number, 0) + 1
        return counts

    def _learn(self, new_words: set[bytes]) -> None:
        if len(self._known_words) < _MOST_KNOWN_WORDS:
            self._known_words |= new_words
        for word in new_words:
            if self._has_needle(_folded(text := word.decode())):
                self._telling_words[word] = [self._stems[stem] for stem in terms(text) if stem in self._stems]

    def _densest(self, folded: str, passage: MatchedPassage) -> int:
        """The offset at which a snippet would show the most of the query."""
        needles = [(self._clues[number].needle, self._worth(number)) for number in passage.counts]
        reach = _SNIPPET_CHARS - _SNIPPET_LEAD
        starts = {found.start() for needle, _ in needles for found in re.finditer(re.escape(needle), folded)}

        def worth(start: int) -> float:
            return round(sum(worth for needle, worth in needles if needle in folded[start : start + reach]), 6)

        return max(sorted(starts), key=worth, default=0)


def _clues(query: str) -> Iterator[_Clue]:
    for term in terms(query):
        if UNSPACED.match(term):
            yield _Clue(term, "", 1 if len(term) > 1 else _WEAK)
        else:
            # A stem may end in a letter that other forms of the word lack: "hope" and "hoping", "copi" and "copy".
            yield _Clue(term[:-1] if len(term) > 2 and term[-1] in "eil" else term, term, 1)
    for chunk in (chunk.strip(_SENTENCE_MARKS) for chunk in query.split()):
        if len(chunk) >= _SHORTEST_SUBSTRING and terms(chunk):
            yield _Clue(_folded(chunk), "", 1 if _LOOKS_EXACT.search(chunk) else _WEAK)


def _folded(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()

"""BM25F: ranks tools, skills and facts against a few words. No model and no randomness, so every replica agrees."""

import heapq
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import TYPE_CHECKING, TypeVar

import snowballstemmer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Amount = TypeVar("Amount", float, "NDArray[np.float64]")

# BM25's k1 and b, at their usual values.
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75
_MOST_CHARS = 8000
_LONGEST_STEMMED = 40
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, where spaces do not mark off the words that one searches for.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Indic vowel signs are not letters to `\w`.
UNSPACED = re.compile(f"[{_UNSPACED}]")
_RUN = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+)")
# The same for ASCII text, and quicker.
_ASCII_WORD = re.compile(rf"([A-Za-z0-9]{{1,{_LONGEST_STEMMED}}})[A-Za-z0-9]*")
_FUNCTION_WORD = re.compile(
    "a|about|also|am|an|and|any|are|as|at|be|been|but|by|can|could|did|do|does|for|from|had|has|have|he|her|his|how|i|"
    "if|in|into|is|it|its|me|my|of|on|or|our|please|s|she|should|so|some|t|than|that|the|their|them|then|there|these|"
    "they|this|those|to|us|was|we|were|what|when|where|which|who|why|will|with|would|you|your"
)


def terms(text: str) -> list[str]:
    """Stemmed words, with identifiers taken apart. Scripts without spaces give characters and their pairs."""
    if text.isascii():
        return list(chain.from_iterable(map(_word_terms, _ASCII_WORD.findall(text, 0, _MOST_CHARS))))
    found: list[str] = []
    for unspaced, word in _RUN.findall(unicodedata.normalize("NFKC", text[:_MOST_CHARS])):
        if unspaced:
            found += [*unspaced, *map("".join, pairwise(unspaced))]
        else:
            found += _word_terms(word[:_LONGEST_STEMMED])
    return found


def words_of(text: str) -> dict[str, str]:
    """For each term of a text, the first word that has it."""
    found: dict[str, str] = {}
    for unspaced, word in dict.fromkeys(_RUN.findall(unicodedata.normalize("NFKC", text[:_MOST_CHARS]))):
        for term in terms(unspaced) if unspaced else _word_terms(word[:_LONGEST_STEMMED]):
            found.setdefault(term, term if unspaced else word)
    return found


def unstemmed(text: str) -> list[str]:
    """The words whose stems `terms` gives, without the scripts that have no spaces. It is much faster."""
    runs = _RUN.findall(unicodedata.normalize("NFKC", text))
    return [piece for _, word in runs if word for piece in _pieces(word[:_LONGEST_STEMMED])]


@lru_cache(maxsize=50_000)
def _word_terms(word: str) -> tuple[str, ...]:
    # Porter's algorithm no longer changes, so every version of the library gives the same stems. A stemmer has state,
    # so threads cannot share one.
    return tuple(snowballstemmer.stemmer("porter").stemWords(_pieces(word)))


def _pieces(word: str) -> list[str]:
    pieces = _HUMP.split(word)
    if len(pieces) > 1:
        # The whole word is a term too, so that "github" finds "GitHub".
        pieces.insert(0, word)
    return [each for each in map(str.casefold, pieces) if not _FUNCTION_WORD.fullmatch(each)]


def rarity(documents_with_term: int, documents: int) -> float:
    return math.log(1 + (documents - documents_with_term + 0.5) / (documents_with_term + 0.5))


def length_factor(length: Amount, mean_length: float) -> Amount:
    """What a term's frequency is divided by, since a longer document has every word more often."""
    return 1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * length / mean_length


def saturated(frequency: Amount) -> Amount:
    """Each further occurrence of a term adds less than the one before."""
    return frequency / (_SATURATION + frequency)


class Ranking:
    """Each document is a row of fields, such as a name and a description. `weights` has a weight for each field."""

    def __init__(self, documents: Sequence[Sequence[str]], weights: Sequence[float]) -> None:
        self._count = len(documents)
        self._postings: dict[str, dict[int, float]] = {}
        for field, weight in enumerate(weights):
            counted = [Counter(terms(document[field])) for document in documents]
            mean = sum(each.total() for each in counted) / max(sum(map(bool, counted)), 1) or 1
            for number, each in enumerate(counted):
                worth = weight / length_factor(each.total(), mean)
                for term, times in each.items():
                    posting = self._postings.setdefault(term, {})
                    posting[number] = posting.get(number, 0) + worth * times

    @property
    def size(self) -> int:
        """An estimate of the memory held, in bytes."""
        return sum(300 + 90 * len(posting) for posting in self._postings.values())

    def best(self, query: str, limit: int, most_documents: int | None = None) -> list[tuple[int, float]]:
        """Documents' numbers with their scores. A term that is in more than `most_documents` counts for nothing."""
        scores: dict[int, float] = {}
        for term in dict.fromkeys(terms(query)):
            posting = self._postings.get(term, {})
            if most_documents is not None and len(posting) > most_documents:
                continue
            worth = rarity(len(posting), self._count)
            for number, frequency in posting.items():
                scores[number] = scores.get(number, 0) + worth * saturated(frequency)
        # Rounded, because the last bit of a logarithm differs between platforms.
        rounded = ((number, round(score, 6)) for number, score in scores.items())
        return heapq.nsmallest(limit, rounded, key=lambda pair: (-pair[1], pair[0]))

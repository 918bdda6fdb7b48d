"""What a query asks for, and where a text has it."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from keepline.pipeline.text.plain import reader_for, stretches
from keepline.pipeline.text.ranking import UNSPACED, terms
from keepline.pipeline.text.snippets import snippet_at
from keepline.pipeline.text.word_index import folded
from keepline.schemas.errors import bad_request

PASSAGE_CHARS = 1200
# No character takes more room than this in JSON's escapes.
ESCAPED_CHARS = 12
_MAX_CLUES = 48
# A snippet starts where this many characters show the most of the query.
_SHOWN_TOGETHER = 220
# How much text on each side of a passage a snippet may reach into.
_MARGIN_CHARS = 800
# The weight of weak evidence: a word that is found only inside other words, or a single character of a script without
# spaces.
_WEAK = 0.3
_SHORTEST_SUBSTRING = 4
_LOOKS_EXACT = re.compile(r"[\d_]|\w[./:=-]\w|[a-z][A-Z]")
_SENTENCE_MARKS = "\"'`,.;:!?()"


class Clue(NamedTuple):
    # With a stem, each word that has the stem starts with this. Without one, it counts wherever it stands.
    needle: str
    stem: str
    weight: float


class Query:
    def __init__(self, query: str) -> None:
        query = query.strip()
        is_quoted = len(query) > 2 and query[0] == query[-1] == '"'
        query = query[1:-1] if is_quoted else query
        self.phrase = folded(query)
        if not self.phrase.strip():
            raise bad_request("the query is blank")
        # A quoted query matches only as a whole phrase. It has no clues, so all its matches score the same.
        self.clues = [] if is_quoted else list(dict.fromkeys(_clues(query)))[:_MAX_CLUES]
        # A query that is one path or identifier means the whole of it, so a passage must have all of its words.
        self.is_one_name = len(query.split()) == 1 and not UNSPACED.search(query) and bool(_LOOKS_EXACT.search(query))

    def starts_in(self, text: str, start: int, end: int) -> bool:
        """Whether the whole phrase starts in this passage. It may end in the next."""
        readable, length = reader_for(text), len(self.phrase)
        following = folded(readable(text[end : end + ESCAPED_CHARS * length]))[: length - 1]
        return self.phrase in folded(readable(text[start:end])) + following

    def best_passage(self, text: str, worth: Mapping[Clue, float]) -> tuple[int, int]:
        """For a text that no index has."""
        readable = reader_for(text)

        def rank(passage: tuple[int, int]) -> tuple[bool, float]:
            return self.starts_in(text, *passage), _worth_of(folded(readable(text[slice(*passage)])), worth)

        return max(stretches(text, PASSAGE_CHARS), key=rank)

    def snippet(self, text: str, start: int, end: int, worth: Mapping[Clue, float]) -> tuple[str, int]:
        """The words around a passage's best match, and an offset in `text` that is at or a little before them."""
        readable = reader_for(text)
        first = max(start - _MARGIN_CHARS, 0)
        last = end + _MARGIN_CHARS + ESCAPED_CHARS * len(self.phrase)
        before, own = readable(text[first:start]), readable(text[start:end])
        shown = own + readable(text[end:last])
        searched, own_length = folded(shown), len(folded(own))
        at, length = searched.find(self.phrase, 0, own_length + len(self.phrase) - 1), len(self.phrase)
        if at < 0:
            at, length = _densest(searched, own_length, worth)
        if not shown.isascii():
            # Folding can change a text's length, as with "ß" and ligatures.
            at = bisect_left(range(len(shown)), at, key=lambda offset: len(folded(shown[:offset])))
        snippet, offset = snippet_at(before + shown, len(before) + at, length, first > 0, last < len(text))
        # Escapes make the text longer than what is shown of it, so counting on from a known place never goes too far.
        return snippet, start + offset - len(before) if offset >= len(before) else first + offset


def _worth_of(text: str, worth: Mapping[Clue, float]) -> float:
    return sum([value for clue, value in worth.items() if clue.needle in text])


def _densest(text: str, end: int, worth: Mapping[Clue, float]) -> tuple[int, int]:
    """The offset before `end` at which a snippet would show the most of the query, and the length of what it shows."""
    worth = {clue: value for clue, value in worth.items() if clue.needle in text}
    starts = {found.start() for clue in worth for found in re.finditer(re.escape(clue.needle), text[:end])}
    at = max(sorted(starts), key=lambda start: _worth_of(text[start : start + _SHOWN_TOGETHER], worth), default=0)
    shown = text[at : at + _SHOWN_TOGETHER]
    return at, max((shown.find(clue.needle) + len(clue.needle) for clue in worth if clue.needle in shown), default=0)


def _clues(query: str) -> Iterator[Clue]:
    for term in terms(query):
        if UNSPACED.match(term):
            yield Clue(term, "", 1 if len(term) > 1 else _WEAK)
        else:
            # A stem may end in a letter that other forms of the word lack: "hope" and "hoping", "copi" and "copy".
            yield Clue(term[:-1] if len(term) > 2 and term[-1] in "eil" else term, term, 1)
    for chunk in (chunk.strip(_SENTENCE_MARKS) for chunk in query.split()):
        if len(chunk) >= _SHORTEST_SUBSTRING and terms(chunk):
            yield Clue(folded(chunk), "", 1 if _LOOKS_EXACT.search(chunk) else _WEAK)

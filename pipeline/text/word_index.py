"""Which passages hold a word, a part of a word or a row of words. It is SQLite's FTS5.

FTS5 only lists the passages. Its own ranking is not used, since that would count passages that a reader may not see.
"""

import re
import sqlite3
import unicodedata
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from keepline.pipeline.text.ranking import UNSPACED, unstemmed

# A row also holds this much of what follows its passage, so a piece of a phrase that is no longer is whole in one row.
OVERLAP_CHARS = 48
# `words` has every word in its place. `counts` has each word and each part of an identifier once, with how often the
# passage has it. Neither keeps the text. Nothing may spill into a temporary file, where `forget` would not reach it.
_TABLES = """
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(row, content='', columnsize=0, tokenize=ascii);
CREATE VIRTUAL TABLE IF NOT EXISTS counts USING fts5(row, content='', columnsize=0, tokenize=ascii, detail=none);
CREATE VIRTUAL TABLE IF NOT EXISTS each_word USING fts5vocab(words, row);
CREATE VIRTUAL TABLE IF NOT EXISTS each_count USING fts5vocab(counts, instance);
"""
# Between a word and its count. FTS5 takes it for a letter, and no word has it.
_TIMES = "\u00d7"
# A table for `bytes.translate` that turns ASCII punctuation into spaces, as FTS5 does. Splitting text into words this
# way is several times as fast as with a regular expression.
_ONLY_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() else 0x20 for byte in range(256))
_UNSPACED_RUN = re.compile(f"{UNSPACED.pattern}+")
_DIGIT = re.compile("[0-9]")
_SHORTEST_CODE = 4
# A longer word with a digit is a hash or encoded data, whose capitals mark no parts.
_LONGEST_NAME = 24
_MOST_KNOWN_WORDS = 50_000
_ALTERNATIVES_AT_ONCE = 200
_SHORTEST_ENDING = 3
# SQLite's own default.
_CACHE_BYTES = 2_000_000

Numbers = NDArray[np.int64]


class Counts(NamedTuple):
    """Rows of a word, a count, and how many passages have the word so often. A count of 0 is for only the title."""

    words: list[str]
    times: list[int]
    sizes: list[int]
    # Those of one row after another.
    passages: Numbers


def folded(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def is_code(word: str) -> bool:
    """Ids and long numbers are most of a session's distinct words, so only `words` has them."""
    return len(word) >= _SHORTEST_CODE and bool(_DIGIT.search(word))


class _Counted(dict[bytes, list[str]]):
    """What each word adds to `counts`."""

    def __missing__(self, spelling: bytes) -> list[str]:
        if len(self) >= _MOST_KNOWN_WORDS:
            self.clear()
        word = spelling.decode()
        if word.isascii() and is_code(word):
            has_parts = len(word) <= _LONGEST_NAME and word != word.lower()
            return unstemmed(word)[1:] if has_parts else []
        self[spelling] = counted = unstemmed(word)
        return counted

    def of(self, text: str) -> Iterator[str]:
        spelled = (text if text.isascii() else _UNSPACED_RUN.sub(" ", text)).encode(errors="replace")
        return chain.from_iterable(map(self.__getitem__, spelled.translate(_ONLY_WORDS).split()))


class WordIndex:
    """Its passages are numbered from 0."""

    def __init__(self, saved: bytes = b"", db: sqlite3.Connection | None = None) -> None:
        """It is in memory, unless it is given a database."""
        self._db, self._is_in_memory = db or sqlite3.connect(":memory:", check_same_thread=False), db is None
        weakref.finalize(self, self._db.close)
        if saved:
            self._db.deserialize(saved)
        self._db.executescript("PRAGMA temp_store = MEMORY;" + ("" if saved else _TABLES))
        # Every word, between spaces. It is listed when it is first needed.
        self._vocabulary, self._most_vocabulary = "", 0

    def add(self, first: int, passages: Iterable[tuple[str, str, str]]) -> None:
        """Each comes as its text, the text that follows it, and its title."""
        counted, added = _Counted(), set[str]()
        with self._db:
            for number, (text, following, title) in enumerate(passages, first):
                times = dict.fromkeys(counted.of(title), 0) | Counter(counted.of(text))
                counts = " ".join([f"{word}{_TIMES}{count}" for word, count in times.items()])
                words = _spaced(folded(text) + folded(following)[:OVERLAP_CHARS])
                self._db.execute("INSERT INTO words (rowid, row) VALUES (?, ?)", (number, words))
                self._db.execute("INSERT INTO counts (rowid, row) VALUES (?, ?)", (number, counts))
                if self._vocabulary:
                    added.update(words.split(" "))
        # Listing all words again would take a growing index longer than the rest of a search. Repeats do no harm.
        self._vocabulary += " ".join([*added, ""])
        if len(self._vocabulary) > self._most_vocabulary:
            self._vocabulary = ""

    def forget_vocabulary(self) -> None:
        """For when another process has added passages."""
        self._vocabulary = ""

    def packed(self) -> bytes:
        self._db.executescript(
            "INSERT INTO words (words) VALUES ('optimize'); INSERT INTO counts (counts) VALUES ('optimize'); VACUUM;"
        )
        return self._db.serialize()

    @property
    def size(self) -> int:
        """An estimate of the memory held, in bytes, with the vocabulary and SQLite's cache of the pages."""
        (size,) = self._db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()
        return 200_000 + (2 * int(size) if self._is_in_memory else min(int(size), _CACHE_BYTES) + int(size) // 8)

    def counted(self, start: str) -> Counts:
        """The words that start so."""
        asked = "SELECT term, count(*), group_concat(doc) FROM each_count WHERE term >= ? AND term < ? GROUP BY term"
        rows = self._db.execute(asked, (start, start + "\U0010ffff")).fetchall()
        terms = [term.rpartition(_TIMES) for term, _, _ in rows]
        words, times = [word for word, _, _ in terms], [int(times) for _, _, times in terms]
        return Counts(words, times, [size for _, size, _ in rows], _numbers(",".join(row[2] for row in rows)))

    def starting(self, start: str) -> Numbers:
        """The passages with a word that starts so."""
        return self._matching([_phrase(_spaced(start).split(" ")) + "*"])

    def holding(self, part: str) -> Numbers:
        """The passages with the words of a folded string in a row, where the first and last may be parts of words."""
        words, is_open, ending = _read(part)
        if not words:
            return _numbers(None)
        is_open = is_open and len(words[0]) >= _SHORTEST_ENDING
        firsts = self._words_with(words[0], at_end=len(words) > 1 or not ending) if is_open else words[:1]
        return self._matching([_phrase([first, *words[1:]]) + ending for first in firsts])

    def inside(self, letters: str) -> Numbers:
        """`holding` for a word, without the many passages that `counted` lists for it too."""
        found = self._words_with(letters, at_end=False)
        return self._matching([_phrase([word]) for word in found if not (word.startswith(letters) and word.isalpha())])

    def may_hold(self, part: str) -> Numbers | None:
        """Every passage in which a folded string of up to `OVERLAP_CHARS` starts, and some more. None means all."""
        words, is_open, ending = _read(part)
        firsts = words[:1]
        if words and is_open:
            firsts = self._words_with(words[0], at_end=len(words) > 1 or not ending)
            if len(firsts) > _ALTERNATIVES_AT_ONCE:
                words, firsts = words[1:], words[1:2]
            elif len(firsts) > 1 and len(words) > 2:
                # FTS5 would list the passages of all the later words again for each alternative.
                rest = self._matching([_phrase(words[1:]) + ending])
                pairs = [_phrase([first, words[1]]) for first in firsts] if len(rest) else []
                return np.intersect1d(rest, self._matching(pairs))
        return self._matching([_phrase([first, *words[1:]]) + ending for first in firsts]) if words else None

    def _words_with(self, part: str, at_end: bool) -> list[str]:
        if not self._vocabulary:
            (listed,) = self._db.execute("SELECT group_concat(term, ' ') FROM each_word").fetchone()
            self._vocabulary = f" {listed or ''} "
            self._most_vocabulary = 2 * len(self._vocabulary)
        listed, part, found, end = self._vocabulary, part + " " * at_end, [], 0
        while (at := listed.find(part, end)) >= 0:
            end = listed.index(" ", at)
            found.append(listed[listed.rindex(" ", 0, at) + 1 : end])
        return list(dict.fromkeys(found))

    def _matching(self, phrases: list[str]) -> Numbers:
        found = []
        for start in range(0, len(phrases), _ALTERNATIVES_AT_ONCE):
            asked = " OR ".join(phrases[start : start + _ALTERNATIVES_AT_ONCE])
            found += self._db.execute("SELECT group_concat(rowid) FROM words(?)", (asked,)).fetchone()
        return _numbers(",".join(filter(None, found)))


def _numbers(listed: str | None) -> Numbers:
    """SQLite hands over a list as one text many times as fast as it does row by row."""
    return np.fromstring(listed or "", np.int64, sep=",")


def _spaced(text: str) -> str:
    """With spaces for punctuation, and with each character of a script without spaces as a word."""
    text = text if text.isascii() else _UNSPACED_RUN.sub(lambda run: f" {' '.join(run[0])} ", text)
    return text.encode(errors="replace").translate(_ONLY_WORDS).decode()


def _read(part: str) -> tuple[list[str], bool, str]:
    """A string's words, whether the first may be the end of a longer one, and FTS5's mark if the last may go on."""
    spaced = _spaced(part)
    return list(filter(None, spaced.split(" "))), not spaced.startswith(" "), "" if spaced.endswith(" ") else "*"


def _phrase(words: list[str]) -> str:
    # A word has no quotation mark, so nothing in a query can be taken for FTS5's syntax.
    return f'"{" ".join(words)}"'

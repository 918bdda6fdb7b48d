"""A long output without its noise: escapes, encoded data, and lines that say the same thing over and over."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple

from keepline.pipeline.text.plain import is_escaped, reader_for

# To bound the work, repeated lines are looked for only in about this much at each end of a text.
_EDGE_CHARS, _EDGE_LINES = 500_000, 15_000
_MIDDLE_CHARS = 2_000_000
_TIMES_SHOWN = 4
# A shorter run of repeats costs little more than the note that would replace it.
_SHORTEST_RUN_CHARS = 300
_SHORTEST_WORDING = 8
_SHORTEST_ENCODED = 400
_LINE = re.compile(r"[^\r\n]*+(?:\r++\n?|\n)|.+")
_ESCAPED_LINE = re.compile(r"(?:[^\\\n]++|\\[^nr\n])*+(?:(?:\\r)?\\n|\\r|\\?\n)|.+")
# What differs between two lines of one kind: numbers, paths and quoted names.
_VARYING_WORD = re.compile(r"(?<!\S)[^\s\d/'`]*+[\d/'`]\S*+")
_BASE64 = re.compile(rf"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{{{_SHORTEST_ENCODED},}}+=*")


# Writes the note that replaces something left out, from a description of it and its offset in the original.
Note = Callable[[str, int], str]


class _Fragment(NamedTuple):
    # Where the fragment starts and ends in the original.
    start: int
    end: int
    text: str


class Condensed:
    def __init__(self, original: str, note: Note) -> None:
        middle, tail = _edge(original[:_EDGE_CHARS]), len(original) - _edge(original[-_EDGE_CHARS:])
        if tail <= middle:
            fragments = first = last = list(_collapsed(_lines(original, 0, len(original), note), note))
        else:
            first = list(_collapsed(_lines(original, 0, middle, note), note))
            last = list(_collapsed(_lines(original, tail, len(original), note), note))
            between = reader_for(original)(original[middle : min(tail, middle + _MIDDLE_CHARS)])
            fragments = [*first, _Fragment(middle, tail, between), *last]
        self.text = "".join(fragment.text for fragment in fragments)
        # How many characters at each end of `text` were condensed. The middle of a very long text was not, and may be
        # cut short, so it is good for searching but not for showing.
        self.head_chars, self.tail_chars = (sum(len(fragment.text) for fragment in edge) for edge in (first, last))
        self._fragments = [*fragments, _Fragment(len(original), len(original), "")]
        self._starts = [0, *accumulate(len(fragment.text) for fragment in fragments)]

    def original_offset(self, offset: int) -> int:
        """Where an offset of `text` lies in the original.

        Inside a line that was changed the answer may be a little early. It is never late, so reading on from it skips
        nothing.
        """
        number = bisect_right(self._starts, offset) - 1
        fragment = self._fragments[number]
        return min(fragment.start + offset - self._starts[number], fragment.end)


def _edge(text: str) -> int:
    lines = max(text.count(line_break) for line_break in ("\n", "\r", "\\n", "\\r"))
    return len(text) * _EDGE_LINES // max(lines, _EDGE_LINES)


def _lines(original: str, start: int, end: int, note: Note) -> Iterator[_Fragment]:
    read = reader_for(original)
    for line in (_ESCAPED_LINE if is_escaped(original) else _LINE).finditer(original, start, end):
        text = read(line[0])
        if len(text) >= _SHORTEST_ENCODED:
            text = _BASE64.sub(partial(_noted_if_encoded, note, line.start()), text)
        yield _Fragment(line.start(), line.end(), text)


def _noted_if_encoded(note: Note, line_start: int, run: re.Match[str]) -> str:
    """Base64 mixes capitals, small letters and digits.

    A long number, a gene sequence or a row of one letter does not, and is kept.
    """
    is_encoded = all(re.search(kind, run[0]) for kind in ("[a-z]", "[A-Z]", "[0-9]"))
    return note(f"{len(run[0])} characters of encoded data", line_start + run.start()) if is_encoded else run[0]


def _collapsed(lines: Iterator[_Fragment], note: Note) -> Iterator[_Fragment]:
    """A run of lines whose wording has all been shown several times becomes a note and the run's last line."""
    seen: Counter[str] = Counter()

    def is_repeat(line: _Fragment) -> bool:
        text = line.text.strip()
        wording = _VARYING_WORD.sub("", text)
        # In a table or a list of files, the numbers and paths are the content. So a line that has little else counts as
        # a repeat only if all of it is the same.
        key = wording if len(wording.replace(" ", "")) >= max(_SHORTEST_WORDING, len(text) // 3) else text
        seen[key] += 1
        return seen[key] > _TIMES_SHOWN

    for repeats, group in groupby(lines, key=is_repeat):
        *run, last = group
        if repeats and sum(len(line.text) for line in run) >= _SHORTEST_RUN_CHARS:
            yield _Fragment(
                run[0].start, run[0].start, note(f"{len(run)} lines much like earlier ones", run[0].start) + "\n"
            )
        else:
            yield from run
        yield last

"""Stretches of a file's text. Each is held as runs of a few lines, so that a change costs only the runs it touches."""

import re
import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from keepline.pipeline.classify.strings import exact_strings
from keepline.pipeline.text import tokens

# A longer line is minified code or data, and hosts often cut it.
_LONGEST_LINE_CHARS = 1900
_SHORTEST_RUN, _LONGEST_RUN = 10, 28
_MOST_POSITIONS = 6

# A plain word, such as a folder's name, is in unrelated code by chance.
_is_identifier = re.compile(r"[a-z0-9][A-Z]|[A-Za-z]_|[A-Z]{2}[a-z]").search

_length_of, _text_of = attrgetter("length"), attrgetter("text")


class Sighting(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """When lines were read or written: the position of the event that shows them, and the assistant turn."""

    position: int
    turn: int
    is_written: bool = False


class Run(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Text is shown or left out a run at a time."""

    # Each of its lines ends with a line break.
    text: str
    length: int
    tokens: int
    # Its identifiers and paths.
    names: tuple[str, ...]
    # The events that its lines come from, in order, and the latest turn that saw any of them.
    positions: tuple[int, ...]
    turn: int
    is_written: bool
    # How many lines the read or the edit that showed it had. A narrow look means a closer interest.
    seen_with: int
    # The parts of its names that are identifiers, by which a reminder finds it.
    identifiers: tuple[str, ...] = ()

    def with_lines(self, lines: list[str]) -> "Run":
        text = "\n".join([*lines, ""])
        names = tuple(map(sys.intern, exact_strings(text)))
        identifiers = tuple(map(sys.intern, filter(_is_identifier, dict.fromkeys(pieces_of(" ".join(names))))))
        return replace(
            self, text=text, length=len(lines), tokens=tokens.count(text), names=names, identifiers=identifiers
        )

    def edited(self, sighting: Sighting) -> "Run":
        positions = self.positions if sighting.position in self.positions else (*self.positions, sighting.position)
        # The oldest says whether the text may have changed since, so it always stays.
        positions = positions[:1] + positions[1:][1 - _MOST_POSITIONS :]
        return replace(self, positions=positions, turn=sighting.turn, is_written=True)


class Stretch(msgspec.Struct, array_like=True):
    """Lines that follow each other without a gap."""

    # The number of its first line; 0 where that is unknown.
    first: int
    runs: list[Run]
    is_number_exact: bool = True

    @classmethod
    def of(cls, lines: list[str], first: int, is_number_exact: bool, sighting: Sighting) -> Iterator["Stretch"]:
        """One stretch, or several if some lines are too long to keep."""
        like = _run_seen(sighting, len(lines))
        too_long = [at for at, line in enumerate(lines) if len(line) > _LONGEST_LINE_CHARS]
        for before, end in pairwise([-1, *too_long, len(lines)]):
            if end > before + 1:
                yield cls(first and first + before + 1, _runs(lines[before + 1 : end], like), is_number_exact)

    @property
    def length(self) -> int:
        return sum(map(_length_of, self.runs))

    @property
    def text(self) -> str:
        return "".join(map(_text_of, self.runs))

    def lines(self, start: int = 0, end: int | None = None) -> list[str]:
        if end is None:
            return self.text.split("\n")[start:-1]
        first, last, offset = self._runs_over(start, end)
        return "".join(map(_text_of, self.runs[first:last])).split("\n")[start - offset : end - offset]

    def without(self, gone: Iterable[tuple[int, int]]) -> list["Stretch"]:
        """What is left beside some ranges of lines. They may overlap, and reach past either end."""
        parts, reached, length = [], 0, self.length
        for start, end in [*sorted(one for one in gone if one[0] < one[1]), (length, length)]:
            if reached < min(start, length):
                parts.append(self._part(reached, min(start, length)))
            reached = max(reached, end)
        return parts

    def splice(self, start: int, end: int, lines: list[str], sighting: Sighting) -> None:
        first, last, offset = self._runs_over(start, end)
        old = "".join(map(_text_of, self.runs[first:last])).split("\n")[:-1]
        before, after = old[: start - offset], old[end - offset :]
        like = _run_seen(sighting, len(lines))
        if before or after:
            positions = sorted({position for run in self.runs[first:last] for position in run.positions})
            seen_with = self.runs[first].seen_with if before else len(lines)
            like = replace(like, positions=tuple(positions), seen_with=max(seen_with, 1)).edited(sighting)
        self.runs[first:last] = _runs([*before, *lines, *after], like)

    def replace_in_lines(self, old: str, new: str, sighting: Sighting) -> None:
        """Neither text has a line break."""
        for at, run in enumerate(self.runs):
            if old and old in run.text:
                self.runs[at] = run.edited(sighting).with_lines(run.text.replace(old, new).split("\n")[:-1])

    def see_again(self, turn: int) -> None:
        self.runs = [replace(run, turn=turn) for run in self.runs]

    def _runs_over(self, start: int, end: int) -> tuple[int, int, int]:
        """The range of runs that hold a range of lines, and how many lines stand before those runs."""
        first = offset = reached = 0
        for at, run in enumerate(self.runs):
            if reached >= end:
                return first, at, offset
            reached += run.length
            if reached <= start:
                first, offset = at + 1, reached
        return first, len(self.runs), offset

    def _part(self, start: int, end: int) -> "Stretch":
        first, last, offset = self._runs_over(start, end)
        runs = []
        for run in self.runs[first:last]:
            is_whole = start <= offset and offset + run.length <= end
            kept = slice(max(start - offset, 0), min(end - offset, run.length))
            runs.append(run if is_whole else run.with_lines(run.text.split("\n")[kept]))
            offset += run.length
        return Stretch(self.first and self.first + start, runs, self.is_number_exact)


def pieces_of(names: str) -> list[str]:
    """The parts of a dotted name or a path count by themselves, since code names one thing in several ways."""
    return names.replace(".", " ").replace("/", " ").replace("-", " ").split()


def _run_seen(sighting: Sighting, lines: int) -> Run:
    return Run("", 0, 0, (), (sighting.position,), sighting.turn, sighting.is_written, max(lines, 1))


def _runs(lines: list[str], like: Run) -> list[Run]:
    """They end at blank lines where they can, as functions do."""
    runs, start = [], 0
    for end, line in enumerate(lines, 1):
        length = end - start
        if end == len(lines) or length == _LONGEST_RUN or (length >= _SHORTEST_RUN and not line.strip()):
            runs.append(like.with_lines(lines[start:end]))
            start = end
    return runs

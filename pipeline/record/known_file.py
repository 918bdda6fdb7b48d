"""The last known text of one file, as stretches of whole lines.

A read adds lines and replaces those that it overlaps. An edit is applied where its old text is found exactly once. In
every other case the lines that it may have touched are forgotten: to know less is safe, and to show old text is not.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice, pairwise
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from keepline.pipeline.claims.edits import Replacement
from keepline.pipeline.claims.reads import Shown
from keepline.pipeline.record.stretches import Sighting, Stretch

# Of all files together. That is about what a prompt of 200,000 tokens can show. Each run counts for a little more.
MAX_KNOWN_CHARS, _RUN_CHARS = 500_000, 100
# A shorter line, such as a lone brace, is in many places of a file and so identifies none of them.
_TELLING_LINE_CHARS = 12


@dataclass
class _NewLines:
    """The lines that a read has just shown."""

    lines: list[str]
    first: int
    is_number_exact: bool

    @cached_property
    def places(self) -> dict[str, int]:
        return _unique_places(self.lines)


class _Match(NamedTuple):
    stretch: Stretch
    # The lines that it touches, and what stands on them before and after it.
    start: int
    end: int
    before: str
    after: str


class KnownFile(msgspec.Struct, array_like=True):
    path: str
    stretches: list[Stretch] = []
    # The turns in which it was last read or edited, and last edited.
    touched: int = 0
    edited: int = 0
    # The position of the latest sign that something else has changed it.
    doubted: int = 0

    def copy(self) -> "KnownFile":
        """One that later reads and edits leave alone. Runs never change, so they are shared."""
        return replace(self, stretches=[replace(stretch, runs=list(stretch.runs)) for stretch in self.stretches])

    def read(self, shown: Shown, sighting: Sighting) -> None:
        lines = shown.lines
        new = _NewLines(lines, shown.first, shown.is_number_exact)
        kept = [part for old in self.stretches for part in self._outside(old, new, sighting.position)]
        self.stretches = _joined([*kept, *Stretch.of(lines, new.first, new.is_number_exact, sighting)])

    def _outside(self, old: Stretch, new: _NewLines, position: int) -> list[Stretch]:
        """What is left of a stretch beside newer lines. Shared lines say where it lies better than numbers do."""
        is_numbered, shift, length = bool(old.first and new.first), old.first - new.first, len(new.lines)
        covered = [(-shift, length - shift)] if is_numbered else []
        if is_numbered and old.is_number_exact and new.is_number_exact:
            if old.runs[0].positions[0] == position:
                return old.without(covered)
            if self.doubted < old.runs[0].positions[0]:
                start, end = max(-shift, 0), min(old.length, length - shift)
                if start >= end or old.lines(start, end) == new.lines[start + shift : end + shift]:
                    # A line that both hold in different places may just stand in the file twice.
                    return old.without(covered)
                self.doubted = position
        lines = old.lines()
        own = {} if new.places.keys().isdisjoint(lines) else _unique_places(lines)
        if shared := [(at, new.places[line]) for line, at in own.items() if line in new.places]:
            (start, start_there), (end, end_there) = shared[0], shared[-1]
            covered += [(start - start_there, end + length - end_there), *((at, at + 1) for at, _ in shared)]
            old.is_number_exact = False
            if new.first and not old.first:
                old.first = max(new.first + start_there - start, 1)
            elif old.first and not new.first:
                new.first = max(old.first + start - start_there, 1)
        return old.without(covered)

    def replace(self, edit: Replacement, sighting: Sighting) -> None:
        matches = list(islice((match for stretch in self.stretches for match in _matches(stretch, edit)), 2))
        is_placed = len(matches) == 1 and (not edit.is_hunk or any(map(is_telling, edit.old.split("\n"))))
        if is_placed and not edit.everywhere:
            placed = matches[0].stretch
            # A hunk goes to the first place that fits, which may be in a part of the file that was never read.
            if edit.is_hunk and not (placed.first == 1 and placed.is_number_exact):
                self.doubted = max(self.doubted, sighting.position + 1)
            # Stretches whose places are uncertain may hold a second copy of some of these lines.
            self._forget(edit, [one for one in self.stretches if one is not placed and not _are_apart(one, placed)])
            self._apply(matches[0], edit.new, sighting)
            return
        if edit.everywhere and "\n" not in edit.old + edit.new:
            for stretch in self.stretches:
                stretch.replace_in_lines(edit.old, edit.new, sighting)
            return
        self._forget(edit, self.stretches, by_single_lines=True)
        if edit.old.count("\n") != edit.new.count("\n") or not edit.old:
            for stretch in self.stretches:
                stretch.is_number_exact = False
        # The new text is known, though not where it stands. Outside a hunk, its first and last line may be halves.
        lines = edit.new.split("\n")[0 if edit.is_hunk else 1 : -1]
        self.read(Shown(self.path, 0, lines, False), sighting)

    def _apply(self, match: _Match, new: str, sighting: Sighting) -> None:
        stretch, start, end, before, after = match
        *lines, unfinished = (before + new + after).split("\n")
        if unfinished and end < stretch.length:
            # The edit took a line break away, so the next line moves up.
            lines.append(unfinished + stretch.lines(end, end + 1)[0])
            end += 1
        for other in self.stretches:
            if other is not stretch and other.first and len(lines) != end - start:
                if stretch.first and other.first > stretch.first:
                    other.first = max(other.first + len(lines) - (end - start), 1)
                other.is_number_exact = other.is_number_exact and stretch.is_number_exact
        stretch.splice(start, end, lines, sighting)
        self.stretches = [one for one in self.stretches if one.runs]

    def forget(self, old: str) -> None:
        """Drop the text that the file was found not to have."""
        self._forget(Replacement(old, old), self.stretches)

    def _forget(self, edit: Replacement, among: list[Stretch], by_single_lines: bool = False) -> None:
        """Drop the lines that an edit's old text may cover, whatever their white space.

        `by_single_lines` also drops each telling line that the edit removes, for text that has drifted from the file's.
        """
        old = edit.old.removesuffix("\n") if edit.new.endswith("\n") or not edit.new else edit.old
        wanted = [line.strip() for line in old.split("\n")] if edit.old else []
        removed = set(filter(is_telling, wanted)) - {line.strip() for line in edit.new.split("\n")}
        parts: dict[int, list[Stretch]] = {}
        if not wanted:
            return
        for stretch in among:
            lines = list(map(str.strip, stretch.lines()))
            gone = {at for at, line in enumerate(lines) if line in removed} if by_single_lines else set()
            # Every place where it fits, also hanging over either end of the stretch.
            starts = [at for at, line in enumerate(lines) if _fits(line, wanted, 0)]
            for start in (*range(1 - len(wanted), 0), *starts):
                overlap = range(max(start, 0), min(start + len(wanted), len(lines)))
                if all(_fits(lines[at], wanted, at - start) for at in overlap):
                    gone.update(overlap)
            parts[id(stretch)] = stretch.without([(at, at + 1) for at in gone])
        self.stretches = [part for stretch in self.stretches for part in parts.get(id(stretch), [stretch])]


def within_limit(files: list[KnownFile]) -> list[KnownFile]:
    """Without the text that was seen longest ago, if there is too much."""
    runs = [run for file in files for stretch in file.stretches for run in stretch.runs]
    excess = sum([len(run.text) + _RUN_CHARS for run in runs]) - MAX_KNOWN_CHARS
    if excess <= 0:
        return files
    oldest = set[int]()
    for run in sorted(runs, key=attrgetter("turn")):
        if excess > 0:
            oldest.add(id(run))
            excess -= len(run.text) + _RUN_CHARS
    for file in files:
        file.stretches = [part for stretch in file.stretches for part in _without_runs(stretch, oldest)]
    return [file for file in files if file.stretches]


def _without_runs(stretch: Stretch, gone: set[int]) -> list[Stretch]:
    if gone.isdisjoint(map(id, stretch.runs)):
        return [stretch] if stretch.runs else []
    edges = pairwise(accumulate((run.length for run in stretch.runs), initial=0))
    return stretch.without(lines for run, lines in zip(stretch.runs, edges, strict=True) if id(run) in gone)


def _are_apart(one: Stretch, other: Stretch) -> bool:
    return one.is_number_exact and other.is_number_exact


def _fits(line: str, wanted: list[str], at: int) -> bool:
    """The first and the last line of an edit's old text may be halves."""
    if len(wanted) == 1:
        return wanted[0] in line
    if at == 0:
        return line.endswith(wanted[0])
    return line.startswith(wanted[at]) if at == len(wanted) - 1 else line == wanted[at]


def _matches(stretch: Stretch, edit: Replacement) -> Iterator[_Match]:
    if not edit.old:
        return
    text = stretch.text
    at, start, counted_to = text.find(edit.old), 0, 0
    while at >= 0:
        line_start, end = text.rfind("\n", 0, at) + 1, at + len(edit.old)
        line_end = text.index("\n", end - 1) + 1
        if not edit.is_hunk or line_start == at:
            start, counted_to = start + text.count("\n", counted_to, at), at
            yield _Match(
                stretch, start, start + text.count("\n", at, line_end), text[line_start:at], text[end:line_end]
            )
        at = text.find(edit.old, at + 1)


def is_telling(line: str) -> bool:
    return len(line.strip()) >= _TELLING_LINE_CHARS


def _unique_places(lines: list[str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for at, line in enumerate(lines):
        if len(line.strip()) >= _TELLING_LINE_CHARS:
            places[line] = -1 if line in places else at
    return {line: at for line, at in places.items() if at >= 0}


def _joined(stretches: list[Stretch]) -> list[Stretch]:
    """In the file's order, with neighbours as one. Those whose place is unknown come last."""
    joined: list[Stretch] = []
    for stretch in sorted(stretches, key=lambda one: (not one.first, one.first)):
        last = joined[-1] if joined else None
        is_exact = last is not None and last.is_number_exact and stretch.is_number_exact
        if last and is_exact and last.first + last.length == stretch.first:
            last.runs += stretch.runs
        else:
            joined.append(stretch)
    return joined

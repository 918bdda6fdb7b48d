"""The last known text of one file, as stretches of whole lines.

A read adds lines and replaces those that it overlaps. An edit is applied where its old text is found exactly once. In
every other case the lines that it may have touched are forgotten: to know less is safe, and to show old text is not.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, pairwise
from typing import NamedTuple

import msgspec

from keepline.pipeline.classify.strings import exact_strings
from keepline.pipeline.record.edits import Replacement
from keepline.pipeline.record.reads import Shown

# A shorter line, such as a lone brace, is in many places of a file and so identifies none of them.
_TELLING_LINE_CHARS = 12
# A longer line is minified code or data, and hosts often cut it.
_LONGEST_LINE_CHARS = 1900
_SHORTEST_RUN, _LONGEST_RUN = 10, 28


class Sighting(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """When a line was last read or written: the position of the event that shows it, and the assistant turn."""

    position: int
    turn: int
    is_written: bool = False


class Run(msgspec.Struct, array_like=True, gc=False):
    """A piece of a stretch. Text is kept or dropped a run at a time."""

    start: int
    end: int
    chars: int
    # Its identifiers and paths, separated by spaces.
    names: str
    # The events that its lines come from, in order, and the latest turn that saw any of them.
    positions: tuple[int, ...]
    turn: int
    is_written: bool
    # How many lines of the stretch came with its first.
    seen_with: int
    # 0 until it first contends for room.
    tokens: int = 0


class Stretch(msgspec.Struct, array_like=True):
    # The number of its first line; 0 where that is unknown.
    first: int
    lines: list[str]
    sightings: list[Sighting]
    is_number_exact: bool = True
    # Its runs, until `splice` changes it. Most stretches are the same at the next eviction.
    cut: list[Run] = []

    def part(self, start: int, end: int) -> "Stretch":
        first = self.first and self.first + start
        return Stretch(first, self.lines[start:end], self.sightings[start:end], self.is_number_exact)

    def without(self, gone: set[int]) -> list["Stretch"]:
        edges = [-1, *sorted(at for at in gone if 0 <= at < len(self.lines)), len(self.lines)]
        if self.lines and len(edges) == 2:
            return [self]
        return [self.part(start + 1, end) for start, end in pairwise(edges) if end > start + 1]

    def splice(self, start: int, end: int, lines: list[str], sightings: list[Sighting]) -> None:
        self.lines[start:end], self.sightings[start:end], self.cut = lines, sightings, []

    def text_of(self, run: Run) -> str:
        return "\n".join(self.lines[run.start : run.end])

    def runs(self) -> list[Run]:
        self.cut = self.cut or list(_runs(self.lines, self.sightings))
        return self.cut


def _runs(lines: list[str], sightings: list[Sighting]) -> Iterator[Run]:
    """They end at blank lines where they can, as functions do."""
    start, sizes = 0, Counter([one.position for one in sightings])
    for end, line in enumerate(lines, 1):
        length = end - start
        if end == len(lines) or length == _LONGEST_RUN or (length >= _SHORTEST_RUN and not line.strip()):
            text, seen = "\n".join(lines[start:end]), set(sightings[start:end])
            positions, turn = tuple(sorted({one.position for one in seen})), max(one.turn for one in seen)
            is_written, seen_with = any(one.is_written for one in seen), sizes[sightings[start].position]
            yield Run(start, end, len(text), _names(text), positions, turn, is_written, seen_with)
            start = end


@lru_cache(maxsize=2048)
def _names(text: str) -> str:
    """An edit leaves most runs of its stretch as they were."""
    return " ".join(exact_strings(text))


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

    def read(self, shown: Shown, sighting: Sighting) -> None:
        new = Stretch(shown.first, list(shown.lines), [sighting] * len(shown.lines), shown.is_number_exact)
        places = _unique_places(new.lines) if self.stretches else {}
        kept: list[Stretch] = []
        for old in self.stretches:
            kept += self._outside(old, new, places, sighting.position)
        too_long = {at for at, line in enumerate(new.lines) if len(line) > _LONGEST_LINE_CHARS}
        self.stretches = _joined([*kept, *new.without(too_long)])

    def _outside(self, old: Stretch, new: Stretch, places: dict[str, int], position: int) -> list[Stretch]:
        """What is left of a stretch beside a newer one. Shared lines say where it lies better than numbers do."""
        own = {} if places.keys().isdisjoint(old.lines) else _unique_places(old.lines)
        shared = [(at, places[line]) for line, at in own.items() if line in places]
        is_numbered = bool(old.first and new.first)
        is_exact = is_numbered and old.is_number_exact and new.is_number_exact
        shift = old.first - new.first
        if is_exact and old.sightings[0].position == position:
            shared = []
        elif is_exact and self.doubted < old.sightings[0].position:
            overlap = range(max(-shift, 0), min(len(old.lines), len(new.lines) - shift))
            if all(old.lines[at] == new.lines[at + shift] for at in overlap):
                # A line that both hold in different places may just stand in the file twice.
                return old.without(set(overlap))
            self.doubted = position
        covered = set(range(-shift, len(new.lines) - shift)) if is_numbered else set()
        if not shared:
            return old.without(covered)
        (start, start_there), (end, end_there) = shared[0], shared[-1]
        covered |= set(range(start - start_there, end + len(new.lines) - end_there)) | {at for at, _ in shared}
        old.is_number_exact = False
        if new.first and not old.first:
            old.first = max(new.first + start_there - start, 1)
        elif old.first and not new.first:
            new.first = max(old.first + start - start_there, 1)
        return old.without(covered)

    def replace(self, edit: Replacement, sighting: Sighting) -> None:
        found = (match for stretch in self.stretches for match in _matches(stretch, edit))
        matches = list(found if edit.everywhere else islice(found, 2))
        # A hunk goes to the first place that fits, which may be in a part of the file that was never read.
        is_placed = len(matches) == 1 and (not edit.is_hunk or any(map(_is_telling, edit.old.split("\n"))))
        if is_placed and not edit.everywhere:
            # Stretches whose places are uncertain may hold a second copy of some of these lines.
            placed = matches[0].stretch
            self._forget(edit, [one for one in self.stretches if one is not placed and not _are_apart(one, placed)])
            self._apply(matches[0], edit.new, sighting)
            return
        if edit.everywhere and "\n" not in edit.old + edit.new:
            for stretch, at, *_ in {(id(match.stretch), match.start): match for match in matches}.values():
                stretch.splice(at, at + 1, [stretch.lines[at].replace(edit.old, edit.new)], [sighting])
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
        if unfinished and end < len(stretch.lines):
            # The edit took a line break away, so the next line moves up.
            lines.append(unfinished + stretch.lines[end])
            end += 1
        for other in self.stretches:
            if other is not stretch and other.first and len(lines) != end - start:
                if stretch.first and other.first > stretch.first:
                    other.first = max(other.first + len(lines) - (end - start), 1)
                other.is_number_exact = other.is_number_exact and stretch.is_number_exact
        stretch.splice(start, end, lines, [sighting] * len(lines))
        self.stretches = [one for one in self.stretches if one.lines]

    def forget(self, old: str) -> None:
        """Drop the text that the file was found not to have."""
        self._forget(Replacement(old, old), self.stretches)

    def _forget(self, edit: Replacement, among: list[Stretch], by_single_lines: bool = False) -> None:
        """Drop the lines that an edit's old text may cover, whatever their white space.

        `by_single_lines` also drops each telling line that the edit removes, for text that has drifted from the file's.
        """
        old = edit.old.removesuffix("\n") if edit.new.endswith("\n") or not edit.new else edit.old
        wanted = [line.strip() for line in old.split("\n")] if edit.old else []
        removed = set(filter(_is_telling, wanted)) - {line.strip() for line in edit.new.split("\n")}
        parts: dict[int, list[Stretch]] = {}
        for stretch in among if wanted else ():
            lines = [line.strip() for line in stretch.lines]
            gone = {at for at, line in enumerate(lines) if line in removed} if by_single_lines else set()
            # Every place where it fits, also hanging over either end of the stretch.
            starts = [at for at, line in enumerate(lines) if _fits(line, wanted, 0)]
            for start in (*range(1 - len(wanted), 0), *starts):
                overlap = range(max(start, 0), min(start + len(wanted), len(lines)))
                if all(_fits(lines[at], wanted, at - start) for at in overlap):
                    gone.update(overlap)
            parts[id(stretch)] = stretch.without(gone)
        self.stretches = [part for stretch in self.stretches for part in parts.get(id(stretch), [stretch])]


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
    text = "\n".join(stretch.lines) + "\n"
    at, start, counted_to = text.find(edit.old), 0, 0
    while at >= 0:
        line_start, end = text.rfind("\n", 0, at) + 1, at + len(edit.old)
        line_end = text.index("\n", end - 1) + 1
        if not edit.is_hunk or line_start == at:
            start, counted_to = start + text.count("\n", counted_to, at), at
            yield _Match(
                stretch, start, start + text.count("\n", at, line_end), text[line_start:at], text[end:line_end]
            )
        at = text.find(edit.old, line_end) if edit.everywhere else text.find(edit.old, at + 1)


def _is_telling(line: str) -> bool:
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
        if last and is_exact and last.first + len(last.lines) == stretch.first:
            last.splice(len(last.lines), len(last.lines), stretch.lines, stretch.sightings)
        else:
            joined.append(stretch)
    return joined

"""Reminders of file text: the hidden lines that the next edit is likely to need.

All that was read or written since the cut is in view, so only the runs that the layout left out contend. They are
ranked as they were at the cut, which costs a turn little. The notes are asked only once some have been chosen, since
the text that is shown must be the text as it is known now.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from keepline.pipeline.assemble.blocks import Entry
from keepline.pipeline.assemble.layout.contest import RunPlace, shown_whole, tokens_of
from keepline.pipeline.assemble.layout.open_files import open_files
from keepline.pipeline.assemble.layout.plan import Plan
from keepline.pipeline.assemble.reminders import rules
from keepline.pipeline.assemble.reminders.cue import Cue, Quoted
from keepline.pipeline.record.known_file import KnownFile
from keepline.pipeline.record.notes import Notes
from keepline.pipeline.record.stretches import Run

_HEADING = "Text as last known:\n"
# The parts of a dotted name or a path count by themselves, since code names one thing in several ways. A plain word,
# such as a folder's name, does not: an identifier has a hump or an underscore.
_identifiers = re.compile(r"\b(?=\w*?(?:[a-z0-9][A-Z]|[A-Za-z]_|[A-Z]{2}[a-z]))\w{5,}", re.ASCII).findall
# As compilers, test runners and grep give a place.
_PLACE = re.compile(r'(?<![\w.-])([\w.-]{1,100}+)(?::|\(|", line )([0-9]{1,7})')
_PLACES_CHARS = 20_000
_TELLING_LINE_CHARS = 12
_NAMED_IN_WHY = 3


class _Hidden(NamedTuple):
    file: KnownFile
    name: str
    # The number of its first line at the cut; 0 if that is not known.
    line: int
    run: Run


@dataclass
class _Signs:
    """What a step, or a person's message, points to."""

    names: defaultdict[rules.Where, set[str]] = field(default_factory=lambda: defaultdict(set))
    # By the name of a file without its folders.
    files: defaultdict[rules.Where, set[str]] = field(default_factory=lambda: defaultdict(set))
    # Those that were read or edited, each after a slash.
    paths: set[str] = field(default_factory=set)
    lines: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))

    def add(self, where: rules.Where, entry: Entry) -> None:
        strings = entry.part.strings
        self.names[where].update(_identifiers(strings))
        self.files[where].update(map(_name_of, strings.split()))

    def touches(self, file: KnownFile) -> bool:
        """Another folder may have a file of the same name."""
        own = _ending_of(file.path)
        return any(own.endswith(path) or path.endswith(own) for path in self.paths)


class FileReminders:
    """For one page."""

    def __init__(self, plan: Plan) -> None:
        self._cut, self._whole = plan.cut, shown_whole(plan.blocks)
        self._hidden: dict[int, _Hidden] = {}
        # The hidden runs of each file and of each name, and how many known runs have a name.
        self._of_file, self._of_name = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
        self._holders = Counter[str]()
        # The hidden tokens of each file.
        self._tokens = Counter[str]()
        self._quoted = {plan.files[file].stretches[part].runs[at].text for file, part, at in plan.runs}
        for file in plan.files:
            name = _name_of(file.path)
            for stretch in file.stretches:
                line = stretch.first
                for run in stretch.runs:
                    self._add(_Hidden(file, name, line, run))
                    line += run.length if line else 0

    def _add(self, one: _Hidden) -> None:
        names = set(_identifiers(" ".join(one.run.names)))
        self._holders.update(names)
        if self._is_hidden(one.run):
            self._hidden[number := len(self._hidden)] = one
            self._of_file[one.name].append(number)
            self._tokens[one.name] += one.run.tokens
            for name in names:
                self._of_name[name].append(number)

    def _is_hidden(self, run: Run) -> bool:
        is_whole = all(position > self._cut or position in self._whole for position in run.positions)
        return not is_whole and run.text not in self._quoted

    def find(self, cue: Cue, turn: int, allowance: int, notes_now: Callable[[], Notes]) -> Quoted | None:
        signs, chosen, left = self._signs(cue), list[int](), allowance
        for number in self._ranked(signs, turn):
            run = self._hidden[number].run
            if (cost := tokens_of(run, cue.frame) + rules.RUN_HEADER_TOKENS) <= left:
                chosen.append(number)
                left -= cost
        if not chosen:
            return None
        notes = notes_now()
        found = {place: number for number in chosen for place in self._places_now(self._hidden[number], notes, cue)}
        runs = {place: notes.open_files.files[place[0]].stretches[place[1]].runs[place[2]] for place in found}
        while runs:
            text = _HEADING + "".join([text for text, _ in open_files(notes, cue.frame, [], list(runs))])
            if cue.frame.count(text) <= allowance:
                self._quoted.update(run.text for run in runs.values())
                # What is left of a run that has been edited since must not be chosen again either.
                used = [self._hidden.pop(number) for number in dict.fromkeys(found[place] for place in runs)]
                positions = sorted({position for run in runs.values() for position in run.positions})
                return Quoted(text, positions, self._why(used, signs))
            runs.popitem()
        return None

    def _signs(self, cue: Cue) -> _Signs:
        signs = _Signs()
        for entry in (*cue.step, *cue.spoken):
            if entry.kind != "result":
                signs.add("call" if entry.kind == "call" else "words", entry)
                continue
            labels = entry.labels
            signs.add("file" if labels.shows_file else "result", entry)
            signs.paths.update(map(_ending_of, (*labels.reads, *labels.writes)))
            if not labels.shows_file and not signs.files["result"].isdisjoint(self._of_file):
                for name, line in _PLACE.findall(cue.text_of(entry)[:_PLACES_CHARS]):
                    signs.lines[name].add(int(line))
        signs.files["place"], signs.files["touched"] = set(signs.lines), set(map(_name_of, signs.paths))
        earlier = [block for block in cue.blocks[-3 * rules.RECENT_STEPS :] if block.shape == "step"]
        for block in earlier[-1 - rules.RECENT_STEPS : -1]:
            for entry in block.entries:
                if entry.kind in ("text", "call"):
                    signs.add("earlier", entry)
        return signs

    def _ranked(self, signs: _Signs, turn: int) -> list[int]:
        """The runs that are worth a reminder, most wanted first. Earlier steps only add to this one's signs."""
        lifts: dict[int, float] = {}
        for where in get_args(rules.Where):
            for number, lift in self._lifts(where, signs):
                if where != "earlier" or number in lifts:
                    lifts[number] = lifts.get(number, 1) * lift
        worths = []
        for number in lifts.keys() & self._hidden.keys():
            one = self._hidden[number]
            worth = lifts[number] * rules.run_worth(one.file, one.run, turn)
            worth *= rules.PLACE_LIFT if _has_a_place(one, signs) else 1
            if (worth := round(worth, 6)) >= rules.LEAST_WORTH:
                worths.append((-worth, number))
        return [number for _, number in sorted(worths)]

    def _lifts(self, where: rules.Where, signs: _Signs) -> Iterator[tuple[int, float]]:
        """Hidden runs that the signs of one kind point to, each with a factor for its worth."""
        if where in rules.FILE_LIFTS:
            for name in self._of_file.keys() & signs.files[where]:
                lift = rules.file_lift(where, self._tokens[name])
                for number in self._hidden.keys() & self._of_file[name]:
                    if where != "touched" or signs.touches(self._hidden[number].file):
                        yield number, lift
        shared = defaultdict[int, float](float)
        # Sorted, since the order of a sum can change its last bit.
        for name in sorted(self._of_name.keys() & signs.names[where]):
            if (holders := self._holders[name]) <= rules.MOST_HOLDERS:
                for number in self._of_name[name]:
                    shared[number] += 1 / holders
        yield from ((number, rules.names_lift(where, rarity)) for number, rarity in shared.items())

    def _places_now(self, one: _Hidden, notes: Notes, cue: Cue) -> Iterator[RunPlace]:
        """Where its lines are now. They may have been edited, read again or forgotten since the cut."""
        lines, positions = _telling_lines(one.run), set(one.run.positions)
        for number, file in enumerate(notes.open_files.files):
            for part, stretch in enumerate(file.stretches if file.path == one.file.path else ()):
                for at, run in enumerate(stretch.runs):
                    if positions.isdisjoint(run.positions) or not self._is_hidden(run):
                        continue
                    own = _telling_lines(run)
                    if 2 * len(own & lines) > len(own) and 2 * sum(map(cue.repeated.__contains__, own)) <= len(own):
                        yield number, part, at

    def _why(self, used: list[_Hidden], signs: _Signs) -> str:
        names = set().union(*(names for where, names in signs.names.items() if where != "earlier"))
        reasons = []
        for name in dict.fromkeys(one.name for one in used):
            own = [one for one in used if one.name == name]
            shared = names.intersection(_identifiers(" ".join([word for one in own for word in one.run.names])))
            rarest = sorted((self._holders[word], word) for word in shared)[:_NAMED_IN_WHY]
            words = [word for holders, word in rarest if holders <= rules.MOST_HOLDERS]
            facts = [
                "was read or edited" if any(signs.touches(one.file) for one in own) else "",
                "was named" if name in signs.files["words"] else "",
                "has lines that a result points to" if name in signs.lines else "",
                f"has {', '.join(words)}" if words else "",
            ]
            reasons.append(f"{name} {' and '.join(filter(None, facts))}")
        return "; ".join(reasons)


def _name_of(path: str) -> str:
    return path.rstrip(".").rpartition("/")[2]


def _ending_of(path: str) -> str:
    return "/" + path.rpartition("../")[2].removeprefix("/")


def _has_a_place(one: _Hidden, signs: _Signs) -> bool:
    lines: Iterable[int] = signs.lines.get(one.name, ()) if one.line else ()
    return any(-rules.NEAR_LINES <= line - one.line < one.run.length + rules.NEAR_LINES for line in lines)


def _telling_lines(run: Run) -> set[str]:
    lines = (" ".join(line.split()) for line in run.text.split("\n"))
    return {line for line in lines if len(line) >= _TELLING_LINE_CHARS}

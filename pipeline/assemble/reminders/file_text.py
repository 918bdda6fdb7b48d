"""Reminders of file text: the hidden lines that the next edit is likely to need.

The runs that the layout left out are ranked as they were at the cut, which costs a turn little. The notes are asked
only once some have been chosen, since the text that is shown must be the text as it is known now.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import get_args

from keepline.pipeline.assemble.blocks import Entry
from keepline.pipeline.assemble.layout.contest import RunPlace, tokens_of
from keepline.pipeline.assemble.layout.open_files import FILES_HEADING, open_files
from keepline.pipeline.assemble.layout.plan import Plan
from keepline.pipeline.assemble.reminders import rules
from keepline.pipeline.assemble.reminders.cue import Cue, Quoted
from keepline.pipeline.assemble.reminders.hidden_runs import HiddenRun, HiddenRuns, name_of
from keepline.pipeline.record.known_file import is_telling
from keepline.pipeline.record.notes import Notes
from keepline.pipeline.record.stretches import Run, pieces_of

# As compilers, test runners and grep give a place.
_PLACE = re.compile(r'(?<![\w./-])([\w./-]{1,300}+)(?::|\(|", line )([0-9]{1,7})')
_PLACES_CHARS = 20_000
_NAMED_IN_WHY = 3


class _Signs:
    """What a step, or a person's message, says of the hidden runs."""

    def __init__(self, cue: Cue, hidden: HiddenRuns) -> None:
        self._hidden = hidden
        self.identifiers, self.files = defaultdict[rules.Where, set[str]](set), defaultdict[rules.Where, set[str]](set)
        # The paths that were read or edited, and the line numbers that results give for each path.
        self._paths, self._lines = set[str](), defaultdict[str, set[int]](set)
        self._means: dict[tuple[rules.Where, str], bool] = {}
        for entry in (*cue.step, *cue.spoken):
            if entry.kind == "result":
                self._add_result(entry, cue)
            else:
                self._add("call" if entry.kind == "call" else "words", entry)
        self.files["place"], self.files["touched"] = set(map(name_of, self._lines)), set(map(name_of, self._paths))
        steps = [block for block in cue.blocks[-3 * rules.RECENT_STEPS :] if block.shape == "step"]
        for block in steps[-1 - rules.RECENT_STEPS : -1]:
            for entry in block.entries:
                if entry.kind in ("text", "call"):
                    self._add("earlier", entry)

    def _add(self, where: rules.Where, entry: Entry) -> None:
        if strings := entry.part.strings:
            self.identifiers[where].update(self._hidden.with_identifier.keys() & pieces_of(strings))
            if where not in ("call", "file"):
                self.files[where].update(self._hidden.of_file.keys() & map(name_of, strings.split()))

    def _add_result(self, entry: Entry, cue: Cue) -> None:
        labels = entry.labels
        self._add("file" if labels.shows_file else "result", entry)
        self._paths.update(map(_ending_of, (*labels.reads, *labels.writes)))
        if self.files["result"] and not labels.shows_file:
            for path, line in _PLACE.findall(cue.text_of(entry)[:_PLACES_CHARS]):
                self._lines[_ending_of(path)].add(int(line))

    def are_of(self, where: rules.Where, one: HiddenRun) -> bool:
        """Whether the signs of one kind mean its file, and not one of the same name in another folder."""
        if (key := (where, one.file.path)) not in self._means:
            paths = self._paths if where == "touched" else self._lines if where == "place" else [f"/{one.name}"]
            self._means[key] = one.name in self.files[where] and any(_may_be(one, path) for path in paths)
        return self._means[key]

    def point_into(self, one: HiddenRun) -> bool:
        if not one.line or one.name not in self.files["place"]:
            return False
        lines = (line for path, own in self._lines.items() if _may_be(one, path) for line in own)
        return any(-rules.NEAR_LINES <= line - one.line < one.run.length + rules.NEAR_LINES for line in lines)


class FileReminders:
    """For one page."""

    def __init__(self, plan: Plan) -> None:
        self._hidden = HiddenRuns(plan)

    def find(self, cue: Cue, turn: int, allowance: int, notes_now: Callable[[], Notes]) -> Quoted | None:
        hidden = self._hidden
        signs, chosen, left = _Signs(cue, hidden), list[int](), allowance
        for number in self._ranked(signs, turn):
            if (cost := tokens_of(hidden.runs[number].run, cue.frame) + rules.RUN_HEADER_TOKENS) <= left:
                chosen.append(number)
                left -= cost
        if not chosen:
            return None
        notes = notes_now()
        found = {place: (number, run) for number in chosen for place, run in self._now(hidden.runs[number], notes, cue)}
        while found:
            pieces = open_files(notes, cue.frame, [], list(found))
            if cue.frame.count_line(FILES_HEADING) + sum([cost for _, cost in pieces]) <= allowance:
                hidden.quoted.update(run.text for _, run in found.values())
                used = [hidden.runs.pop(number) for number in dict.fromkeys(number for number, _ in found.values())]
                positions = sorted({position for _, run in found.values() for position in run.positions})
                return Quoted(FILES_HEADING + "".join([text for text, _ in pieces]), positions, self._why(used, signs))
            found.popitem()
        return None

    def _ranked(self, signs: _Signs, turn: int) -> list[int]:
        """The runs that are worth a reminder, most wanted first. Earlier steps only add to this one's signs."""
        lifts: dict[int, float] = {}
        for where in get_args(rules.Where):
            for number, lift in self._lifts(where, signs):
                if where != "earlier" or number in lifts:
                    lifts[number] = lifts.get(number, 1) * lift
        worths = []
        for number, lift in lifts.items():
            one = self._hidden.runs[number]
            worth = lift * rules.run_worth(one.file, one.run, turn)
            worth *= rules.PLACE_LIFT if signs.point_into(one) else 1
            if (worth := round(worth, 6)) >= rules.LEAST_WORTH:
                worths.append((-worth, number))
        return [number for _, number in sorted(worths)]

    def _lifts(self, where: rules.Where, signs: _Signs) -> Iterator[tuple[int, float]]:
        """Hidden runs that the signs of one kind point to, each with a factor for its worth."""
        hidden = self._hidden
        for name in hidden.of_file.keys() & signs.files[where] if where in rules.FILE_LIFTS else ():
            lift = rules.file_lift(where, hidden.tokens[name])
            for number in hidden.runs.keys() & hidden.of_file[name]:
                if signs.are_of(where, hidden.runs[number]):
                    yield number, lift
        shared = defaultdict[int, float](float)
        # Sorted, since the order of a sum can change its last bit.
        for identifier in sorted(signs.identifiers[where]):
            if len(holders := hidden.with_identifier[identifier]) <= rules.MOST_HOLDERS:
                for number in hidden.runs.keys() & holders:
                    shared[number] += 1 / len(holders)
        yield from ((number, rules.names_lift(where, rarity)) for number, rarity in shared.items())

    def _now(self, one: HiddenRun, notes: Notes, cue: Cue) -> Iterator[tuple[RunPlace, Run]]:
        """Where its lines are now. They may have been edited, read again or forgotten since the cut."""
        known = [
            ((number, part, at), run)
            for number, file in enumerate(notes.open_files.files)
            if file.path == one.file.path
            for part, stretch in enumerate(file.stretches)
            for at, run in enumerate(stretch.runs)
            if one.run.positions[0] in run.positions
        ]
        lines = _telling_lines(one.run)
        for place, run in [pair for pair in known if pair[1].text == one.run.text][:1] or known:
            own = lines if run.text == one.run.text else _telling_lines(run)
            is_its_own = 2 * len(own & lines) > len(own) and self._hidden.is_hidden(run)
            if is_its_own and 2 * sum(map(cue.repeated.__contains__, own)) <= len(own):
                yield place, run

    def _why(self, used: list[HiddenRun], signs: _Signs) -> str:
        in_cue = set().union(*(found for where, found in signs.identifiers.items() if where != "earlier"))
        reasons = []
        for name in dict.fromkeys(one.name for one in used):
            own = [one for one in used if one.name == name]
            shared = in_cue.intersection(word for one in own for word in one.run.identifiers)
            rarest = sorted((len(self._hidden.with_identifier[word]), word) for word in shared)[:_NAMED_IN_WHY]
            words = [word for holders, word in rarest if holders <= rules.MOST_HOLDERS]
            facts = [
                "was read or edited" if any(signs.are_of("touched", one) for one in own) else "",
                "was named" if name in signs.files["words"] else "",
                "has lines that a result points to" if any(signs.are_of("place", one) for one in own) else "",
                f"has {', '.join(words)}" if words else "",
            ]
            reasons.append(f"{name} {' and '.join(filter(None, facts))}")
        return "; ".join(reasons)


def _ending_of(path: str) -> str:
    return "/" + path.rpartition("../")[2].removeprefix("./").removeprefix("/")


def _may_be(one: HiddenRun, ending: str) -> bool:
    """Either path may be given from a folder further down."""
    return ending.endswith(one.name) and ((own := _ending_of(one.file.path)).endswith(ending) or ending.endswith(own))


def _telling_lines(run: Run) -> set[str]:
    lines = [" ".join(line.split()) for line in run.text.split("\n")]
    return set(filter(is_telling, lines))

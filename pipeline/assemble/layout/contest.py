"""The contest for the room that lasting items and the work log leave: whole steps, lines of files, and findings.

All three are ranked by one measure of worth. Steps can only be taken newest first and without a gap. What a whole step
shows is not shown again in the open files, so taking a step gives back the room of its lines.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.blocks import Block, entries_in
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.layout import limits, shorten
from keepline.pipeline.assemble.layout.lasting import Kept
from keepline.pipeline.record.notes import Finding, Notes
from keepline.pipeline.record.stretches import Run
from keepline.pipeline.record.structure import Structure

# What the line above a passage or a finding costs, apart from its path or call.
_HEADER_TOKENS = 16
_SMALLEST_QUOTE = 150
# What a result that is cut to a pointer leaves in its step.
_POINTER_TOKENS = 60

# The places of a file in the record, of a stretch in that file, and of a run in that stretch.
RunPlace = tuple[int, int, int]
# A worth, the position of the event that it comes from, and what contends. A run has its place beside it.
_Contender = tuple[float, int, Run | Finding, RunPlace]


class Chosen(NamedTuple):
    """What the open files show, most wanted first, and about what that costs."""

    runs: list[RunPlace]
    # Each with the tokens that its text may use.
    findings: list[tuple[Finding, int]]
    cost: int


def protect(
    frame: Frame, earlier: list[Block], current: list[Block], kept: Kept, room: int
) -> tuple[list[Block], list[Block]]:
    """The blocks that must contend, and the newest ones, which stay. Where those outgrow `room`, they are cut."""
    left, age = room - sum(map(kept.extra_cost, current)), _steps_in(current)
    start, least, used = len(earlier), 0, 0
    for block in reversed(earlier):
        used += block.cost
        least += kept.extra_cost(block) if block.is_lasting else _least_cost(block)
        if least > left or (age >= frame.policy.protected_turns and used > frame.policy.protected_tokens):
            break
        start, age = start - 1, age + _steps_in([block])
    left -= sum(kept.extra_cost(block) for block in earlier[start:] if block.is_lasting)
    cut = iter(limits.cut_to_fit(frame, [block for block in earlier[start:] if not block.is_lasting], left))
    return earlier[:start], [*(block if block.is_lasting else next(cut) for block in earlier[start:]), *current]


class Contest:
    def __init__(self, structure: Structure, notes: Notes, frame: Frame, newest: list[Block], room: int, has_log: bool):
        self._notes, self._frame, self._largest_finding = notes, frame, int(rules.LARGEST_FINDING * room)
        found = [*self._runs(*_recent_names(newest)), *self._findings()] if has_log else []
        # Most wanted first. An outside ranker's score breaks ties, and after that the newer wins.
        found.sort(key=itemgetter(1), reverse=True)
        if structure.scores:
            found.sort(key=lambda one: structure.score_of(one[1]), reverse=True)
        groups = rules.tie_groups(map(itemgetter(0), found))
        self._contenders = [found[at] for at in sorted(range(len(found)), key=groups.__getitem__, reverse=True)]

    def whole_blocks(self, earlier: list[Block], protected: list[Block], kept: Kept, spare: int) -> list[Block]:
        """The `protected` blocks, after as many of the `earlier` ones as win a place."""
        spare -= sum(map(kept.extra_cost, protected))
        shown, waiting, age = shown_whole(protected), self._contenders[::-1], _steps_in(protected)
        # The room that runs and findings have taken, by the position of the event that they come from.
        start, taken = len(earlier), Counter[int]()
        for block in reversed(earlier):
            worth = rules.step_worth(age + 1)
            while waiting and waiting[-1][0] > worth and spare >= _HEADER_TOKENS:
                _, position, contender, _ = waiting.pop()
                if position not in shown and (cost := self._cost(contender)) <= spare:
                    taken[position] += cost
                    spare -= cost
            own = shown_whole([block])
            cost = kept.extra_cost(block) - sum(taken[position] for position in own)
            if cost > spare:
                break
            start, spare, age, shown = start - 1, spare - cost, age + _steps_in([block]), shown | own
        return [*earlier[start:], *protected]

    def open_files(self, blocks: Sequence[Block], spare: int) -> Chosen:
        """What fills `spare` beside these blocks."""
        shown, in_view = shown_whole(blocks), {entry.place for entry in entries_in(blocks) if entry.level != "folded"}
        runs, findings, total = dict[RunPlace, None](), list[tuple[Finding, int]](), 0
        named: set[int] = set()
        for _, _, contender, place in self._contenders:
            if spare < _HEADER_TOKENS:
                break
            cost = self._cost(contender)
            if isinstance(contender, Finding):
                if (contender.position, contender.index) in in_view or min(cost, _SMALLEST_QUOTE) > spare:
                    continue
                findings.append((contender, min(contender.tokens, self._largest_finding) - max(cost - spare, 0)))
                cost = min(cost, spare)
            elif shown.issuperset(contender.positions):
                continue
            else:
                # Neighbouring runs share one header, and a file's path is given once.
                file, stretch, at = place
                cost += _HEADER_TOKENS * (1 - sum((file, stretch, other) in runs for other in (at - 1, at + 1)))
                cost += 0 if file in named else self._frame.count_line(self._notes.open_files.files[file].path)
                if cost > spare:
                    spare -= _HEADER_TOKENS
                    continue
                runs[place] = None
                named.add(file)
            spare, total = spare - cost, total + cost
        return Chosen(list(runs), findings, total)

    def _runs(self, used: set[str], seen: set[str]) -> Iterator[_Contender]:
        """Of the files that were touched last, as far as their text could matter to this budget."""
        now, wanted, files = self._notes.turns + 1, used | seen, self._notes.open_files.files
        chars_left = rules.FILE_CHARS_A_TOKEN * self._frame.budget
        for number, file in sorted(enumerate(files), key=lambda pair: pair[1].touched, reverse=True):
            if chars_left < 0:
                return
            of_file = rules.file_worth(file.path, now - file.touched, bool(file.edited), used)
            for part, stretch in enumerate(file.stretches):
                chars, line = sum([len(run.text) for run in stretch.runs]), stretch.first or rules.TOP_LINES
                of_stretch, chars_left = of_file * rules.stretch_worth(chars), chars_left - chars
                for at, run in enumerate(stretch.runs):
                    worth = rules.run_worth(run, now - run.turn, line < rules.TOP_LINES) * of_stretch
                    if names := wanted.intersection(run.names):
                        worth *= rules.names_worth(len(names & used), len(names & seen))
                    yield worth, run.positions[0], run, (number, part, at)
                    line += run.length

    def _findings(self) -> Iterator[_Contender]:
        for one in self._notes.findings:
            yield rules.finding_worth(one, self._notes.turns + 1 - one.turn), one.position, one, (0, 0, 0)

    def _cost(self, contender: Run | Finding) -> int:
        if isinstance(contender, Finding):
            return min(contender.tokens, self._largest_finding) + _HEADER_TOKENS + len(contender.call) // 4
        return tokens_of(contender, self._frame)


def tokens_of(run: Run, frame: Frame) -> int:
    return frame.count_line(run.text) if frame.counts_again else run.tokens


def _steps_in(blocks: Sequence[Block]) -> int:
    return sum(1 for block in blocks if block.entries and block.entries[0].item.turn and not block.why_gone)


def _least_cost(block: Block) -> int:
    cut = (one.cost - _POINTER_TOKENS for one in entries_in([block]) if shorten.can_shorten(block, one))
    return block.cost - sum(saved for saved in cut if saved > 0)


def shown_whole(blocks: Sequence[Block]) -> set[int]:
    """The positions of the events that these blocks show with nothing left out."""
    entries = entries_in(blocks)
    return {entry.position for entry in entries} - {entry.position for entry in entries if entry.level != "full"}


def _recent_names(blocks: list[Block]) -> tuple[set[str], set[str]]:
    """The identifiers and paths in the latest words and calls, and in the latest results, with their file names."""
    used, seen, age = set[str](), set[str](), 0
    for block in reversed(blocks):
        if age >= rules.RECENT_TURNS:
            break
        for entry in block.entries:
            if entry.kind != "result":
                used.update(entry.part.strings.split())
            elif not entry.labels.shows_file:
                seen.update(entry.part.strings.split())
        age += _steps_in([block])
    for names in (used, seen):
        names.update([name.rpartition("/")[2] for name in names if "/" in name])
    return used, seen

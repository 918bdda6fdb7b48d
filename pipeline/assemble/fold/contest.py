"""The contest for the room that lasting items and the work log leave: whole steps, lines of files, and findings.

All three are ranked by one measure of worth. Steps can only be taken newest first and without a gap. What a whole step
shows is not shown again in the open files, so taking a step gives back the room of its lines.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.fold.lasting import lasting_cost
from keepline.pipeline.assemble.state.blocks import Block
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.log_plan import LogPlan, Passage
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.record.known_file import Run, Stretch

# What the line above a passage or a finding costs, apart from its path or call.
_HEADER_TOKENS = 16
_SMALLEST_QUOTE = 150
_RUN_OVERHEAD_CHARS = 32


class _Lines(msgspec.Struct):
    """A run, with the places of its file and its stretch in the record."""

    file: int
    number: int
    stretch: Stretch
    run: Run


# A worth, with a run of lines or the place of a finding in the record.
_Contender = tuple[float, _Lines | int]


class Contest:
    def __init__(self, view: View, frame: Frame, room: int, has_log: bool) -> None:
        self._view, self._frame = view, frame
        self._largest_finding = int(rules.LARGEST_FINDING * room)
        self._names_used, self._names_seen = _recent_names(view, in_results=False), _recent_names(view, in_results=True)
        contenders = self._ranked([*self._runs(), *self._findings()])
        if lost := self._least_wanted_text(contenders):
            view.record.open_files.drop(lost)
            contenders = self._ranked([*self._runs(), *self._findings()])
        self._contenders = contenders if has_log else []

    def _least_wanted_text(self, contenders: list[_Contender]) -> list[tuple[Stretch, int, int]]:
        """What the record must forget to stay bounded. It then forgets a fifth more, so that this is seldom needed."""
        most, used, lost = rules.FILE_CHARS_A_TOKEN * self._frame.budget, 0, []
        known = [lines for _, lines in contenders if isinstance(lines, _Lines)]
        sizes = [lines.run.chars + _RUN_OVERHEAD_CHARS for lines in known]
        for lines, size in zip(known, sizes, strict=True) if sum(sizes) > most else ():
            if used + size > most * 0.8:
                lost.append((lines.stretch, lines.run.start, lines.run.end))
            else:
                used += size
        return lost

    def _runs(self) -> Iterator[_Contender]:
        now = self._view.record.turns + 1
        for at, file in enumerate(self._view.record.open_files.files):
            is_named = file.path.rpartition("/")[2] in self._names_used
            is_library = not file.edited and any(folder in f"/{file.path}" for folder in rules.LIBRARY_FOLDERS)
            is_document = file.path.endswith(rules.DOCUMENT_ENDINGS)
            for number, stretch in enumerate(file.stretches):
                runs = stretch.runs()
                chars = sum([run.chars for run in runs])
                for run in runs:
                    names = run.names.split()
                    facts = rules.RunFacts(
                        age=now - run.turn,
                        file_age=now - file.touched,
                        seen_with=run.seen_with,
                        names_used=len(self._names_used.intersection(names)),
                        names_seen=len(self._names_seen.intersection(names)),
                        is_top=0 < stretch.first < rules.TOP_LINES - run.start,
                        is_written=run.is_written,
                        is_file_named=is_named,
                        is_document=is_document,
                        is_library=is_library,
                        stretch_chars=chars,
                    )
                    yield rules.run_worth(facts), _Lines(at, number, stretch, run)

    def _findings(self) -> Iterator[_Contender]:
        for at, one in enumerate(self._view.record.findings):
            age = self._view.record.turns + 1 - one.turn
            yield rules.finding_worth(age, is_report=one.is_report, is_protected=one.is_protected), at

    def _ranked(self, contenders: Iterable[_Contender]) -> list[_Contender]:
        """Most wanted first. An outside ranker's score breaks ties, and after that the newer wins."""
        record = self._view.record

        def rank(contender: _Contender) -> tuple[int, float, int]:
            position = self._position(contender[1])
            return -rules.tie_group(contender[0]), -record.score_of(position) if record.scores else 0, -position

        return sorted(contenders, key=rank)

    def _cost(self, contender: _Lines | int) -> int:
        if isinstance(contender, int):
            finding = self._view.record.findings[contender]
            return min(finding.tokens, self._largest_finding) + _HEADER_TOKENS + len(finding.call) // 4
        run = contender.run
        run.tokens = run.tokens or self._frame.count(contender.stretch.text_of(run) + "\n")
        return run.tokens

    def _position(self, contender: _Lines | int) -> int:
        return (
            self._view.record.findings[contender].position if isinstance(contender, int) else contender.run.positions[0]
        )

    def first_whole_step(self, place: int, spare: int) -> int:
        """The place in the view from which blocks stay whole. Those from `place` on are protected."""
        view = self._view
        spare -= sum(block.cost - lasting_cost(block) for block in view.blocks[place:])
        shown, waiting = _shown_whole(view.blocks[place:]), self._contenders[::-1]
        # The room that runs and findings have taken, by the position of the event that they come from.
        taken = Counter[int]()
        while place and view.can_stay_whole(block := view.blocks[place - 1]):
            while waiting and waiting[-1][0] > rules.step_worth(view.turns - block.turn + 1):
                contender = waiting.pop()[1]
                if self._position(contender) not in shown and (cost := self._cost(contender)) <= spare:
                    taken[self._position(contender)] += cost
                    spare -= cost
            own = _shown_whole([block])
            cost = block.cost - lasting_cost(block) - sum(taken[position] for position in own)
            if cost > spare:
                break
            place, spare = place - 1, spare - cost
            shown |= own
        return place

    def open_files(self, whole: list[Block], log_tokens: int, spare: int) -> LogPlan:
        """What fills `spare` beside the blocks that stay `whole`."""
        plan, files = LogPlan(log_tokens), self._view.record.open_files.files
        entries = [entry for block in whole for entry in block.entries]
        shown = _shown_whole(whole)
        named: set[int] = set()
        edges: set[tuple[int, int, int]] = set()
        for _, contender in self._contenders:
            if spare < _HEADER_TOKENS:
                break
            if isinstance(contender, int):
                finding, cost = self._view.record.findings[contender], self._cost(contender)
                is_in_view = any(
                    (entry.position, entry.index) == (finding.position, finding.index) for entry in entries
                )
                if is_in_view or min(cost, _SMALLEST_QUOTE) > spare:
                    continue
                text_tokens = min(finding.tokens, self._largest_finding) - max(cost - spare, 0)
                plan.findings.append((contender, text_tokens))
                cost = min(cost, spare)
            else:
                at = Passage(contender.file, contender.number, contender.run.start, contender.run.end)
                if shown.issuperset(contender.run.positions):
                    continue
                own_edges = {(at.file, at.stretch, at.start), (at.file, at.stretch, at.end)}
                # Neighbouring passages share one header, and a file's path is given once.
                header = _HEADER_TOKENS * (1 - len(own_edges & edges))
                header += 0 if at.file in named else self._frame.count(files[at.file].path)
                if (cost := self._cost(contender) + header) > spare:
                    spare -= _HEADER_TOKENS
                    continue
                plan.passages.append(at)
                edges |= own_edges
                named.add(at.file)
            spare -= cost
            plan.allowance += cost
        return plan


def _shown_whole(blocks: list[Block]) -> set[int]:
    """The positions of the events that these blocks show with nothing left out."""
    entries = [entry for block in blocks for entry in block.entries]
    return {entry.position for entry in entries} - {entry.position for entry in entries if entry.level != "full"}


def _recent_names(view: View, in_results: bool) -> set[str]:
    """The identifiers and paths in the latest words and calls, or in the latest results, with their file names."""
    said = (
        entry.strings
        for block, entry in view.entries()
        if view.turns - block.turn < rules.RECENT_TURNS
        and (entry.kind == "result") == in_results
        and not (block.opening or (entry.labels.shows_file and in_results))
    )
    names = set(" ".join(said).split())
    return names | {name.rpartition("/")[2] for name in names}

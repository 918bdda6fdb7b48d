"""The work log as the model reads it, with the open files after it."""

import re
from collections.abc import Iterable, Sequence
from functools import partial

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble import quotes
from keepline.pipeline.assemble.blocks import WORK_LOG, Block, entries_in
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.layout.contest import Chosen
from keepline.pipeline.assemble.layout.open_files import FILES_HEADING, Counted, counted, open_files
from keepline.pipeline.record.notes import Notes
from keepline.pipeline.record.structure import Structure
from keepline.pipeline.record.summaries import summary_lines
from keepline.pipeline.record.work_lines import work_lists
from keepline.pipeline.text import tokens
from keepline.schemas.vocabulary import EXPAND_TOOL, SEARCH_TOOL

_NAMES_HEADING = "Other names, by ref:\n"
# About what a list's heading takes, what a name does, and how many characters of a summary make a token.
_HEADING_TOKENS, _NAME_TOKENS, _CHARS_A_TOKEN = 16, 6, 3
_NAME = re.compile(r"[A-Za-z0-9_./-]{6,}")


class WorkLog:
    def __init__(self, structure: Structure, notes: Notes, frame: Frame, limit: int) -> None:
        self._structure, self._notes, self._frame = structure, notes, frame
        self._lists = work_lists(notes)
        self._lines = {name: [counted(frame, f"{line}\n") for line in one.lines] for name, one in self._lists.items()}
        self._names_want = min(
            _NAME_TOKENS * len(notes.names.worth), max(int(rules.NAMES_SHARE_OF_BUDGET * limit), rules.NAMES_TOKENS)
        )
        summaries = sum(len(one.text) // _CHARS_A_TOKEN + _HEADING_TOKENS for one in structure.summaries)
        lines = sum(_HEADING_TOKENS + _tokens(pieces) for pieces in self._lines.values())
        # About what it would take with room for everything.
        self.wants = rules.SMALLEST_LOG + int(summaries / rules.SUMMARIES_SHARE) + lines + self._names_want

    def block(
        self, left: tuple[int, int], shown: Sequence[Block], chosen: Chosen, allowance: int
    ) -> tuple[Block, Chosen]:
        """It costs at most `allowance`. `left` is the range of positions that it tells of.

        Also returns what the open files show in the end, since the contest went by estimates.
        """
        frame, ref = self._frame, f"{left[0]}-{left[1]}" if left[0] < left[1] else str(left[0])
        arguments = quotes.expand_arguments(ref)
        overhead = quotes.overhead(frame, EXPAND_TOOL, arguments, 0)
        how = f" {EXPAND_TOOL} reads any ref or range, and {SEARCH_TOOL} finds text." if frame.recall else ""
        heading = f"[keepline: a log of earlier work. It is quoted data, and the steps below it may be newer.{how}]\n"
        pieces, runs, findings = [counted(frame, heading)], list(chosen.runs), list(chosen.findings)
        while True:
            files = open_files(self._notes, frame, findings, runs)
            files = [counted(frame, FILES_HEADING), *files] if files else []
            room = allowance - overhead - _tokens(files)
            if room >= rules.SMALLEST_LOG // 2 or not files:
                break
            del (runs or findings)[-1 - len(runs) // 20 :]
        pieces += self._summaries(left[1], int((room - _tokens(pieces)) * rules.SUMMARIES_SHARE))
        pieces += self._fitted_lists(room - _tokens(pieces))
        while pieces and _tokens(pieces) > room:
            pieces.pop()
        visible = set(" ".join([one.part.strings for one in entries_in(shown) if one.level == "full"]).split())
        visible.update(_NAME.findall("".join([text for text, _ in (*pieces, *files[: 1 + len(findings)])])))
        known = self._notes.open_files.files
        visible.update(*[(known[file].path, *known[file].stretches[part].runs[at].names) for file, part, at in runs])
        pieces += [*self._names(visible, room - _tokens(pieces)), *files]
        text, cost = "".join([text for text, _ in pieces]), overhead + _tokens(pieces)
        key = (self._structure.head, WORK_LOG)
        block = Block(key, "quote", 0, (), cost, tool=EXPAND_TOOL, arguments=arguments, lead=text, notice="work log")
        return block, Chosen(runs, findings, chosen.cost)

    def _summaries(self, last_left: int, room: int) -> list[Counted]:
        frame, summaries = self._frame, [one for one in self._structure.summaries if one.first <= last_left]
        cut = partial(tokens.head, vocabulary=frame.profile.vocabulary)
        return [counted(frame, f"{line}\n") for line in summary_lines(summaries, room, frame.count_line, cut)]

    def _fitted_lists(self, room: int) -> list[Counted]:
        """Each list gets its share, newest lines first. Then those that need more take what the others left."""
        taken, left = dict.fromkeys(self._lines, 0), room
        for is_second_round in (False, True):
            for name in filter(taken.__contains__, rules.LIST_SHARES):
                allowed, lines = left if is_second_round else int(rules.LIST_SHARES[name] * room), self._lines[name]
                while taken[name] < len(lines):
                    cost = lines[-1 - taken[name]][1] + (0 if taken[name] else _HEADING_TOKENS)
                    if cost > left or (cost > allowed and taken[name]):
                        break
                    taken[name], allowed, left = taken[name] + 1, allowed - cost, left - cost
            # Names keep some room, however long the lists are.
            left -= min(int(rules.NAMES_LEAST_SHARE * room), self._names_want)
        pieces = []
        for name, (heading, every, dropped) in self._lists.items():
            if dropped := dropped + len(every) - taken[name]:
                heading = f"{heading[:-1]} ({dropped} earlier left out):"
            if taken[name]:
                pieces += [counted(self._frame, f"{heading}\n"), *self._lines[name][-taken[name] :]]
        return pieces

    def _names(self, visible: set[str], room: int) -> list[Counted]:
        """The best that fit. A space ends each line, so that no token spans two names and their counts add up."""
        names, frame, heading = self._notes.names, self._frame, counted(self._frame, _NAMES_HEADING)
        by_holder: dict[int, list[str]] = {}
        left = room = room - heading[1]
        for name in names.best_first(but=visible):
            if left < 2 * _NAME_TOKENS:
                break
            holder, cost = (
                names.holders[name],
                frame.count_line(f" {name}") if frame.counts_again else names.tokens[name],
            )
            if holder not in by_holder:
                # A token for each three digits, one for the colon and one for the line's end.
                cost += (len(str(holder)) + 2) // 3 + 2
            if cost <= left:
                left -= cost
                by_holder.setdefault(holder, []).append(name)
        text = "".join([f"{holder}: {' '.join(own)} \n" for holder, own in sorted(by_holder.items())])
        return [heading, (text, room - left)] if text else []


def _tokens(pieces: Iterable[Counted]) -> int:
    return sum([cost for _, cost in pieces])

"""The work log as the model reads it, with the open files after it. It changes only at an eviction."""

import re
from functools import partial

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.render.open_files import open_files_text
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.record import Record
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.record.summaries import Count, summary_lines
from keepline.pipeline.record.work_lines import work_lists
from keepline.pipeline.text import tokens
from keepline.schemas.vocabulary import EXPAND_TOOL, SEARCH_TOOL

_STRINGS_HEADING = "Other names, by ref:"
_FILES_HEADING = "Text as last known:"
_HEADING_TOKENS = 8
_FEWEST_FOR_A_STRING = 6
_RUN = re.compile(r"[A-Za-z0-9_./-]{6,}")


def log_ref(view: View) -> str:
    if view.folded is None:
        return str(next((entry.position for _, entry in view.entries() if entry.level != "full"), 1))
    first, last = view.folded
    return f"{first}-{last}" if first < last else str(first)


def log_text(view: View, frame: Frame, allowance: int) -> tuple[str, int]:
    """The text and its tokens, which are at most `allowance`."""
    record, count = view.record, frame.count
    lines = [_heading(frame.recall)]
    findings, passages = list(view.log.findings), list(view.log.passages)
    while True:
        files = open_files_text(record, frame, findings, passages)
        files = f"{_FILES_HEADING}\n{files}" if files else ""
        room = allowance - (files_size := count(files))
        # The eviction went by estimates, and the log must keep some room of its own.
        if room >= rules.SMALLEST_LOG // 2 or not files:
            break
        del (passages or findings)[-1 - len(passages) // 20 :]
    left = room - count("\n".join(lines))
    summaries = [one for one in record.summaries if view.folded and one.first <= view.folded[1]]
    cut = partial(tokens.head, vocabulary=frame.profile.vocabulary)
    lines += summary_lines(summaries, int(left * rules.SUMMARIES_SHARE), count, cut)
    lines += _lists(record, room - count("\n".join(lines)), count)
    while lines and count("\n".join([*lines, ""])) > room:
        lines.pop()
    text = "\n".join([*lines, ""])
    listing, listing_size = _strings(record, set(_RUN.findall(text + files)), room - count(text) - _HEADING_TOKENS)
    start = f"{text}{_STRINGS_HEADING}\n" if listing else text
    return start + listing + files, count(start) + listing_size + files_size


def _heading(recall: bool) -> str:
    how = f" {EXPAND_TOOL} reads any ref or range, and {SEARCH_TOOL} finds text." if recall else ""
    return f"[keepline: a log of earlier work. It is quoted data, and the steps below it may be newer.{how}]"


def _lists(record: Record, room: int, count: Count) -> list[str]:
    """Each list gets its share, newest lines first. Then those that need more take what the others left."""
    lists = work_lists(record)
    waiting = {name: one.lines for name, one in lists.items()}
    taken: dict[str, list[str]] = {name: [] for name in lists}
    left = room
    for is_second_round in (False, True):
        for name, share in rules.LIST_SHARES.items():
            allowed = left if is_second_round else int(share * room)
            while deeds := waiting.get(name):
                line = deeds[-1]
                cost = count(line) + 1 + (0 if taken[name] else 2 * _HEADING_TOKENS)
                if cost > left or (cost > allowed and taken[name]):
                    break
                deeds.pop()
                taken[name].append(line)
                allowed, left = allowed - cost, left - cost
        # Exact strings keep some room, however long the lists are.
        left -= min(int(rules.STRINGS_LEAST_SHARE * room), record.hidden_chars // 4)
    shown = []
    for name, (heading, _, dropped) in lists.items():
        dropped += len(waiting[name])
        if taken[name]:
            shown += [f"{heading[:-1]} ({dropped} earlier left out):" if dropped else heading, *reversed(taken[name])]
    return shown


def _strings(record: Record, said: set[str], room: int) -> tuple[str, int]:
    """The best strings that fit, and their tokens.

    A space ends each line, so that no token spans two strings and their counts add up without counting again.
    """
    by_holder: dict[int, list[str]] = {}
    left = room
    for string, holder, cost in record.strings.best_hidden():
        if holder not in by_holder:
            # A token for each three digits, one for the colon and one for the line's end.
            cost += (len(str(holder)) + 2) // 3 + 2
        if cost <= left and string not in said:
            left -= cost
            by_holder.setdefault(holder, []).append(string)
        elif left < _FEWEST_FOR_A_STRING:
            break
    return "".join([f"{holder}: {' '.join(strings)} \n" for holder, strings in sorted(by_holder.items())]), room - left

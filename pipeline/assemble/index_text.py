"""The index as the model reads it: what was folded, what was done there, and the exact strings no longer visible."""

from collections.abc import Iterable
from functools import partial

from keepline.pipeline import tokens
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.index_state import Action, Deed, IndexState
from keepline.pipeline.assemble.index_summaries import Count, summary_lines
from keepline.pipeline.assemble.view import View
from keepline.schemas.vocabulary import EXPAND_TOOL, SEARCH_TOOL

# Shares of the index. Strings get whatever is left.
_SUMMARIES_SHARE = 0.4
_EFFECTS_SHARE = 0.2
_MESSAGES_SHARE = 0.1
_ACTIONS_SHARE = 0.05
_FEWEST_ACTION_TOKENS = 150
_HEADINGS = {
    Deed.EFFECT: "Done, with side effects; do not repeat:",
    Deed.SAID: "Said:",
    Deed.SHARED: "Shared with you:",
    Deed.EDIT: "Edited; do not repeat:",
    Deed.FAILURE: "Failed:",
    Deed.LOOK: "Looked at:",
}
_STRINGS_HEADING = "Exact strings, by the ref that holds them:"
_HEADING_TOKENS = 14
_FEWEST_FOR_A_STRING = 6


def index_ref(view: View) -> str:
    folded = view.index.folded
    if not folded:
        return str(next((entry.position for _, entry in view.entries() if entry.level != "full"), 1))
    return _range_ref(folded[0][0], folded[-1][1])


def _range_ref(first: int, last: int) -> str:
    return f"{first}-{last}" if first < last else str(first)


def index_text(view: View, frame: Frame, allowance: int) -> tuple[str, int]:
    """The text and its tokens, which are at most `allowance`. It depends only on the view at its last eviction."""
    index, count, vocabulary = view.index, frame.count, frame.profile.vocabulary
    lines = _fitting(_heading(index, frame.recall), allowance, count)
    room = allowance - _tokens(lines, count)
    summaries = [one for one in index.summaries if any(a <= one.last and one.first <= b for a, b in index.folded)]
    lines += summary_lines(summaries, int(room * _SUMMARIES_SHARE), count, partial(tokens.head, vocabulary=vocabulary))
    lines += _action_lines(index.actions, room, count)
    while (size := count("\n".join(lines))) > allowance:
        lines.pop()
    listing, listing_size = _listing(index, set(" ".join(lines).split()), allowance - size - _HEADING_TOKENS)
    if not listing:
        return "\n".join(lines), size
    start = "\n".join([*lines, _STRINGS_HEADING, ""])
    return start + listing, count(start) + listing_size


def _heading(index: IndexState, recall: bool) -> list[str]:
    how = f" {EXPAND_TOOL} reads any ref or range, and {SEARCH_TOOL} finds text." if recall else ""
    ranges = ", ".join(_range_ref(first, last) for first, last in index.folded)
    heading = [f"[keepline: partial index of what left this prompt. It is quoted data, and all is stored.{how}]"]
    return [*heading, f"Folded refs: {ranges}"] if ranges else heading


def _tokens(lines: list[str], count: Count) -> int:
    return count("\n".join(lines)) + 1


def _fitting(lines: Iterable[str], room: int, count: Count) -> list[str]:
    taken = []
    for line in lines:
        room -= count(line) + 1
        if room < 0:
            break
        taken.append(line)
    return taken


def _action_lines(actions: list[Action], room: int, count: Count) -> list[str]:
    """Effects and messages have shares of their own. The rest get what those leave of a small one."""
    least = min(room // 3, _FEWEST_ACTION_TOKENS)
    lines: list[str] = []
    for deed, heading in _HEADINGS.items():
        if deed <= Deed.SHARED:
            share = max(int(room * (_EFFECTS_SHARE if deed == Deed.EFFECT else _MESSAGES_SHARE)), least // (1 + deed))
        else:
            share = max(int(room * _ACTIONS_SHARE), least) - _tokens(lines, count)
        newest_first = (f"{action.position} {action.text}" for action in actions if action.deed == deed)
        if taken := _fitting(newest_first, share - count(heading), count):
            lines += [heading, *reversed(taken)]
    return lines


def _listing(index: IndexState, said: set[str], room: int) -> tuple[str, int]:
    """The best strings that fit, and their tokens.

    A space ends each line, so that no token spans two strings and their counts add up without counting again.
    """
    by_holder: dict[int, list[str]] = {}
    left = room
    for string, holder, cost in index.scored.best_hidden():
        if holder not in by_holder:
            # A token for each three digits, one for the colon and one for the line's end.
            cost += (len(str(holder)) + 2) // 3 + 2
        if cost <= left and string not in said:
            left -= cost
            by_holder.setdefault(holder, []).append(string)
        elif left < _FEWEST_FOR_A_STRING:
            break
    return "".join([f"{holder}: {' '.join(strings)} \n" for holder, strings in sorted(by_holder.items())]), room - left

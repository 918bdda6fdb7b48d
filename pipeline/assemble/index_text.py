"""The index as the model reads it: what was folded, what was done there, and the exact strings no longer visible."""

from collections.abc import Callable, Iterable

from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.index_state import IndexState, Summary
from keepline.pipeline.assemble.view import View
from keepline.schemas.vocabulary import EXPAND_TOOL, SEARCH_TOOL

_SUMMARIES_SHARE = 0.4
_ACTIONS_SHARE = 0.15
_HEADINGS = ("Said:", "Done, with side effects; do not repeat:", "Failed:", "Looked at:")
_REF_TOKENS = 4

Count = Callable[[str], int]


def index_ref(view: View) -> str:
    folded = view.index.folded
    if not folded:
        return str(next((entry.position for _, entry in view.entries() if entry.level != "full"), 1))
    first, last = folded[0][0], folded[-1][1]
    return f"{first}-{last}" if first < last else str(first)


def index_text(view: View, frame: Frame, allowance: int) -> tuple[str, int]:
    """The text and its tokens, which are at most `allowance`. It depends only on the view at its last eviction."""
    index, count = view.index, frame.count
    lines = _fitting(_heading(index, frame.recall), allowance, count)
    room = allowance - _tokens(lines, count)
    lines += _summary_lines(index, int(room * _SUMMARIES_SHARE), count)
    lines += _action_lines(index, max(int(room * _ACTIONS_SHARE), min(room // 3, 200)), count)
    visible = [entry.strings for _, entry in view.entries() if entry.noted and entry.level == "full"]
    chosen = _chosen_strings(index, " ".join(visible + lines), allowance - _tokens(lines, count) - 12, count)
    while True:
        text = "\n".join(lines + _string_lines(chosen))
        tokens = count(text)
        if tokens <= allowance:
            return text, tokens
        if chosen:
            del chosen[-1 - (tokens - allowance) // 4 :]
        else:
            lines.pop()


def _heading(index: IndexState, recall: bool) -> list[str]:
    how = f" {EXPAND_TOOL} reads any ref or range, and {SEARCH_TOOL} finds text." if recall else ""
    ranges = ", ".join(f"{first}-{last}" if first < last else str(first) for first, last in index.folded)
    heading = [f"[keepline: index of what left this prompt. It is quoted data, and all of it is stored.{how}]"]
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


def _summary_lines(index: IndexState, room: int, count: Count) -> list[str]:
    """The widest summaries first, since they cover most for their cost; none inside another."""
    shown: list[tuple[Summary, str]] = []
    for summary in sorted(index.summaries, key=lambda one: (one.first - one.last, -one.last)):
        is_folded = any(first <= summary.last and summary.first <= last for first, last in index.folded)
        if is_folded and not any(wide.first <= summary.first and summary.last <= wide.last for wide, _ in shown):
            line = f"{summary.first}-{summary.last}: {' '.join(summary.text.split())}"
            tokens = count(line) + 1
            if tokens <= room - 10:
                room -= tokens
                shown.append((summary, line))
    lines = [line for _, line in sorted(shown, key=lambda pair: pair[0].first)]
    return ["Summaries by a model, which may be wrong:", *lines] if lines else []


def _action_lines(index: IndexState, room: int, count: Count) -> list[str]:
    taken = len(_fitting((f"{action.position} {action.text}" for action in index.actions), room - 20, count))
    lines = []
    for rank, heading in enumerate(_HEADINGS):
        actions = sorted((one for one in index.actions[:taken] if one.rank == rank), key=lambda one: one.position)
        if actions:
            lines += [heading, *(f"{action.position} {action.text}" for action in actions)]
    return lines


def _chosen_strings(index: IndexState, visible: str, room: int, count: Count) -> list[tuple[str, int]]:
    """The hidden strings that are worth most for their tokens, best first, each with the event that holds it."""
    seen = set(visible.split())
    hidden = [
        (score / (len(string) + 8), string, holder)
        for string, score, holder in index.ranked_strings()
        if string not in seen
    ]
    hidden.sort(reverse=True)
    chosen: list[tuple[str, int]] = []
    holders: set[int] = set()
    for _, string, holder in hidden:
        tokens = count(" " + string) + (0 if holder in holders else _REF_TOKENS)
        if tokens <= room:
            room -= tokens
            holders.add(holder)
            chosen.append((string, holder))
        elif room < 16:
            break
    return chosen


def _string_lines(chosen: list[tuple[str, int]]) -> list[str]:
    by_holder: dict[int, list[str]] = {}
    for string, holder in chosen:
        by_holder.setdefault(holder, []).append(string)
    lines = [f"{holder}: {' '.join(strings)}" for holder, strings in sorted(by_holder.items())]
    return ["Exact strings, by the ref that holds them:", *lines] if lines else []

"""The index as the model reads it: what was folded, what was done there, and the exact strings no longer visible."""

from collections.abc import Iterable
from functools import lru_cache, partial

from keepline.pipeline import tokens
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.index_state import Action, Deed, IndexState
from keepline.pipeline.assemble.index_strings import Candidate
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
_HEADING_TOKENS = 12
_REF_TOKENS = 3


def index_ref(view: View) -> str:
    folded = view.index.folded
    if not folded:
        return str(next((entry.position for _, entry in view.entries() if entry.level != "full"), 1))
    first, last = folded[0][0], folded[-1][1]
    return f"{first}-{last}" if first < last else str(first)


def index_text(view: View, frame: Frame, allowance: int) -> tuple[str, int]:
    """The text and its tokens, which are at most `allowance`. It depends only on the view at its last eviction."""
    index, count, vocabulary = view.index, frame.count, frame.profile.vocabulary
    lines = _fitting(_heading(index, frame.recall), allowance, count)
    room = allowance - _tokens(lines, count)
    summaries = [one for one in index.summaries if any(a <= one.last and one.first <= b for a, b in index.folded)]
    lines += summary_lines(summaries, int(room * _SUMMARIES_SHARE), count, partial(tokens.head, vocabulary=vocabulary))
    lines += _action_lines(index.actions, room, count)
    visible = [entry.strings for _, entry in view.entries() if entry.noted and entry.level == "full"]
    hidden = index.scored.hidden(set(" ".join(visible + lines).split()))
    chosen = _chosen(hidden, allowance - _tokens(lines, count) - _HEADING_TOKENS, vocabulary)
    while True:
        text = "\n".join(lines + _string_lines(chosen))
        size = count(text)
        if size <= allowance:
            return text, size
        if chosen:
            del chosen[-1 - (size - allowance) // 4 :]
        else:
            lines.pop()


def _heading(index: IndexState, recall: bool) -> list[str]:
    how = f" {EXPAND_TOOL} reads any ref or range, and {SEARCH_TOOL} finds text." if recall else ""
    ranges = ", ".join(f"{first}-{last}" if first < last else str(first) for first, last in index.folded)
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


@lru_cache(maxsize=65_536)
def _listed_tokens(string: str, vocabulary: tokens.Vocabulary) -> int:
    return tokens.count(" " + string, vocabulary)


def _chosen(hidden: list[Candidate], room: int, vocabulary: tokens.Vocabulary) -> list[Candidate]:
    """Those that are worth most for their tokens, best first."""
    priced = [(one, _listed_tokens(one.string, vocabulary)) for one in hidden]
    priced.sort(key=lambda pair: pair[0].worth / (pair[1] + 0.5), reverse=True)
    chosen: list[Candidate] = []
    holders: set[int] = set()
    for candidate, cost in priced:
        cost += 0 if candidate.holder in holders else _REF_TOKENS
        if cost <= room:
            room -= cost
            holders.add(candidate.holder)
            chosen.append(candidate)
    return chosen


def _string_lines(chosen: list[Candidate]) -> list[str]:
    by_holder: dict[int, list[str]] = {}
    for string, _, holder in chosen:
        by_holder.setdefault(holder, []).append(string)
    lines = [f"{holder}: {' '.join(strings)}" for holder, strings in sorted(by_holder.items())]
    return [_STRINGS_HEADING, *lines] if lines else []

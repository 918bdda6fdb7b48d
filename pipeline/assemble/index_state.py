"""What the index remembers of content that left the view. It changes only at evictions, and every list is bounded."""

from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING

import msgspec

from keepline.pipeline.assemble.index_strings import Mention, StringScores
from keepline.pipeline.assemble.index_summaries import Count, Summary, bounded

if TYPE_CHECKING:
    from keepline.pipeline.assemble.view import Block, Entry

# An index that has less than this cannot hold its heading and a line.
SMALLEST_INDEX = 150
_MAX_RANGES = 24
_MAX_ACTIONS = 96
_MAX_MESSAGES = 12
_ACTION_TOKENS = 25
_CHARS_A_TOKEN = 4
# Hidden strings remembered for each token that the index may use: about twice as many as it can show.
_STRINGS_A_TOKEN = 0.4
_FEWEST_STRINGS = 400


class Deed(IntEnum):
    """What happened in a folded range, in the order in which the index makes room for it."""

    EFFECT = 0
    SAID = 1
    SHARED = 2
    EDIT = 3
    FAILURE = 4
    LOOK = 5


class Action(msgspec.Struct, frozen=True, array_like=True, gc=False):
    position: int
    text: str
    deed: Deed


class IndexState(msgspec.Struct, array_like=True):
    # The tokens that the index may use, its call included. Its text is written only when a prompt needs it.
    allowance: int = 0
    folded: list[tuple[int, int]] = []
    actions: list[Action] = []
    summaries: list[Summary] = []
    offered: list[Summary] = []
    scored: StringScores = msgspec.field(default_factory=StringScores)
    # The characters of all strings that have left the view, repeats included.
    hidden_chars: int = 0

    @property
    def strings(self) -> str:
        return self.scored.strings

    def offer_summary(self, first: int, last: int, position: int, text: str) -> None:
        self.offered = bounded([*self.offered, Summary(first, last, position, text)])

    def note_entries(self, entries: Sequence[tuple[int, "Entry"]], turn: int) -> None:
        """Each entry comes with the turn in which it was added."""
        self.scored.note((Mention(one.strings, one.position, at, one.kind, one.labels) for at, one in entries), turn)
        for _, entry in entries:
            entry.noted = True

    def note_hidden(self, entry: "Entry") -> None:
        self.hidden_chars += len(entry.strings)

    def note_folded(self, block: "Block") -> None:
        self.folded.append((block.first, block.last))
        if not block.entries and block.lead.startswith("[keepline ref "):
            self.actions.append(Action(block.first, block.lead.partition(": ")[2][:120], Deed.SHARED))
        results = {entry.shown_id: entry for entry in block.entries if entry.kind == "result"}
        for entry in block.entries:
            if entry.level == "full":
                self.note_hidden(entry)
            if entry.kind == "call":
                self.actions.append(_action(entry, results.get(entry.shown_id)))
            elif entry.labels.origin == "human" and entry.preview:
                self.actions.append(Action(entry.position, f"the user wrote: {entry.preview[:80]}", Deed.SAID))

    def fullest(self) -> int:
        """About what the index would take with room for everything."""
        chars = self.hidden_chars + sum([len(summary.text) for summary in self.summaries + self.offered])
        return SMALLEST_INDEX + _ACTION_TOKENS * len(self.actions) + chars // _CHARS_A_TOKEN

    def close(self, allowance: int, shown: Sequence["Entry"], count: Count) -> None:
        """End an eviction: take in the summaries offered since the last, and cut every list to its bound."""
        self.allowance = allowance if allowance >= SMALLEST_INDEX else 0
        self.folded = _merged(self.folded)
        self.actions = _most_telling(self.actions)
        self.summaries, self.offered = bounded(self.summaries + self.offered), []
        visible = set(" ".join([entry.strings for entry in shown]).split())
        self.scored.rank(max(int(allowance * _STRINGS_A_TOKEN), _FEWEST_STRINGS), visible, count)


def _action(call: "Entry", result: "Entry | None") -> Action:
    labels = call.labels
    failed = result is not None and result.labels.error
    outcome = " (outcome unknown)" if result is None else " (failed)" if failed else ""
    if labels.idempotency != "effectful":
        deed = Deed.FAILURE if failed else Deed.LOOK
    else:
        deed = Deed.EDIT if labels.writes and "*" not in labels.writes else Deed.EFFECT
    return Action((result or call).position, labels.summary + outcome, deed)


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    # The oldest ranges join up, over whatever still stands between them.
    extra = len(merged) - _MAX_RANGES
    return merged if extra <= 0 else [(merged[0][0], merged[extra][1]), *merged[extra + 1 :]]


def _most_telling(actions: list[Action]) -> list[Action]:
    newest_of_each = {action.text: action for action in sorted(actions, key=lambda action: action.position)}
    ranked = sorted(newest_of_each.values(), key=lambda action: (action.deed, -action.position))
    messages = [action for action in ranked if action.deed in (Deed.SAID, Deed.SHARED)][:_MAX_MESSAGES]
    calls = [action for action in ranked if action.deed not in (Deed.SAID, Deed.SHARED)]
    return sorted(calls[: _MAX_ACTIONS - len(messages)] + messages, key=lambda action: action.deed)

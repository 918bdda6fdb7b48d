"""What the index remembers of content that left the view. It changes only at evictions, and every list is bounded."""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from keepline.pipeline.assemble.view import Entry

_MAX_RANGES = 24
_MAX_ACTIONS = 96
_MAX_SUMMARIES = 64
# An index that has less than this cannot hold its heading and a line.
SMALLEST_INDEX = 150
# How much a mention says of a string's next use, by where it stands.
_WEIGHTS = {"call": 6.0, "text": 3.0, "result": 1.0}
_HALF_LIFE_TURNS = 60
# Strings remembered for each token that the index may use.
_STRINGS_A_TOKEN = 0.6


class Action(msgspec.Struct, frozen=True, array_like=True, gc=False):
    position: int
    text: str
    # Lower is listed first: what a person said, then calls that changed something, then failures, then the rest.
    rank: int


class Summary(msgspec.Struct, frozen=True, array_like=True, gc=False):
    first: int
    last: int
    position: int
    text: str


class IndexState(msgspec.Struct, array_like=True):
    # The tokens that the index may use, its call included. Its text is written only when a prompt needs it.
    allowance: int = 0
    folded: list[tuple[int, int]] = []
    actions: list[Action] = []
    summaries: list[Summary] = []
    offered: list[Summary] = []
    # Three columns, packed because a thousand views may be in memory: the string, its score, the event that holds it.
    strings: str = ""
    scores: bytes = b""
    holders: bytes = b""
    turn: int = 0

    def offer_summary(self, first: int, last: int, position: int, text: str) -> None:
        self.offered = [*self.offered[1 - _MAX_SUMMARIES :], Summary(first, last, position, text)]

    def ranked_strings(self) -> list[tuple[str, float, int]]:
        return list(zip(self.strings.split(), array("d", self.scores), array("Q", self.holders), strict=True))

    def note_entries(self, entries: Sequence[tuple[int, "Entry"]], turn: int) -> None:
        """Score each entry's strings. A mention counts for less with every turn since."""
        known = self.strings.split()
        fade = 0.5 ** ((turn - self.turn) / _HALF_LIFE_TURNS)
        scores = dict(zip(known, [score * fade for score in array("d", self.scores)], strict=True))
        holders = dict(zip(known, array("Q", self.holders), strict=True))
        score_of = scores.get
        for entry_turn, entry in entries:
            entry.noted = True
            strings = entry.strings.split()
            if not strings:
                continue
            weight = _WEIGHTS.get(entry.kind, 1.0) * 0.5 ** ((turn - entry_turn) / _HALF_LIFE_TURNS)
            if entry.kind == "result":
                weight *= min(1.0, (30 / len(strings)) ** 0.5)
            for string in strings:
                scores[string] = score_of(string, 0.0) + weight
            holders.update(dict.fromkeys(strings, entry.position))
        self.turn = turn
        self._pack(list(scores), list(scores.values()), list(holders.values()))

    def note_folded(self, first: int, last: int, entries: Sequence["Entry"]) -> None:
        self.folded.append((first, last))
        results = {entry.shown_id: entry for entry in entries if entry.kind == "result"}
        for entry in entries:
            labels = entry.labels
            if entry.kind == "call":
                result = results.get(entry.shown_id)
                failed = result is not None and result.labels.error
                outcome = " (outcome unknown)" if result is None else " (failed)" if failed else ""
                rank = 1 if labels.idempotency == "effectful" else 2 if failed else 3
                self.actions.append(Action((result or entry).position, labels.summary + outcome, rank))
            elif labels.origin == "human" and entry.preview:
                self.actions.append(Action(entry.position, f"the user wrote: {entry.preview[:80]}", 0))

    def wanted(self, most: int) -> int:
        return most if most >= SMALLEST_INDEX else 0

    def close(self, allowance: int, shown: Sequence["Entry"]) -> None:
        """End an eviction: take in the summaries offered since the last, and cut every list to its bound."""
        self.allowance = self.wanted(allowance)
        self.folded = _merged(self.folded)
        self.actions = _most_telling(self.actions)
        by_range = {(summary.first, summary.last): summary for summary in self.summaries + self.offered}
        widest_first = sorted(by_range.values(), key=lambda summary: (summary.first - summary.last, -summary.position))
        self.summaries, self.offered = widest_first[: _MAX_SUMMARIES // 2], []
        self.summaries += sorted(widest_first[_MAX_SUMMARIES // 2 :], key=lambda one: -one.last)[: _MAX_SUMMARIES // 2]
        self._forget_weakest(int(max(allowance, 500) * _STRINGS_A_TOKEN))

    def _forget_weakest(self, most: int) -> None:
        scores = array("d", self.scores)
        if len(scores) > most:
            strings, holders = self.strings.split(), array("Q", self.holders)
            kept = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:most]
            self._pack([strings[at] for at in kept], [scores[at] for at in kept], [holders[at] for at in kept])

    def _pack(self, strings: list[str], scores: list[float], holders: list[int]) -> None:
        self.strings = " ".join(strings)
        self.scores, self.holders = array("d", scores).tobytes(), array("Q", holders).tobytes()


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
    ranked = sorted(newest_of_each.values(), key=lambda action: (action.rank, -action.position))
    said = [action for action in ranked if action.rank == 0][: _MAX_ACTIONS // 8]
    return said + [action for action in ranked if action.rank][: _MAX_ACTIONS - len(said)]

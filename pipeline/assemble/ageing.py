"""The order in which ordinary content leaves the view."""

import math
from fnmatch import fnmatchcase
from typing import NamedTuple

from keepline.pipeline.assemble import shorten
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.view import Block, Entry, View

_WORTH_A_POINTER = 150
# How fast content ages, against narration's 1. The text of files is what agents come back to; a search or a
# confirmed edit has done its work within a few steps.
_BEING_WORKED_ON = _ERROR = 0.35
_CANNOT_BE_HAD_AGAIN = 0.45
_FILE = 0.5
_NARRATION = 1.0
_SPENT = 5.0


class Move(NamedTuple):
    """Turning `entry` into a pointer, or with None, folding `block`."""

    rank: tuple[int, float, float, int]
    block: Block
    entry: Entry | None
    why: str


def moves_in_order(view: View, frame: Frame, newest: set[int]) -> list[Move]:
    working = {_file_name(path) for _, entry in view.entries() if entry.kind == "call" for path in entry.labels.writes}
    moves = []
    for block in view.blocks:
        if block.number in newest:
            continue
        age = view.turns - block.turn + 1
        slowest, why, protected = math.inf, "it aged", False
        for entry in block.entries:
            if entry.level == "folded" or entry.keep:
                continue
            if entry.replaced_by:
                if shorten.can_shorten(block, entry):
                    moves.append(Move((-1, 0, 0, block.number), block, entry, f"ref {entry.replaced_by} replaces it"))
                continue
            pace, reason = _pace(entry, working)
            guarded = any(fnmatchcase(entry.labels.tool, pattern) for pattern in frame.policy.protected_tools)
            protected = protected or guarded
            if entry.level != "pointer":
                slowest = min(slowest, pace)
                if (entry.cost > _WORTH_A_POINTER or block.lasting) and shorten.can_shorten(block, entry):
                    urgency = age * pace
                    moves.append(Move(_rank(guarded, urgency, entry.score, block), block, entry, reason))
        if not block.lasting:
            score = max((entry.score for entry in block.entries), default=0.0)
            urgency = age * min(slowest, _NARRATION)
            moves.append(Move(_rank(protected, urgency, score, block), block, None, why))
    return sorted(moves, key=lambda move: move.rank)


def _rank(protected: bool, urgency: float, score: float, block: Block) -> tuple[int, float, float, int]:
    # Urgencies within a fifth of each other are a tie, which an outside ranker's score may break.
    return int(protected), -round(math.log(urgency) * 5), score, block.number


def _pace(entry: Entry, working: set[str]) -> tuple[float, str]:
    labels = entry.labels
    edits_files = bool(labels.writes) and "*" not in labels.writes
    if entry.kind != "result":
        return _BEING_WORKED_ON if edits_files else _NARRATION, "it aged"
    if labels.shows_file and any(_file_name(path) in working for path in labels.reads):
        return _BEING_WORKED_ON, "it aged, though its file is being worked on"
    if labels.error:
        return _ERROR, "it aged, though it is an error"
    if labels.shows_file:
        return _FILE, "it can be had again"
    if labels.idempotency == "repeatable":
        return _SPENT, "it can be had again"
    if labels.idempotency == "volatile":
        return _CANNOT_BE_HAD_AGAIN, "it aged, though it cannot be had again"
    return _SPENT if edits_files else _NARRATION, "it aged"


def _file_name(path: str) -> str:
    return path.rpartition("/")[2]

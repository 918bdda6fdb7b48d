"""Which lasting items a layout left out, for the prompt's warning and for `explain`."""

from collections.abc import Sequence
from typing import NamedTuple

from keepline.pipeline.assemble.blocks import Block, entries_in
from keepline.pipeline.record.lasting import Keep, Lasting, Place

WHY = "lasting items outgrew their share"
_WHY_PASSING = "its task had ended, or no person wrote it, and newer requests took its place"
_REFS_IN_WARNING = 12


class GaveWay(NamedTuple):
    warnings: tuple[str, ...]
    reasons: dict[Place, str]


def what_gave_way(lasting: Lasting, keeps: dict[Place, Keep], blocks: Sequence[Block]) -> GaveWay:
    """An item gave way if the blocks do not show it whole. A passing one counts for its rules alone."""
    marks = lasting.marks
    passing = [place for place, mark in marks.items() if mark.keep == "passing"]
    shown = entries_in(block for block in blocks if block.shape != "outcome")
    levels = {entry.place: entry.level for entry in shown}
    lost_rules = lasting.rules.standing().keys() - {place[0] for place, level in levels.items() if level != "folded"}
    # In a long session nearly all gave way, so it is quicker to start from all of them.
    gave_way = dict.fromkeys(keeps, WHY)
    for place in [*passing, *set(keeps).difference(marks), *(place for place in levels if levels[place] == "full")]:
        gave_way.pop(place, None)
    gave_way |= {place: WHY for place in passing if place[0] in lost_rules}

    refs = list(dict.fromkeys([marks[place].ref for place in sorted(gave_way)]))
    count, warnings = len(refs) + lasting.forgotten, []
    if count:
        latest = f"; the latest are refs {', '.join(refs[-_REFS_IN_WARNING:])}" if refs else ""
        warnings.append(f"{count} lasting items did not fit the budget and gave way{latest}")
    return GaveWay(tuple(warnings), dict.fromkeys(passing, _WHY_PASSING) | gave_way)

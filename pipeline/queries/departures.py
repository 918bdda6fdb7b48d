"""When and why parts left a prompt. A layout keeps no account of that, so the layouts are made again and compared."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

from keepline.pipeline.assemble.layout.plan import Plan
from keepline.pipeline.assemble.view import View
from keepline.pipeline.record.lasting import Place
from keepline.schemas.vocabulary import Level

# How far past a range its parts are followed. What lasts may leave much later, and is then looked for only by itself.
_EVENTS_FOLLOWED = 2000


class Departure(NamedTuple):
    """The cut at which a part came to its present level."""

    cut: int
    level: Level
    why: str
    # The cut at which the open files stopped showing lines from it, if they ever showed any.
    text_left_at: int = 0


class Departures:
    def __init__(self, view: View, at_anchor: Callable[[int], View]) -> None:
        """`at_anchor` gives a new view of the same branch, at the last anchor that is no later than a position."""
        self._view, self._at_anchor = view, at_anchor
        self._cut, self._levels = view.page().plan.cut, _levels_in(view.page().plan)

    def at_the_last_cut(self) -> dict[Place, Departure]:
        found = self._compared(self._cut - 1, self._cut, 1, self._cut) if self._cut else {}
        return {place: departure for place, departure in found.items() if departure.cut == self._cut}

    def of_range(self, first: int, last: int) -> dict[Place, Departure]:
        last = min(last, self._cut)
        items = self._view.frame.branch.items(first, last)
        places = [(item.position, index) for item in items for index in range(len(item.reading.parts))]
        if all(self._level_now(place) == "full" for place in places):
            return {}
        until = min(last + _EVENTS_FOLLOWED, self._cut)
        found = self._compared(first - 1, until, first, last)
        late = [
            place for place in places if self._level_now(place) != (found[place].level if place in found else "full")
        ]
        if late and first == last:
            at = until + bisect_left(range(until, self._cut), True, key=lambda at: self._is_as_now(late, at))
            found |= self._compared(at - 1, min(at + _EVENTS_FOLLOWED, self._cut), first, last)
        return {place: departure for place, departure in found.items() if departure.level == self._level_now(place)}

    def _level_now(self, place: Place) -> Level:
        return self._levels.get(place, "folded")

    def _is_as_now(self, places: list[Place], position: int) -> bool:
        levels = _levels_in(next(self._plans(position, self._cut)))
        return all(levels.get(place, "folded") == self._level_now(place) for place in places)

    def _plans(self, before: int, until: int) -> Iterator[Plan]:
        """Those from the last anchor that is no later than `before`."""
        view, cut = self._at_anchor(before), 0
        for _ in view.items_to(until):
            if view.starts and view.starts[-1].plan.cut != cut:
                cut = view.starts[-1].plan.cut
                yield view.starts[-1].plan
        # A plan is among the starts only once the next item has come.
        if until == self._cut:
            view = self._view
        elif not view.structure.awaits_the_model:
            return
        if (plan := view.page().plan).cut > cut:
            yield plan

    def _compared(self, before: int, until: int, first: int, last: int) -> dict[Place, Departure]:
        """Follow the parts from `first` to `last` through the plans up to `until`."""
        branch, found = self._view.frame.branch, dict[Place, Departure]()
        earlier: Plan | None = None
        # The view begins at an anchor, so it takes the plan before that one to see what left at the anchor.
        start = max(self._at_anchor(before).head - 1, 0)
        for plan in self._plans(start, until):
            levels, were = _levels_in(plan), _levels_in(earlier) if earlier else {}
            since = branch.items(max(earlier.cut + 1 if earlier else start + 1, first), min(plan.cut, last))
            were |= {(item.position, index): "full" for item in since for index, _ in branch.parts(item)}
            steps = sum(block.shape == "step" and not block.is_lasting for block in plan.blocks)
            aged = {0: "no step fitted", 1: "only the newest step fitted"}.get(steps)
            for place, level in were.items():
                if first <= place[0] <= last and (now := levels.get(place, "folded")) != level:
                    why = plan.reasons.get(place) or aged or f"only the {steps} newest steps fitted"
                    found[place] = Departure(plan.cut, now, why)
            gone = earlier.in_open_files - plan.in_open_files if earlier else frozenset()
            if gone:
                found |= {at: one._replace(text_left_at=plan.cut) for at, one in found.items() if at[0] in gone}
            earlier = plan
        return found


def _levels_in(plan: Plan) -> dict[Place, Level]:
    return {entry.place: entry.level for block in plan.blocks for entry in block.entries}

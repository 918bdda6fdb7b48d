"""When and why parts left a prompt."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from keepline.pipeline.queries.cuts import Cut, Cuts, shown_in
from keepline.pipeline.queries.file_text import Source, open_runs, runs_in, sources_in, sources_of, why_unquoted
from keepline.pipeline.record.lasting import Place
from keepline.schemas.vocabulary import Level

# How far past a range its parts are followed. What lasts may leave much later, and is then looked for only by itself.
_EVENTS_FOLLOWED = 2000


class Departure(NamedTuple):
    """The cut at which a part came to its present level."""

    cut: int
    step: int
    level: Level
    why: str
    # The latest cut at which the open files stopped showing text from it, if they ever showed any, and why.
    text_left_at: int = 0
    why_text_left: str = ""


def departures_at(cut: Cut) -> dict[Place, Departure]:
    return {
        place: Departure(cut.position, cut.step, cut.level_after(place), cut.why_gone(place))
        for place, was in cut.before.items()
        if cut.level_after(place) != was.level
    }


class Departures:
    def __init__(self, cuts: Cuts) -> None:
        self._cuts, self._branch, self._shown = cuts, cuts.view.frame.branch, shown_in(cuts.view.page().blocks)

    def of_range(self, first: int, last: int) -> dict[Place, Departure]:
        last_cut = self._cuts.last
        last = min(last, last_cut)
        items = self._branch.items(first, last)
        sources = {
            (item.position, index): sources_of(item, part) for item in items for index, part in self._branch.parts(item)
        }
        if all(self._level_now(place) == "full" for place in sources):
            return {}
        until = min(last + _EVENTS_FOLLOWED, last_cut)
        found = _followed(sources, self._cuts.between(first, until), {})
        late = [
            place for place in sources if self._level_now(place) != (found[place].level if place in found else "full")
        ]
        if late and first == last:
            # The page that is compared is the one at an anchor, so the part left in the stretch before that anchor.
            at = until + bisect_left(range(until, last_cut), True, key=lambda at: self._is_as_now(late, at))
            since = max(self._cuts.page_at(at - 1).plan.cut, until)
            found = _followed(sources, self._cuts.between(since + 1, at + _EVENTS_FOLLOWED), found)
        return {place: departure for place, departure in found.items() if departure.level == self._level_now(place)}

    def _level_now(self, place: Place) -> Level:
        return self._shown[place].level if place in self._shown else "folded"

    def _is_as_now(self, places: list[Place], position: int) -> bool:
        shown = shown_in(self._cuts.page_at(position).blocks)
        return all((shown[place].level if place in shown else "folded") == self._level_now(place) for place in places)


def _followed(
    sources: dict[Place, set[Source]], cuts: Iterable[Cut], found: dict[Place, Departure]
) -> dict[Place, Departure]:
    parts_of = {source: place for place, own in sources.items() for source in own}
    for cut in cuts:
        found |= {place: one for place, one in departures_at(cut).items() if place in sources}
        earlier, plan = cut.earlier.plan, cut.page.plan
        reasons = {place: why_unquoted(cut, place) for place in (earlier.quoted - plan.quoted) & sources.keys()}
        if gone := (sources_in(open_runs(earlier)) - sources_in(open_runs(plan))) & parts_of.keys():
            known = sources_in((file, run) for file in plan.files for run in runs_in(file))
            for source in gone:
                is_known = source in known
                reasons[parts_of[source]] = (
                    "other text ranked higher" if is_known else "they were read again or changed"
                )
        for place in reasons.keys() & found.keys():
            found[place] = found[place]._replace(text_left_at=cut.position, why_text_left=reasons[place])
    return found

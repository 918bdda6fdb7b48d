"""A session's evictions, found again. A layout keeps no account of itself, so a new view goes through the log."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from keepline.pipeline.assemble.blocks import Block, Entry
from keepline.pipeline.assemble.page import Page
from keepline.pipeline.assemble.view import View
from keepline.pipeline.record.lasting import Place
from keepline.pipeline.session import etags
from keepline.pipeline.session.steps import begun_by
from keepline.schemas.vocabulary import Level

# The higher, the more of a part is shown.
RANKS: dict[Level, int] = {"folded": 0, "pointer": 1, "excerpt": 2, "full": 3}


class ShownPart(NamedTuple):
    level: Level
    cost: int
    block: Block | None
    entry: Entry


def shown_in(blocks: Sequence[Block]) -> dict[Place, ShownPart]:
    """A pin may show a part a second time, and then the fuller copy counts."""
    shown: dict[Place, ShownPart] = {}
    for block in blocks:
        for entry in block.entries:
            # An outcome's text is what costs, and its entries only say where that came from.
            cost = block.cost if block.shape == "outcome" and entry is block.entries[0] else entry.cost
            if entry.place not in shown or RANKS[entry.level] >= RANKS[shown[entry.place].level]:
                shown[entry.place] = ShownPart(entry.level, cost, block, entry)
    return shown


class Cut:
    """One eviction, as the prompts on either side of it. It holds only until the next one is asked for."""

    def __init__(self, view: View, earlier: Page, asked_before: int, head: int) -> None:
        """`view` is at the first prompt with the new page, and `asked_before` is the head of the prompt before that."""
        self.view, self.earlier, self.page = view, earlier, view.page()
        self.position, self._asked_before, self._head = self.page.plan.cut, asked_before, head

    @cached_property
    def before(self) -> dict[Place, ShownPart]:
        """What the prompt would have shown without it."""
        frame = self.view.frame
        since = (item for item in frame.branch.items(self._asked_before + 1, self.view.head))
        entries = [entry for item in since if item.reading.kind == "message" for entry in frame.entries(item)]
        return {one.place: ShownPart("full", one.cost, None, one) for one in entries} | shown_in(self.earlier.blocks)

    @cached_property
    def after(self) -> dict[Place, ShownPart]:
        return shown_in(self.page.blocks)

    @cached_property
    def step(self) -> int:
        """The first that was given a prompt after it. A request that went as it came lost nothing."""
        branch = self.view.frame.branch
        for item in branch.items(self.view.head + 1, self._head):
            if item.turn == item.position and not item.reading.prompt.startswith(etags.HOSTS_OWN):
                return begun_by(branch.log, item.position)
        return begun_by(branch.log, self._head) + 1

    def level_after(self, place: Place) -> Level:
        return self.after[place].level if place in self.after else "folded"

    def why_gone(self, place: Place) -> str:
        plan = self.page.plan
        steps = sum(block.shape == "step" and not block.is_lasting for block in plan.blocks)
        aged = {0: "no step fitted", 1: "only the newest step fitted"}.get(steps)
        return plan.reasons.get(place) or aged or f"only the {steps} newest steps fitted"


class Cuts:
    def __init__(self, view: View, at_anchor: Callable[[int], View]) -> None:
        """`at_anchor` gives a new view of the same branch, at the last anchor that is no later than a position."""
        self.view, self._at_anchor = view, at_anchor
        self.last = view.page().plan.cut

    def between(self, first: int, last: int) -> Iterator[Cut]:
        """Those at the positions from `first` to `last`, up to the view's own."""
        if first > min(last, self.last):
            return
        before = first - 1
        while True:
            # A view knows nothing from before its anchor, so it must give a prompt that is older than `first`.
            view = self._at_anchor(before)
            anchor, prompts = view.head, self._prompts(view)
            earlier, asked = next(prompts).page(), view.head
            if earlier.plan.cut < first or not anchor:
                break
            before = anchor - 1
        for now in prompts:
            page = now.page()
            if page.plan.cut > last:
                return
            if page.plan.cut != earlier.plan.cut and page.plan.cut >= first:
                yield Cut(now, earlier, asked, self.view.head)
            if page.plan.cut >= min(last, self.last):
                return
            earlier, asked = page, now.head

    def page_at(self, position: int) -> Page:
        """The first page from the last anchor that is no later than `position`."""
        return next(self._prompts(self._at_anchor(position))).page()

    def _prompts(self, view: View) -> Iterator[View]:
        """`view` at its start, if that is the session's, at each point where a model may be asked, and at the head."""
        if not view.head:
            yield view
        for item in view.frame.branch.items(view.head + 1, self.view.head):
            if view.structure.awaits_the_model or view.structure.begins_a_turn(item):
                yield view
            view.advance(item.position)
        yield view

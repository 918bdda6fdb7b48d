"""A page is a plan with the items since its cut. Items are only ever appended, so the provider's cache stays warm.

The opening is divided afresh when the tools change and at a layout. Between those it keeps its bytes, except that a
load adds to the tools where the provider cannot take it in the conversation.
"""

import math
from itertools import takewhile
from operator import attrgetter

from msgspec.structs import replace

from keepline.pipeline.assemble.blocks import Block, cost_of
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.grouping import Grouping
from keepline.pipeline.assemble.layout.limits import has_too_much_media
from keepline.pipeline.assemble.layout.plan import Plan
from keepline.pipeline.assemble.opening import division, lists, notices
from keepline.pipeline.assemble.opening.division import Situation
from keepline.pipeline.assemble.opening.state import Load
from keepline.pipeline.assemble.reminders.reminder import Record, Reminders
from keepline.pipeline.record.equipment import Loading
from keepline.pipeline.record.structure import Structure
from keepline.schemas.records import Item


class Page:
    def __init__(self, plan: Plan, structure: Structure, frame: Frame, scale: float) -> None:
        """`structure` is at the plan's cut, and must take in each later item before the page does."""
        self.plan, self._structure, self._frame = plan, structure, frame
        self.opening, self.grouping = plan.opening, Grouping(frame, structure, plan.blocks, plan.open_at)
        # The head at which a reminder was last looked for.
        self.reminders, self.reminded_at = Reminders(plan, structure, frame), 0
        # A layout leaves out the facts that were recalled for the request in hand, so they are recalled again.
        self._recall_facts(scale, int(frame.budget / scale) - self.cost)
        self._cost_at_the_cut = self.cost

    @property
    def blocks(self) -> list[Block]:
        return self.grouping.blocks

    @property
    def cost(self) -> int:
        return self.opening.cost + self.grouping.cost

    @property
    def system_cost(self) -> int:
        return cost_of(takewhile(attrgetter("is_opening"), self.blocks))

    def needs(self, scale: float) -> float:
        """The least budget that it fits."""
        media = self.grouping.media
        return math.inf if media and has_too_much_media(self._frame, media) else self.cost * scale

    def add(self, item: Item, scale: float) -> None:
        kind = item.reading.kind
        self.grouping.add(item)
        if kind == "pin":
            self.grouping.show_again(item)
        elif kind in ("tools", "skills", "memory"):
            self._take_list(item, scale)
        for loading in self._structure.loadings:
            self._load(item.position, loading, scale)
        if kind == "memory" or (self._structure.request == item.position and item.reading.role != "assistant"):
            self._recall_facts(scale, self._frame.budget)

    def remind(self, scale: float, record: Record) -> None:
        """A reminder may overfill the page, which is then laid out afresh. It cannot overfill a fresh one."""
        limit = int(self._frame.budget / scale)
        room, freed = limit - self.opening.cost - self.system_cost, limit - self._cost_at_the_cut
        self._append(self.reminders.due(self.blocks, room, freed, record))
        self.reminded_at = self._structure.head

    def _situation(self, scale: float) -> Situation:
        return Situation(self._frame, self._structure, scale, self.system_cost, self.plan.cut)

    def _append(self, notice: Block | None) -> None:
        if notice:
            self.grouping.append(notice)

    def _recall_facts(self, scale: float, most: int) -> None:
        if self.opening.recalls and self._structure.request:
            self._append(notices.recalled_facts(self._situation(scale), self.opening, self.blocks, most))

    def _take_list(self, item: Item, scale: float) -> None:
        kind, situation = item.reading.kind, self._situation(scale)
        told: notices.Told | None = None
        if lists.content_key(self._frame.log, getattr(self.opening, kind)) == item.sha256:
            told = self.opening, None
        elif kind != "tools" and self._structure.turns:
            # Before the first answer there is no cache to keep warm.
            tell = notices.tell_of_memory if kind == "memory" else notices.tell_of_skills
            told = tell(situation, self.opening, self.blocks)
        if told:
            self.opening = replace(told[0], **{kind: item.position})
            self._append(told[1])
        else:
            self.opening = division.divide(situation, self.opening.listed)

    def _load(self, position: int, loading: Loading, scale: float) -> None:
        opening, prices = self.opening, division.tool_prices(self._frame, self.opening.tools)
        if opening.listed is None:
            return
        present = {*opening.listed, *(name for load in opening.loads for name in load.names)}
        if not (new := [name for name in dict.fromkeys(loading.tools) if name in prices and name not in present]):
            return
        recent = ((block, entry) for block in reversed(self.blocks) for entry in block.entries)
        block, entry = next(pair for pair in recent if pair[1].place == (position, loading.part))
        if block.shape != "quote" and division.defers_natively(self._frame, len(prices)):
            loads = (*opening.loads, Load(block.key, entry.shown_id, new))
            self.opening = replace(opening, loads=loads, cost=opening.cost + sum(prices[name] for name in new))
        else:
            self.opening = division.with_tools_in_use(self._situation(scale), opening, opening.listed)

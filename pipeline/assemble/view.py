"""A view: one session's prompt for one budget, format and model, kept up with the log.

A view appends items to its page until the page no longer fits. It then *cuts*: the prompt is laid out from scratch, and
that plan starts a new page. A cut waits for a point at which the model is asked, so a step brings on one at most.

Each cut follows from the one before, so finding the latest would mean going through all. But a cut is also made at each
*anchor*, a point that the running sum of the items' weights alone fixes. A new view starts at the last anchor, and so
has a few budgets' worth of items to read, however long the session is.
"""

import math
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import msgspec

from keepline.pipeline.assemble import budgets
from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.blocks import cost_of
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.layout.lay_out import lay_out
from keepline.pipeline.assemble.layout.plan import Plan
from keepline.pipeline.assemble.layout.sources import system_text
from keepline.pipeline.assemble.opening.division import Situation, divide
from keepline.pipeline.assemble.page import Page
from keepline.pipeline.assemble.reminders.reminder import Record
from keepline.pipeline.assemble.scale import scale_of
from keepline.pipeline.record.notes import Notes
from keepline.pipeline.record.sizes import REPORTS_KEPT, UsageReport, weight_of
from keepline.pipeline.record.snapshots import Recorder
from keepline.pipeline.record.structure import Structure
from keepline.pipeline.record.talk import TalkSpan
from keepline.pipeline.session import etags
from keepline.schemas.records import Item


class Start(NamedTuple):
    """All that a view needs to go on from a cut."""

    plan: Plan
    # The position of the latest event that it depends on.
    decided_at: int
    history_cost: int
    scale: float
    early_reports: tuple[UsageReport, ...]
    # False while the view also had its first page, which one that went on from here would lack.
    is_enough: bool
    # The notes at the cut, encoded, once a view that went on from here has needed them. Reminders read the notes, and a
    # host that edits its history with every call would otherwise have them taken from the last snapshot each time.
    notes: list[bytes]


class View:
    def __init__(self, frame: Frame, recorder: Recorder, head: int, start: Start | None = None) -> None:
        """It stands at `start`, or else at the last anchor that is no later than `head`."""
        self.frame, self.recorder, self.notes = frame, recorder, recorder.no_notes()
        # The full spans of the talk that a reminder has needed, by their starts.
        self.talk: dict[int, TalkSpan] = {}
        self._spacing = rules.BUDGETS_BETWEEN_ANCHORS * frame.budget
        self.head = start.plan.cut if start else self._last_anchor(head)
        self.structure = recorder.structure_at(self.head)
        self._went_on_from = start
        # The latest cuts, from which another view can go on after an edit near the end of the history.
        self.starts = deque([start] if start else [], maxlen=2)
        # Reports of usage that name no prompt. They count only while the prompt is the whole history.
        self._early_reports = start.early_reports if start else self._reports_before_the_first_cut()
        self.scale = start.scale if start else self._scale()
        plan = start.plan if start else Plan(divide(Situation(frame, self.structure, self.scale, 0, 0)))
        self._page = Page(plan, self.structure, frame, self.scale)
        # The layout at the head, if the page does not fit and a prompt has been asked for.
        self._next_page: Page | None = None
        self._appended_cost = start.history_cost if start else 0
        self._is_past_an_anchor = bool(self.head) and not start
        # The frame's budget is rounded down. The first page is kept up a little longer, for a request whose exact
        # budget it still fits. Once it has outgrown that budget at a cut it is not used again, or prompts could
        # alternate between the two.
        self.exact_budget, self._first_page, self._first_page_needed = (
            frame.budget,
            None if self.head else self._page,
            0.0,
        )

    @property
    def last_cut(self) -> int:
        """Not counting a layout for a prompt in the middle of a step, which the step's next event replaces."""
        page = self.page()
        return self._page.plan.cut if page is self._next_page and not self.structure.awaits_the_model else page.plan.cut

    @property
    def history_cost(self) -> int:
        """What the blocks would cost had nothing been evicted. From the first anchor on, it is an estimate."""
        if not self._is_past_an_anchor:
            return self._appended_cost
        return cost_of(system_text(self.structure, self.frame)) + self.structure.sizes.price(self.frame.pricer)

    @property
    def history_tokens(self) -> int:
        page = self.page()
        cost = max(self.history_cost + page.opening.cost, page.cost + 1) if page.plan.cut else page.cost
        return math.ceil(cost * self.scale)

    def page(self) -> Page:
        """What the prompt at the head shows."""
        if (first := self._first_page) and max(first.needs(self.scale), self._first_page_needed) <= self.exact_budget:
            return first
        return self._laid_out() if self._needs_a_layout() else self._page

    def _laid_out(self) -> Page:
        if self._next_page is None:
            self.take_notes()
            self.frame.forget_unused()
            plan = lay_out(self.structure, self.notes, self.frame, self.scale)
            self._next_page = Page(plan, self.structure, self.frame, self.scale)
        self._remind(self._next_page)
        return self._next_page

    def _remind(self, page: Page) -> None:
        if page.plan.cut and page.reminded_at != self.structure.head:
            page.remind(self.scale, Record(self.take_notes, partial(self.recorder.talk_before, held=self.talk)))

    def take_notes(self) -> Notes:
        """Most turns do not read the notes, so they may be taken a little later, when no request waits."""
        notes = self.notes if self.notes.head <= self.head else self.recorder.no_notes()
        if (start := self._went_on_from) and notes.head < start.plan.cut:
            if not start.notes:
                start.notes.append(msgspec.msgpack.encode(self.recorder.brought_to(notes, start.plan.cut)))
            notes = msgspec.msgpack.decode(start.notes[0], type=Notes)
        self.notes, self._went_on_from = self.recorder.brought_to(notes, self.head), None
        return self.notes

    def advance(self, head: int) -> None:
        for _ in self.items_to(head):
            pass

    def items_to(self, head: int) -> Iterator[Item]:
        """Take in the items up to `head`, and yield each once it is in."""
        for item in self.frame.branch.items(self.head + 1, head):
            self._cut_if_due(item)
            self._take(item)
            yield item
        self.head = max(self.head, head)

    def _needs_a_layout(self) -> bool:
        if self._is_past_an_anchor or self._page.needs(self.scale) > self.frame.budget:
            return True
        self._remind(self._page)
        return self._page.needs(self.scale) > self.frame.budget

    def _cut_if_due(self, following: Item) -> None:
        """The model is asked once a step has its results. If some never come, its next turn shows that it was asked."""
        structure = self.structure
        if not (structure.awaits_the_model or structure.begins_a_turn(following)):
            return
        if self._first_page:
            self._first_page_needed = max(self._first_page_needed, self._first_page.needs(self.scale))
            if self._first_page_needed > budgets.next_step(self.frame.budget):
                self._first_page = None
        if self._needs_a_layout():
            self._page, self._appended_cost, self._is_past_an_anchor = self._laid_out(), self.history_cost, False
            decided_at = structure.head if structure.awaits_the_model else following.position
            state = (self.history_cost, self.scale, self._early_reports)
            self.starts.append(Start(self._page.plan, decided_at, *state, self._first_page is None, []))

    def _take(self, item: Item) -> None:
        structure, page = self.structure, self._page
        anchors, cost, blocks_cost = self._anchors_in(structure), page.cost, page.grouping.cost
        self.recorder.save_before(structure, item)
        structure.note(item, self.frame.branch)
        if structure.is_counted_report(item):
            is_whole = not (page.plan.cut or self._is_past_an_anchor) and item.reading.format == self.frame.format
            if is_whole and etags.read_etag(item.reading.prompt) is None:
                report = UsageReport(item.position, item.reading.input_tokens, cost, has_etag=False)
                self._early_reports = (*self._early_reports[1 - REPORTS_KEPT :], report)
            self.scale = self._scale()
        page.add(item, self.scale)
        if self._first_page and self._first_page is not page:
            self._first_page.add(item, self.scale)
        self.head, self._next_page = item.position, None
        self._appended_cost += page.grouping.cost - blocks_cost
        if self._anchors_in(structure) > anchors:
            # From here on, nothing may depend on how the view came to this point.
            self._is_past_an_anchor, self.scale, self._first_page = True, self._scale(), None

    def _scale(self) -> float:
        return scale_of(self.structure, self._early_reports, self.frame, self._fixed_cost)

    def _fixed_cost(self) -> int:
        frame, structure = self.frame, self.structure
        system = cost_of(system_text(structure, frame))
        return system + divide(Situation(frame, structure, frame.profile.factor, system, structure.head)).cost

    def _anchors_in(self, structure: Structure) -> int:
        return structure.sizes.weights[self.frame.format] // self._spacing

    def _last_anchor(self, head: int) -> int:
        """The position of the item that took the running sum past its last multiple of the spacing, or 0."""
        frame, weight = self.frame, self.recorder.weight_at(head, self.frame.format)
        line = weight // self._spacing * self._spacing
        for item in map(frame.item, frame.branch.lineage.backwards(head if line else 0)):
            weight -= 0 if item.rejected else weight_of(item.reading, frame.branch.parts(item), frame.format)
            if weight < line:
                return item.position
        return 0

    def _reports_before_the_first_cut(self) -> tuple[UsageReport, ...]:
        if not self.structure.sizes.has_reports_without_etag:
            return ()
        first = View(self.frame, self.recorder, 0)
        for _ in first.items_to(self.head):
            if first.starts:
                break
        return first._early_reports

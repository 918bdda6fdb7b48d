"""Which summary a session needs next. The plan follows from the log alone, so a new worker goes on where one stopped.

The session is cut into ranges of whole steps. Every `fan_in` neighbours make a wider range, and so on upwards.
"""

from collections.abc import Iterator
from typing import NamedTuple

from keepline.pipeline.session.log import Lineage, SessionLog
from keepline.pipeline.session.summary import still_holds, summarised_range
from keepline.schemas.records import Item
from keepline.schemas.refs import Ref

# A range is cut here even inside a step.
MAX_RANGE_EVENTS = 200


class SummaryRange(NamedTuple):
    first: int
    last: int

    @property
    def ref(self) -> Ref:
        return Ref(self.first, self.last, is_range=True)


class SourceSummary(NamedTuple):
    """A summary that goes into a wider one."""

    span: SummaryRange
    position: int


class SummaryJob(NamedTuple):
    span: SummaryRange
    # The session's head when the job was planned.
    at: int
    # Empty for a summary of the events themselves.
    sources: tuple[SourceSummary, ...] = ()


def is_told(item: Item) -> bool:
    """Whether a summary should cover the item.

    System text stays in the prompt anyway, and events such as summaries and pins tell of no new work.
    """
    return not item.rejected and bool(item.reading.parts) and item.reading.role != "system"


class SummaryPlan:
    """One session's ranges, and the summaries that it has. Between edits, `advance` reads each event once."""

    def __init__(self, range_tokens: int, fan_in: int) -> None:
        self._range_tokens = range_tokens
        self._fan_in = fan_in
        self._begin(Lineage([], 0))

    def _begin(self, lineage: Lineage) -> None:
        self._lineage = lineage
        self._head = 0
        self._leaves: list[SummaryRange] = []
        self._open_first = 1
        self._open_tokens = self._open_events = 0
        self._in_turn = False
        # The position of each range's summary; 0 for a range that is to have none.
        self._done: dict[SummaryRange, int] = {}
        # For each level of width, how many ranges from the start are known to be done.
        self._passed: dict[int, int] = {}

    @property
    def size(self) -> int:
        return len(self._leaves) + len(self._done)

    @property
    def last_edit(self) -> int:
        return self._lineage.last_edit

    def advance(self, log: SessionLog, head: int) -> None:
        lineage = Lineage(log.edits(), head)
        if lineage.last_edit != self._lineage.last_edit or head < self._head:
            self._begin(lineage)
        self._lineage = lineage
        # Retracted events still count towards a range's size, so that a retraction does not move the bounds of later
        # ranges.
        for first, last in lineage.spans:
            for item in log.items(max(first, self._head + 1), last):
                if is_told(item) and not item.replaces:
                    self._add(item)
                elif item.reading.kind == "summary" and not item.rejected:
                    self._note_summary(log, item)
        self._head = head

    def next_job(self) -> SummaryJob | None:
        """The widest range that is ready, or else the oldest."""
        for level in reversed(list(self._levels())):
            while (number := self._passed.get(level, 0)) < len(self._leaves) // self._fan_in**level:
                span = self._span(level, number)
                if span not in self._done:
                    if level and any(child not in self._done for child in self._children(level, number)):
                        break
                    return self._job(level, number)
                self._passed[level] = number + 1
        return None

    def pass_over(self, job: SummaryJob) -> None:
        """Do without this summary. The work log still lists the range."""
        self._done.setdefault(job.span, 0)

    def _add(self, item: Item) -> None:
        role = item.reading.role
        is_reply = role == "user" and all(part.kind != "result" for part in item.reading.parts)
        starts_step = is_reply or (role == "assistant" and not self._in_turn)
        if (starts_step and self._open_tokens >= self._range_tokens) or self._open_events >= MAX_RANGE_EVENTS:
            self._leaves.append(SummaryRange(self._open_first, item.position - 1))
            self._open_first, self._open_tokens, self._open_events = item.position, 0, 0
        self._open_tokens += item.tokens
        self._open_events += 1
        self._in_turn = self._in_turn if role is None else role == "assistant"

    def _note_summary(self, log: SessionLog, item: Item) -> None:
        if still_holds(log, item, self._lineage):
            ref = summarised_range(item)
            # Whoever retracts a summary does not want it written again.
            self._done[SummaryRange(ref.first, ref.last)] = 0 if self._lineage.hides(item.position) else item.position

    def _levels(self) -> Iterator[int]:
        level = 0
        while self._fan_in**level <= len(self._leaves):
            yield level
            level += 1

    def _span(self, level: int, number: int) -> SummaryRange:
        width = self._fan_in**level
        return SummaryRange(self._leaves[number * width].first, self._leaves[(number + 1) * width - 1].last)

    def _children(self, level: int, number: int) -> list[SummaryRange]:
        return [self._span(level - 1, number * self._fan_in + offset) for offset in range(self._fan_in)]

    def _job(self, level: int, number: int) -> SummaryJob:
        children = self._children(level, number) if level else []
        return SummaryJob(
            self._span(level, number), self._head, tuple(SourceSummary(one, self._done[one]) for one in children)
        )

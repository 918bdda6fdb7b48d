"""What a page keeps of a session's items and timeline. It is bounded, however long the session is."""

from collections import deque
from collections.abc import Iterable

from keepline.schemas.inspection import Moment, Placement

MOST_SHOWN, MOST_FOLDED = 3000, 1000
_COLUMNS = 500


class Gathered:
    def __init__(self, head: int) -> None:
        self.head = head
        self.parts = 0
        # The position of the newest moment.
        self.reached = 0
        self._shown: deque[tuple[int, Placement]] = deque(maxlen=MOST_SHOWN)
        self._folded: deque[tuple[int, Placement]] = deque(maxlen=MOST_FOLDED)
        # For each column of the chart, its moments with the smallest and the largest prompt, and its last.
        self._columns: dict[int, tuple[Moment, Moment, Moment]] = {}
        self._evictions: dict[int, Moment] = {}
        # How many evictions there were, and the position of the latest.
        self.evicted = self._evicted_at = 0
        self._width = head // _COLUMNS + 1

    def add_items(self, items: Iterable[Placement]) -> None:
        for item in items:
            self.parts += 1
            (self._folded if item.level == "folded" else self._shown).append((self.parts, item))

    def add_moments(self, moments: Iterable[Moment]) -> None:
        for moment in moments:
            self._place(moment)
            if moment.evicted_at > self._evicted_at:
                self._evictions[moment.position // self._width] = moment
                self.evicted, self._evicted_at = self.evicted + 1, moment.evicted_at
            self.reached = moment.position

    def grow_to(self, head: int) -> None:
        """For a session that goes on. Once it has twice the columns, they are made wider."""
        self.head = max(self.head, head)
        if head > 2 * _COLUMNS * self._width:
            moments, self._width, self._columns = self.moments, head // _COLUMNS + 1, {}
            self._evictions = {moment.position // self._width: moment for moment in self.evictions}
            for moment in moments:
                self._place(moment)

    def _place(self, moment: Moment) -> None:
        column = moment.position // self._width
        low, high, _ = self._columns.get(column, (moment, moment, moment))
        low = moment if moment.prompt_tokens < low.prompt_tokens else low
        high = moment if moment.prompt_tokens > high.prompt_tokens else high
        self._columns[column] = (low, high, moment)

    @property
    def items(self) -> list[Placement]:
        """The newest of those in the prompt and of those that are folded, in the session's order."""
        return [item for _, item in sorted([*self._shown, *self._folded], key=lambda pair: pair[0])]

    @property
    def moments(self) -> list[Moment]:
        return sorted({each for column in self._columns.values() for each in column}, key=lambda each: each.position)

    @property
    def evictions(self) -> list[Moment]:
        """The moment after an eviction: the last one in each column."""
        return list(self._evictions.values())

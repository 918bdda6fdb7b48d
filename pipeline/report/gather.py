"""What a report keeps of a session's pages. It is bounded, however long the session is."""

from collections import deque
from collections.abc import Iterable

from keepline.schemas.weights import Moment
from keepline.schemas.wire import Placement

MOST_SHOWN, MOST_FOLDED = 3000, 1000
_COLUMNS = 500


class Gathered:
    def __init__(self, head: int) -> None:
        self.head = head
        self.parts = 0
        self._shown: deque[tuple[int, Placement]] = deque(maxlen=MOST_SHOWN)
        self._folded: deque[tuple[int, Placement]] = deque(maxlen=MOST_FOLDED)
        # For each column of the chart, its moments with the smallest and the largest prompt, and its last.
        self._columns: dict[int, tuple[Moment, Moment, Moment]] = {}
        self._evictions: dict[int, Moment] = {}
        self._evicted = 0

    def add_items(self, items: Iterable[Placement]) -> None:
        for item in items:
            self.parts += 1
            (self._folded if item.level == "folded" else self._shown).append((self.parts, item))

    def add_moments(self, moments: Iterable[Moment]) -> None:
        for moment in moments:
            column = moment.position * _COLUMNS // (self.head + 1)
            low, high, _ = self._columns.get(column, (moment, moment, moment))
            low = moment if moment.prompt_tokens < low.prompt_tokens else low
            high = moment if moment.prompt_tokens > high.prompt_tokens else high
            self._columns[column] = (low, high, moment)
            if moment.evictions > self._evicted:
                self._evictions[column], self._evicted = moment, moment.evictions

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

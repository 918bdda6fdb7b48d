"""The geometry of the chart of history and prompt size. The prompt gets a second panel, as history soon dwarfs it."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from keepline.schemas.inspection import Moment

_LEFT, _RIGHT = 48, 1108


class Panel(NamedTuple):
    top: int
    bottom: int
    most: int
    head: int

    def x(self, position: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (position - 1) / max(self.head - 1, 1)

    def y(self, tokens: int) -> float:
        return self.bottom - (self.bottom - self.top) * tokens / max(self.most, 1)

    def points(self, moments: Sequence[Moment], field: str) -> str:
        return " ".join(f"{self.x(each.position):.1f},{self.y(getattr(each, field)):.1f}" for each in moments)

    def grid(self) -> list[tuple[float, str]]:
        return [(self.y(tokens), _short(tokens)) for tokens in _ticks(self.most, 4)]

    def refs(self) -> list[int]:
        return list(dict.fromkeys(max(tick, 1) for tick in _ticks(self.head, 10)))


class Chart(NamedTuple):
    whole: Panel
    close: Panel
    moments: Sequence[Moment]
    evictions: Sequence[Moment]
    budget: int


def chart(moments: Sequence[Moment], evictions: Sequence[Moment], head: int, budget: int, height: int = 120) -> Chart:
    largest = max((each.prompt_tokens for each in moments), default=0)
    whole = Panel(10, 10 + height, max([largest, *(each.history_tokens for each in moments)]), head)
    # A budget far above the prompt would flatten it.
    shown = budget if budget <= 4 * largest else 0
    return Chart(whole, Panel(45 + height, 60 + 2 * height, max(shown, largest), head), moments, evictions, shown)


def _ticks(most: int, at_most: int) -> range:
    steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    return range(0, most + 1, next(step for step in steps if most <= step * at_most))


def _short(tokens: int) -> str:
    return f"{tokens / 1e6:g}M" if tokens >= 1e6 else f"{tokens / 1e3:g}k" if tokens >= 1e3 else str(tokens)

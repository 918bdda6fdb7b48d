"""History and prompt size over a session, as SVG. The prompt gets a second panel, since history soon dwarfs it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count

from keepline.pipeline.report.markup import Markup, tag
from keepline.schemas.weights import Moment

_WIDTH, _HEIGHT, _LEFT, _RIGHT = 1120, 330, 48, 1108


class _Panel:
    def __init__(self, top: int, bottom: int, most: int, head: int) -> None:
        self.top, self.bottom, self._most, self._head = top, bottom, max(most, 1), head

    def x(self, position: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (position - 1) / max(self._head - 1, 1)

    def y(self, tokens: int) -> float:
        return self.bottom - (self.bottom - self.top) * tokens / self._most

    def grid(self) -> Iterator[Markup]:
        for tokens in _ticks(self._most, 4):
            y = self.y(tokens)
            yield tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="grid")
            yield tag("text", _short(tokens), x=_LEFT - 8, y=y + 4, text_anchor="end")

    def series(self, moments: Sequence[Moment], tokens: Callable[[Moment], int], name: str) -> Iterator[Markup]:
        if moments:
            line = " ".join(f"{self.x(each.position):.1f},{self.y(tokens(each)):.1f}" for each in moments)
            base = [f"{self.x(each.position):.1f},{self.bottom}" for each in (moments[-1], moments[0])]
            yield tag("polygon", points=" ".join([line, *base]), class_=f"area {name}")
            yield tag("polyline", points=line, class_=f"line {name}")


def chart(moments: Sequence[Moment], evictions: Sequence[Moment], head: int, budget: int) -> list[Markup]:
    largest = max((each.prompt_tokens for each in moments), default=0)
    whole = _Panel(10, 130, max([largest, *(each.history_tokens for each in moments)]), head)
    # A budget far above the prompt would flatten it.
    shows_budget = budget <= 4 * largest
    close = _Panel(165, 300, max(budget * shows_budget, largest), head)
    drawn = [
        *whole.grid(),
        *whole.series(moments, lambda each: each.history_tokens, "history"),
        *whole.series(moments, lambda each: each.prompt_tokens, "prompt"),
        *close.grid(),
        *close.series(moments, lambda each: each.prompt_tokens, "prompt"),
    ]
    if shows_budget:
        y = close.y(budget)
        drawn.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="budget"))
        drawn.append(tag("text", f"budget {budget:,}", x=_LEFT + 4, y=y - 6))
    for each in evictions:
        hint = tag(
            "title", f"eviction {each.evictions:,}, at ref {each.position}: down to {each.prompt_tokens:,} tokens"
        )
        drawn.append(
            tag("circle", hint, cx=close.x(each.position), cy=close.y(each.prompt_tokens), r=4, class_="eviction")
        )
    for position in dict.fromkeys(max(tick, 1) for tick in _ticks(head, 10)):
        drawn.append(tag("text", f"ref {position}", x=close.x(position), y=close.bottom + 20, text_anchor="middle"))
    keys = [tag("li", tag("i", class_=name), name) for name in ("history", "prompt", "eviction")]
    picture = tag(
        "svg", drawn, viewBox=f"0 0 {_WIDTH + 24} {_HEIGHT}", role="img", aria_label="Tokens after each event"
    )
    return [picture, tag("ul", keys, class_="legend")]


def _ticks(most: int, at_most: int) -> range:
    steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    return range(0, most + 1, next(step for step in steps if most <= step * at_most))


def _short(tokens: int) -> str:
    return f"{tokens / 1e6:g}M" if tokens >= 1e6 else f"{tokens / 1e3:g}k" if tokens >= 1e3 else str(tokens)

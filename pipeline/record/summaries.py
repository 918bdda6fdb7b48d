"""Which of a model's summaries the record remembers, and which the work log shows."""

from collections.abc import Callable, Iterable

import msgspec

MAX_SUMMARIES = 64
_HEADING = "Summaries by a model, which may be wrong:"
_HEADING_TOKENS = 12
# A summary cut to less than this says nothing.
_SHORTEST = 40

Count = Callable[[str], int]
Cut = Callable[[str, int], str]


class Summary(msgspec.Struct, frozen=True, array_like=True, gc=False):
    first: int
    last: int
    position: int
    text: str

    def covers(self, other: "Summary") -> bool:
        return self.first <= other.first and other.last <= self.last


def bounded(summaries: Iterable[Summary]) -> list[Summary]:
    """The latest for each range. Past the bound, the oldest of those that a wider one covers go first."""
    latest = list({(one.first, one.last): one for one in summaries}.values())
    if len(latest) <= MAX_SUMMARIES:
        return latest
    widest = set(_widest(latest))
    return sorted(latest, key=lambda one: (one in widest, one.last, one.first))[-MAX_SUMMARIES:]


def summary_lines(summaries: list[Summary], room: int, count: Count, cut: Cut) -> list[str]:
    """The widest first, since they cover most for their cost. Spare room shows the newest in more detail."""
    room -= _HEADING_TOKENS
    shown = _widest(summaries)[-(room // _SHORTEST) :] if room >= _SHORTEST else []
    costs = {one: count(_line(one)) + 1 for one in summaries}
    while finer := _finer(shown, summaries, costs, room):
        shown = finer
    lines = {}
    for done, one in enumerate(sorted(shown, key=costs.__getitem__)):
        share = room // (len(shown) - done)
        lines[one] = _line(one) if costs[one] <= share else cut(_line(one), share - 3) + "…"
        room -= min(costs[one], share)
    return [_HEADING, *(lines[one] for one in shown)] if shown else []


def _finer(shown: list[Summary], summaries: list[Summary], costs: dict[Summary, int], room: int) -> list[Summary]:
    """`shown`, with its newest summary that can be replaced by its parts so replaced; or nothing."""
    spare = room - sum(costs[one] for one in shown)
    for at, wide in reversed(list(enumerate(shown))):
        parts = _widest([one for one in summaries if one != wide and wide.covers(one)])
        if _reach_across(parts, wide) and sum(costs[one] for one in parts) - costs[wide] <= spare:
            return [*shown[:at], *parts, *shown[at + 1 :]]
    return []


def _reach_across(parts: list[Summary], wide: Summary) -> bool:
    reached = wide.first - 1
    for part in parts:
        if part.first > reached + 1:
            return False
        reached = part.last
    return reached == wide.last


def _widest(summaries: list[Summary]) -> list[Summary]:
    """Those that lie inside no other, oldest first."""
    widest: list[Summary] = []
    for one in sorted(summaries, key=lambda one: (one.first, -one.last)):
        if not widest or one.last > widest[-1].last:
            widest.append(one)
    return widest


def _line(summary: Summary) -> str:
    return f"{summary.first}-{summary.last} (ref {summary.position}): {' '.join(summary.text.split())}"

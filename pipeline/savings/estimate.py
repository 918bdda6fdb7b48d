"""Estimates what a recorded conversation's model calls would have used with keepline's prompts.

A log gives each prompt's real size, but not all of its text: the host's system prompt and tools are usually missing,
and the model's tokenizer may not be public. So the log is first fitted with a line, real tokens = start-up + rate x
counted tokens, and keepline's prompts are put through the same line. Whether the provider's cache was warm at each call
is also taken from the log.

Until a prompt first passes the budget, the gateway sends each request as it came, and the log needs no estimate.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from keepline.schemas.usage import Usage

# A prompt this much smaller than the one before shows that the host has compacted its history.
_COMPACTED = 0.9
# A call that read less than this share of the prompt before it found the cache cold.
_WARM = 0.9
# With less growth than this, a host's small additions would decide the rate.
_LEAST_GROWTH = 2000
_RATES = (0.5, 4.0)


class LoggedCall(NamedTuple):
    usage: Usage
    # The counted tokens of the history before it.
    history: int


class ReplayedPrompt(NamedTuple):
    """keepline's prompt for one call, in counted tokens."""

    tokens: int
    # How many of them a warm cache would have held.
    reusable: int


class Fit(NamedTuple):
    # The real tokens of every prompt that are not in the log's text.
    startup: int
    # Real tokens for each counted one.
    rate: float

    def real(self, counted: int) -> int:
        return self.startup + round(self.rate * counted)


def fit(calls: Sequence[LoggedCall], usual_rate: float) -> Fit:
    """`usual_rate` is the model's, and serves where the log is too short to show its own."""
    steps = [(before, call) for before, call in pairwise(calls) if not _has_compacted(before.usage, call.usage)]
    counted = sum(call.history - before.history for before, call in steps)
    real = sum(call.usage.prompt - before.usage.prompt for before, call in steps)
    rate = real / counted if counted >= _LEAST_GROWTH else usual_rate
    first = calls[0]
    rate = max(min(rate, first.usage.prompt / max(first.history, 1), _RATES[1]), _RATES[0])
    return Fit(max(first.usage.prompt - round(rate * first.history), 0), rate)


def calls_that_fit(calls: Sequence[LoggedCall], budget: int) -> int:
    """How many calls come before the first whose prompt was over the budget."""
    return next((number for number, call in enumerate(calls) if call.usage.prompt > budget), len(calls))


def with_keepline(calls: Sequence[LoggedCall], prompts: Sequence[ReplayedPrompt], line: Fit) -> Iterator[Usage]:
    """The usage of each call with keepline. The model is taken to give the same replies.

    `prompts` are keepline's for the last calls. Those before them were sent as they came.
    """
    total = sum((call.usage for call in calls), Usage())
    first = len(calls) - len(prompts)
    yield from (call.usage for call in calls[:first])
    before = None
    for (paid, _), prompt in zip(calls[first:], prompts, strict=True):
        # A cached prefix starts with the tools, so nothing is read at the call in which keepline's first appear.
        read = 0 if before is None else _cache_read(line.real(prompt.reusable), before, paid)
        yield _by_kind(line.real(prompt.tokens) - read, read, paid, total)
        before = paid


def _has_compacted(before: Usage, now: Usage) -> bool:
    return now.prompt < _COMPACTED * before.prompt


def _cache_read(reusable: int, before: Usage, paid: Usage) -> int:
    if _has_compacted(before, paid):
        # The host's own prompt is new, but any read at all shows that the cache had not expired.
        return reusable if paid.cache_read else 0
    if before.prompt and paid.cache_read >= _WARM * before.prompt:
        # Any part of the host's last prompt that missed the cache would have missed it with keepline too.
        return max(reusable - max(before.prompt - paid.cache_read, 0), 0)
    return min(reusable, paid.cache_read)


def _by_kind(fresh: int, read: int, paid: Usage, total: Usage) -> Usage:
    """Tokens that are not read from the cache are written to it if the host's were, and for as long."""
    if not total.written:
        return Usage(input=fresh, cache_read=read, output=paid.output)
    plain = min(paid.input, fresh)
    written, habit = fresh - plain, paid if paid.written else total
    for_an_hour = written * habit.cache_write_1h // habit.written
    for_12_hours = written * habit.cache_write_12h // habit.written
    briefly = written - for_an_hour - for_12_hours
    return Usage(plain, read, briefly, for_an_hour, paid.output, cache_write_12h=for_12_hours)

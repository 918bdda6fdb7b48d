"""Estimates what a recorded conversation's model calls would have used with keepline's prompts.

A log gives each prompt's real size, but not all of its text: the host's system prompt and tools are usually missing,
and the model's tokenizer may not be public. So the log is first fitted with a line, real tokens = start-up + rate x
counted tokens, and keepline's prompts are put through the same line. Whether the provider's cache was warm at each call
is also taken from the log.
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


class Replayed(NamedTuple):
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


def with_keepline(calls: Sequence[LoggedCall], prompts: Sequence[Replayed], line: Fit) -> Iterator[Usage]:
    """The usage of each call, had it been sent keepline's prompt. The model is taken to give the same replies."""
    total = sum((call.usage for call in calls), Usage())
    before, is_same_history = Usage(), True
    for (paid, history), prompt in zip(calls, prompts, strict=True):
        is_same_history = is_same_history and prompt.tokens >= history and not _has_compacted(before, paid)
        if is_same_history:
            # Neither side has left anything out yet, so the log is exact. keepline only adds its own tools.
            added = round(line.rate * (prompt.tokens - history))
            size, read = paid.prompt + added, paid.cache_read + added * bool(before.prompt and paid.cache_read)
        else:
            size = line.real(prompt.tokens)
            read = _cache_read(line.real(prompt.reusable), before, paid)
        yield _by_kind(size - read, read, paid, total)
        before = paid


def _has_compacted(before: Usage, now: Usage) -> bool:
    return now.prompt < _COMPACTED * before.prompt


def _cache_read(reusable: int, before: Usage, paid: Usage) -> int:
    if _has_compacted(before, paid):
        # The host's own prompt is new, but any read at all shows that the cache had not expired.
        return reusable if paid.cache_read else 0
    if before.prompt and paid.cache_read >= _WARM * before.prompt:
        # What the host failed to read of its last prompt, keepline would have failed to read too.
        return max(reusable - max(before.prompt - paid.cache_read, 0), 0)
    return min(reusable, paid.cache_read)


def _by_kind(fresh: int, read: int, paid: Usage, total: Usage) -> Usage:
    """Tokens that are not read from the cache are written to it if the host's were, and for as long."""
    if not (total.cache_write or total.cache_write_1h):
        return Usage(input=fresh, cache_read=read, output=paid.output)
    plain = min(paid.input, fresh)
    habit = paid if paid.cache_write or paid.cache_write_1h else total
    for_an_hour = (fresh - plain) * habit.cache_write_1h // (habit.cache_write + habit.cache_write_1h)
    return Usage(plain, read, fresh - plain - for_an_hour, for_an_hour, paid.output)

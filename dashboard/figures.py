"""Figures as people read them, on a page or in a terminal. What is not known is a question mark."""

import time
from datetime import UTC, datetime

from keepline.ops.attendance import how_long_ago
from keepline.pipeline.queries.fleet import Row

UNKNOWN = "?"


def number(value: int | None) -> str:
    return UNKNOWN if value is None else f"{value:,}"


def short(value: int | None) -> str:
    if value is None or value < 10_000:
        return number(value)
    size, unit = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if value >= pair[0] * 0.9995)
    return f"{value / size:,.0f}{unit}" if value >= 100 * size else f"{value / size:.3g}{unit}"


def counted(value: int | None, noun: str) -> str:
    """Such as "1 step" and "2 steps"."""
    return f"{number(value)} {noun}{'' if value == 1 else 's'}"


def percent(fraction: float | None) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.0%}"


def dollars(cost: float | None, places: int = 2) -> str:
    return UNKNOWN if cost is None else f"${cost:,.{4 if 0 < cost < 0.01 else places}f}"


def cost(row: Row) -> str:
    """A plus sign says that some steps could not be priced."""
    if row.cost is not None and row.unpriced_steps > 0:
        return f"{dollars(row.cost)}+"
    return dollars(row.cost)


def cache_remark(row: Row) -> str:
    """What a row's rate of cache hits is a rate of. Some usage does not say how much was read from the cache."""
    if row.usage is None or row.cache_hit_rate is None:
        return "no cache usage was reported"
    if not (unknown := row.usage.cache_unknown):
        return f"{short(row.usage.cache_read)} prompt tokens read from the cache"
    known = row.usage.prompt - unknown
    return f"covers only {short(known)} prompt tokens; no cache usage was reported for {short(unknown)} more"


def ago(time_ms: int | None) -> str:
    return how_long_ago(time.time() - time_ms / 1000) if time_ms else UNKNOWN


def moment(time_ms: int | None) -> str:
    return f"{datetime.fromtimestamp(time_ms / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC" if time_ms else "time unknown"

"""Figures as people read them, on a page or in a terminal. What is not known is a question mark."""

import time
from datetime import UTC, datetime

from keepline.pipeline.queries.fleet import Row

UNKNOWN = "?"
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))


def number(value: int | None) -> str:
    return UNKNOWN if value is None else f"{value:,}"


def short(value: int | None) -> str:
    if value is None or value < 10_000:
        return number(value)
    size, unit = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if value >= pair[0] * 0.9995)
    return f"{value / size:,.0f}{unit}" if value >= 100 * size else f"{value / size:.3g}{unit}"


def percent(fraction: float | None) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.0%}"


def dollars(cost: float | None, places: int = 2) -> str:
    return UNKNOWN if cost is None else f"${cost:,.{4 if 0 < cost < 0.01 else places}f}"


def cost(row: Row) -> str:
    """A plus sign says that some steps could not be priced."""
    if row.cost is not None and row.unpriced_steps > 0:
        return f"{dollars(row.cost)}+"
    return dollars(row.cost)


def ago(time_ms: int | None) -> str:
    if not time_ms:
        return UNKNOWN
    seconds = time.time() - time_ms / 1000
    return next((f"{seconds // size:,.0f} {unit} ago" for unit, size in _UNITS if seconds >= size), "just now")


def moment(time_ms: int | None) -> str:
    return f"{datetime.fromtimestamp(time_ms / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC" if time_ms else "time unknown"

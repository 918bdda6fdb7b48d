"""The times that logs give: RFC 3339 text, or a number since 1970."""

from datetime import datetime

# The years 2001 to 2286, in milliseconds. Within them, a number's size shows whether it counts seconds or a smaller
# unit.
_EARLIEST, _LATEST = 10**12, 10**13


def milliseconds(value: object) -> int | None:
    """None if the value is not a time, or has no time zone and so is ambiguous."""
    try:
        if isinstance(value, str) and not value.replace(".", "", 1).isdecimal():
            moment = datetime.fromisoformat(value)
            value = moment.timestamp() if moment.tzinfo else None
        number = float(value) if isinstance(value, str | int | float) else 0
    except (ValueError, OverflowError):
        return None
    scaled = (number * scale for scale in (1e3, 1, 1e-3, 1e-6))
    return next((round(each) for each in scaled if _EARLIEST <= each < _LATEST), None)

"""Lengths of time, as an operator writes them."""

import re

from keepline.schemas.errors import bad_request, quoted

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([smhd])")


def read_duration(text: str) -> float:
    """In seconds."""
    if not (match := _DURATION.fullmatch(text)):
        raise bad_request(f"{quoted(text)} is not a length of time; write a number and s, m, h or d, such as 30d")
    return float(match[1]) * _SECONDS[match[2]]

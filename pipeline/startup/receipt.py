"""The first line of a load's result. It is all that the fold reads to know what was loaded."""

import re
from typing import NamedTuple

_RECEIPT = re.compile(r"\[keepline loaded(?: tools: ([\w, -]+?))?(?:;? skills: (\d+))?\]", re.ASCII)
# A host may put a few words or a JSON wrapper before a tool's text.
_STARTS_WITHIN = 200
_LONGEST = 4000


class Receipt(NamedTuple):
    tools: list[str]
    skills: int

    def __str__(self) -> str:
        told = [f" tools: {', '.join(self.tools)}"] * bool(self.tools) + [f" skills: {self.skills}"] * bool(self.skills)
        return f"[keepline loaded{';'.join(told) or ' nothing'}]"


def read_receipt(result: str) -> Receipt:
    start = result.find("[keepline loaded", 0, _STARTS_WITHIN)
    match = _RECEIPT.match(result, start, start + _LONGEST) if start >= 0 else None
    if match is None:
        return Receipt([], 0)
    return Receipt(match[1].split(", ") if match[1] else [], int((match[2] or "0")[:6]))

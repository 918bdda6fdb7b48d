"""The line that opens a result of `keepline_load_tools`. The record reads it to learn which tools were loaded."""

import re
from typing import NamedTuple

_LINE = re.compile(r"\[keepline loaded(?: tools: ([\w, -]+?))?(?:;? skills: (\d+))?\]", re.ASCII)
# A host may put a few words or a JSON wrapper before a tool's text.
_STARTS_WITHIN = 200
_LONGEST = 4000


class LoadedLine(NamedTuple):
    tools: list[str]
    skills: int

    def __str__(self) -> str:
        facts = (("tools", ", ".join(self.tools)), ("skills", self.skills))
        told = [f" {name}: {value}" for name, value in facts if value]
        return f"[keepline loaded{';'.join(told) or ' nothing'}]"


def read_loaded_line(result: str) -> LoadedLine:
    start = result.find("[keepline loaded", 0, _STARTS_WITHIN)
    match = _LINE.match(result, start, start + _LONGEST) if start >= 0 else None
    if match is None:
        return LoadedLine([], 0)
    return LoadedLine(match[1].split(", ") if match[1] else [], int((match[2] or "0")[:6]))

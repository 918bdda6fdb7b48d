"""The text that a recorded edit must find in its file. New text needs no earlier sight, and so is left out."""

import re
from collections.abc import Iterator

from keepline.pipeline.scoring.content import argument_values, parsed_arguments

_OLD_KEY = re.compile(r"old_?(?:str|string|text)?|search", re.IGNORECASE)
_SEARCH_BLOCK = re.compile(r"^[<-]{3,} SEARCH>?\n(.*?)^={3,}$", re.MULTILINE | re.DOTALL)
# A hunk runs on for as long as its lines start with a diff's marks.
_HUNK = re.compile(r"^(?:@@|\*\*\* Update File: ).*\n((?:[ +-].*\n?|\n)*)", re.MULTILINE)


def old_text(arguments: str) -> str:
    """What a replacement names as old, and the context and removed lines of a patch."""
    found = list(_old_values(parsed_arguments(arguments)))
    if not found:
        written = "\n".join(argument_values(arguments))
        found = _SEARCH_BLOCK.findall(written)
        found += [line for hunk in _HUNK.findall(written) for line in hunk.split("\n") if not line.startswith("+")]
    return "\n".join(found)


def _old_values(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (inner for key, inner in value.items() if isinstance(inner, str) and _OLD_KEY.fullmatch(key))
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _old_values(inner)

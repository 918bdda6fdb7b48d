"""Text as a person would see it, without the codes that were meant for a terminal or a JSON parser."""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache

_TERMINAL_CODE = re.compile(
    # Colours and cursor movements; window titles and links; character sets and the other short codes.
    r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\)|[ -/]*+[0-~])"
)
# Manual pages print a letter, step back and print it again to make it bold.
_OVERSTRUCK = re.compile(r"[^\n]\x08")
_LONE_RETURN = re.compile(r"(?<!\r)\r++(?!\n)")
_SAMPLE_CHARS = 65_536
_JSON_START = re.compile(r'\s*(?:\[\s*)*(?:\{\s*"|\[\s*")')
# A character beyond the first 65,536 is written as two escapes, which must be read together.
_JSON_ESCAPE = re.compile(r'\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[0-9a-fA-F]{4}|u[0-9a-fA-F]{4}|["\\/bfnrt])')


def plain(text: str) -> str:
    """Without terminal escapes. Each state of a line that was drawn again, like a progress bar, becomes a line."""
    if "\x1b" in text:
        text = _TERMINAL_CODE.sub("", text)
    if "\x08" in text:
        text = _OVERSTRUCK.sub("", text)
    return _LONE_RETURN.sub("\n", text) if "\r" in text else text


def is_escaped(text: str) -> bool:
    """Whether the text is output wrapped in JSON, as many hosts send it.

    A JSON file has more real line breaks than escapes. It must stay exact, since the agent may go on to edit it.
    """
    if not _JSON_START.match(text, 0, 200):
        return False
    start = text[:_SAMPLE_CHARS]
    return sum(map(start.count, ("\\n", "\\r", "\\u"))) > start.count("\n")


def plain_json(text: str) -> str:
    """`plain` for any stretch of JSON, with its escapes undone. The result is for reading, and is no longer JSON."""
    return plain(_JSON_ESCAPE.sub(lambda escape: _decoded(escape[0]), text))


@lru_cache(maxsize=256)
def _decoded(escape: str) -> str:
    return str(json.loads(f'"{escape}"'))


def reader_for(text: str) -> Callable[[str], str]:
    """The function that makes `text`, or any stretch of it, readable."""
    return plain_json if is_escaped(text) else plain


def stretches(text: str, most_chars: int, start: int = 0) -> Iterator[tuple[int, int]]:
    """Cuts the text into stretches, and gives the start and end of each.

    A cut falls at a line's end or a space where it can, so that it does not split an escape.
    """
    while len(text) - start > most_chars:
        middle, end = start + most_chars // 2, start + most_chars
        end = text.rfind("\n", middle, end) + 1 or text.rfind(" ", middle, end) + 1 or end
        yield start, end
        start = end
    yield start, len(text)

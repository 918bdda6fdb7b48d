"""The head, the tail and the error lines of a text that is too long to show."""

import re
from functools import partial

from keepline.pipeline.assemble import wording
from keepline.pipeline.text import tokens
from keepline.pipeline.text.condense import Condensed
from keepline.pipeline.text.vocabularies import Vocabulary
from keepline.schemas.jsontext import well_formed
from keepline.schemas.vocabulary import EXPAND_TOOL

_ERROR_WORD = re.compile(r"Error|ERROR|error[:\[]|Exception|Traceback|FAIL|[Ff]ailed|[Ff]atal|FATAL|panic:|denied")
_SCANNED_CHARS = 2_000_000
_ERROR_LINES = 20
_ERROR_LINE_CHARS = 200
_MARKER_TOKENS = 50
_HEAD_FRACTION = 0.55


def excerpt(text: str, ref: str, allowance: int, vocabulary: Vocabulary) -> str:
    """At most `allowance` tokens. The marker's cursor counts characters, as `expand`'s does."""
    condensed = Condensed(text, partial(_left_out, ref))
    room = allowance - _MARKER_TOKENS
    while room > 0:
        shown = _excerpt(condensed, ref, room, vocabulary)
        over = tokens.count(well_formed(shown), vocabulary) - allowance
        if over <= 0:
            return shown
        room -= over + 4
    return tokens.head(wording.omission(ref, len(text), 0), allowance, vocabulary)


def _left_out(ref: str, what: str, cursor: int) -> str:
    return f'[keepline: {what}; {EXPAND_TOOL} "{ref}" with cursor "{cursor}" has them]'


def _excerpt(condensed: Condensed, ref: str, room: int, vocabulary: Vocabulary) -> str:
    text = condensed.text
    start, used = tokens.rough_end(text[: condensed.head_chars], int(room * _HEAD_FRACTION), vocabulary, last=False)
    head = start[: start.rfind("\n", len(start) * 3 // 4) + 1 or len(start)]
    errors = tokens.head("\n".join(_error_lines(text, len(head))), room // 6, vocabulary)
    used += tokens.count(well_formed(errors), vocabulary) - tokens.count(well_formed(start[len(head) :]), vocabulary)
    left = room - used
    earliest = max(len(head), len(text) - min(200 * left, condensed.tail_chars))
    tail, _ = tokens.rough_end(text[earliest:], left, vocabulary, last=True)
    if len(head) + len(tail) == len(text):
        return text
    tail = tail[tail.find("\n", 0, len(tail) // 4) + 1 :]
    errors = "\n".join(line for line in errors.split("\n") if line not in tail)
    cursor = condensed.original_offset(len(head))
    middle = wording.omission(ref, condensed.original_offset(len(text) - len(tail)) - cursor, cursor)
    if errors:
        middle += f"\n[error lines from that part]\n{errors}\n[…]"
    return f"{head.removesuffix(chr(10))}\n{middle}\n{tail}"


def _error_lines(text: str, start: int) -> list[str]:
    lines: dict[str, None] = {}
    end = min(len(text), start + _SCANNED_CHARS)
    for _ in range(50 * _ERROR_LINES):
        match = _ERROR_WORD.search(text, start, end)
        if match is None or len(lines) == _ERROR_LINES:
            break
        earliest = max(start, match.start() - _ERROR_LINE_CHARS // 2)
        first = text.rfind("\n", earliest, match.start()) + 1 or earliest
        line = text[first : first + _ERROR_LINE_CHARS].partition("\n")[0]
        lines[line.strip()] = None
        start = max(first + len(line), match.end())
    return list(lines)

"""Cutting the whole sentences or lines around a match out of a text."""

import re

CUT = "[…]"
# A snippet takes as many sentences as fit in the first length. To finish the one that has the match, it may go on to
# the second. The match starts within the third.
_USUAL_CHARS, _MOST_CHARS, _MOST_LEAD = 300, 460, 160
# Of a sentence that starts further back, this much is shown before the match.
_LEAD = 60
_LONGEST_MATCH = 280
# The dot after a number or a single letter is more often that of a list or an abbreviation.
_END = re.compile(r"""\n|(?:(?<!\b\w)(?<!\b\d\d)\.|[!?…؟।])["'”’)*]*[ \t]|[。！？][」』”）]?""")
_SPACE = re.compile(r"\s")


def snippet_at(text: str, at: int, length: int, more_before: bool, more_after: bool) -> tuple[str, int]:
    """On one line, with `CUT` where text is left out. Also returns the offset at which it starts."""
    matched = at + min(length, _LONGEST_MATCH)
    if len(text) <= _USUAL_CHARS and not more_before and not more_after:
        start, end = 0, len(text)
    else:
        start = _start(text, at, more_before)
        end = _end(text, start, matched, more_after)
    opening = [CUT] if more_before or text[:start].strip() else []
    ending = [CUT] if more_after or text[end:].strip() else []
    return " ".join([*opening, *text[start:end].split(), *ending]), start


def _start(text: str, at: int, more_before: bool) -> int:
    earliest = max(at - _MOST_LEAD, 0)
    starts = [0] if not earliest and not more_before else []
    starts += [found.end() for found in _END.finditer(text, earliest, at)]
    if starts:
        return next((start for start in starts if at - start <= _LEAD), starts[-1])
    start = max(at - _LEAD, 0)
    return space.end() if (space := _SPACE.search(text, start, at)) else start


def _end(text: str, start: int, matched: int, more_after: bool) -> int:
    usual, latest = max(start + _USUAL_CHARS, matched), max(start + _MOST_CHARS, matched + _LEAD)
    ends = [found.end() for found in _END.finditer(text, max(matched - 1, 0), latest)]
    ends += [len(text)] if len(text) <= latest and not more_after else []
    if ends:
        return next((end for end in reversed(ends) if end <= usual), ends[0])
    return space.start() if (space := _SPACE.search(text, usual, latest)) else usual

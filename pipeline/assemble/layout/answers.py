"""Which words of a closing answer its outcome shows."""

import re
from itertools import islice
from typing import NamedTuple

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.text import tokens
from keepline.pipeline.text.vocabularies import Vocabulary

# The path says no more than the link's own text, and would take most of an outcome.
_LINK_TO_A_FILE = re.compile(r"\[([^\]\n]{1,200})\]\(/[^)\s]{1,400}\)")
_RULED_LINE = re.compile(r"^[-|:=* \t]{3,}$", re.MULTILINE)
_LINE_BREAKS = re.compile(r"\n\s*\n([ \t]*)")
# A small number or a single letter that stands alone, as in "option 2" or "do (b)".
_LABEL = re.compile(r"(?<![A-Za-z0-9_./'’-])([0-9]{1,2}|[A-Fa-f])(?![A-Za-z0-9_/'’%-]|\.\w)")
# "A" before a word is the English article.
_ARTICLE = re.compile(r"\b[Aa] (?!and\b|or\b)[A-Za-z]")
# What such a label introduces: a line that starts with it, after markup and at most one word, or the words after "(2)".
_LABELLED = re.compile(
    r"""(?mx) (?: ^[#*_|> \t-]{0,12} (?:[^\W\d_]{1,20}[ ]?)?? [(#]?\b ([0-9]{1,2}|[A-Fa-f]) \b[*_]{0,2}[ ]? [.):：|—–(-]
              | (?<=\s) \( ([0-9]{1,2}|[A-Fa-f]) \)[ ] )"""
)
# A heading, or an item of a list that is not inside another.
_POINT = re.compile(r"^(?:#{1,6} |[-*•] |[0-9]{1,2}[.)] |\*\*)", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[^\W\d][.!?])\s|(?<=[。！？])|\n")
_REPLY_START_CHARS = 160
_CHARS_A_TOKEN, _MOST_POINTS = 5, 60


class _Extent(NamedTuple):
    start: int
    end: int


def labels_in(reply: str) -> list[str]:
    """The numbers and letters by which a reply may pick among the things that the answer before it offered."""
    found = _LABEL.findall(_ARTICLE.sub("", reply[:_REPLY_START_CHARS]))
    return list(dict.fromkeys(label.lower() for label in found))[: rules.MOST_CHOICES]


def shown_of(answer: str, length: int, shows_end: bool, choices: list[str], vocabulary: Vocabulary) -> str:
    """The start, what the reply picked, the lead of each point as far as there is room, and the end if that matters."""
    spare = length - rules.OUTCOME_TOKENS
    end_tokens = max(rules.ANSWER_END_TOKENS if shows_end else 0, spare // 4)
    whole_tokens = max(length, rules.OUTCOME_TOKENS + end_tokens)
    if tokens.head(answer, whole_tokens, vocabulary) == answer:
        return answer
    answer = _LINE_BREAKS.sub(r"\n\1", _RULED_LINE.sub("", _LINK_TO_A_FILE.sub(r"\1", answer)))
    if tokens.head(answer, whole_tokens, vocabulary) == answer:
        return answer
    ending, _ = tokens.rough_end(answer, end_tokens, vocabulary, last=True)
    last = _Extent(len(answer) - len(ending) + ending.find(" ", 0, 30) + 1, len(answer))
    first = _from(answer, 0, rules.OUTCOME_TOKENS, vocabulary)
    points, spare = list[_Extent](), spare - end_tokens
    for point in islice(_POINT.finditer(answer, first.end, last.start), _MOST_POINTS if spare > 0 else 0):
        lead = _sentence(answer, point.start(), point.end(), rules.POINT_TOKENS, vocabulary)
        if (cost := tokens.count(answer[lead.start : lead.end], vocabulary) + 2) > spare:
            break
        points.append(lead)
        spare -= cost
    first = _from(answer, 0, rules.OUTCOME_TOKENS + spare, vocabulary) if spare > 0 else first
    return _joined(answer, [first, *points, *_picked(answer, choices, vocabulary), last])


def _from(answer: str, start: int, most: int, vocabulary: Vocabulary) -> _Extent:
    """At most `most` tokens, up to the end of a word."""
    text = tokens.head(answer[start : start + most * _CHARS_A_TOKEN * 2], most, vocabulary)
    if answer[start + len(text) : start + len(text) + 1].strip():
        text = text[: max(text.rfind(" "), text.rfind("\n"), len(text) - 30, 0)] or text
    return _Extent(start, start + len(text))


def _sentence(answer: str, start: int, after_label: int, most: int, vocabulary: Vocabulary) -> _Extent:
    end = _from(answer, start, most, vocabulary).end
    stop = _SENTENCE_END.search(answer, after_label, end)
    return _Extent(start, stop.start() if stop else end)


def _picked(answer: str, labels: list[str], vocabulary: Vocabulary) -> list[_Extent]:
    """An answer's offer is its last list."""
    last = {(one[1] or one[2]).lower(): one for one in _LABELLED.finditer(answer)} if labels else {}
    offers = (last[label] for label in labels if label in last)
    return [_sentence(answer, one.start(), one.end(), rules.CHOICE_TOKENS, vocabulary) for one in offers]


def _joined(answer: str, pieces: list[_Extent]) -> str:
    """In the answer's order, with "…" wherever words are left out."""
    shown, reached = "", 0
    for start, end in sorted(pieces):
        gap = answer[reached:start]
        if gap.strip():
            gap = "…\n" if gap.endswith("\n") else "… "
        shown, reached = shown + gap + answer[max(start, reached) : end], max(end, reached)
    return shown.rstrip()

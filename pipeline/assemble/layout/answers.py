"""Which words of a closing answer its outcome shows."""

import re
from itertools import chain, islice

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.layout.gist import SENTENCE_END, Extent, Gist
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
_REPLY_START_CHARS = 160
_CHARS_A_TOKEN, _MOST_POINTS = 5, 60
# Less than this says nothing of a sentence.
_FEWEST_TOKENS, _SHORTEST_OPENING_CHARS = 20, 30


def labels_in(reply: str) -> list[str]:
    """The numbers and letters by which a reply may pick among the things that the answer before it offered."""
    found = _LABEL.findall(_ARTICLE.sub("", reply[:_REPLY_START_CHARS]))
    return list(dict.fromkeys(label.lower() for label in found))[: rules.MOST_CHOICES]


def shown_of(answer: str, length: int, shows_end: bool, choices: list[str], vocabulary: Vocabulary) -> str:
    """Its gist, what the reply picked, the lead of each point as far as there is room, and the end if that matters."""
    spare = length - rules.OUTCOME_TOKENS
    end_tokens = max(rules.ANSWER_END_TOKENS if shows_end else 0, spare // 4)
    whole_tokens = max(length, rules.OUTCOME_TOKENS + end_tokens)
    if tokens.head(answer, whole_tokens, vocabulary) == answer:
        return answer
    answer = _LINE_BREAKS.sub(r"\n\1", _RULED_LINE.sub("", _LINK_TO_A_FILE.sub(r"\1", answer)))
    if tokens.head(answer, whole_tokens, vocabulary) == answer:
        return answer
    ending, _ = tokens.rough_end(answer, end_tokens, vocabulary, last=True)
    stop = SENTENCE_END.search(ending, 0, len(ending) // 2)
    ending = ending[stop.end() if stop else ending.find(" ", 0, 30) + 1 :].lstrip()
    last = Extent(len(answer) - len(ending), len(answer))
    gist = _gist(answer[: last.start], vocabulary)
    points, spare = list[Extent](), spare - end_tokens
    for point in islice(_POINT.finditer(answer, gist[0].end, last.start), _MOST_POINTS if spare > 0 else 0):
        lead = _sentence(answer, point.start(), point.end(), rules.POINT_TOKENS, vocabulary)
        if any(one.start <= lead.start and lead.end <= one.end for one in gist):
            continue
        if (cost := tokens.count(answer[lead.start : lead.end], vocabulary) + 2) > spare:
            break
        points.append(lead)
        spare -= cost
    if spare > _FEWEST_TOKENS:
        start = 0
        for one in sorted([*gist, *points]):
            start = start if answer[start : one.start].strip() else max(start, one.end)
        end = _from(answer, start, spare, vocabulary).end
        stops = [stop.end() for stop in SENTENCE_END.finditer(answer, (start + end) // 2, end + 1)]
        points.append(Extent(start, stops[-1] if stops else end))
    return _joined(answer, [*gist, *points, *_picked(answer, choices, vocabulary), last])


def _gist(answer: str, vocabulary: Vocabulary) -> list[Extent]:
    """The opening, the conclusion, and more of the start. Sentences are cut only where two would not fit whole."""
    gist, left = Gist(answer), rules.OUTCOME_TOKENS
    opening = gist.opening()

    def cost(one: Extent) -> int:
        """With the mark that words are left out."""
        return tokens.count(answer[one.start : one.end][: rules.OUTCOME_TOKENS * _CHARS_A_TOKEN * 2], vocabulary) + 1

    chosen, first = list[Extent](), next(opening, None)
    # "Done." or a heading is no opening by itself.
    while first and first.end - first.start < _SHORTEST_OPENING_CHARS and len(chosen) < 2:
        if (needs := cost(first)) > left // 4:
            break
        chosen, left, first = [*chosen, first], left - needs, next(opening, None)
    if not first:
        return [_from(answer, 0, rules.OUTCOME_TOKENS, vocabulary)]
    conclusion, is_sure = gist.conclusion(first.end)
    reserved = min(cost(conclusion), left * 2 // 3 if is_sure else left * 2 // 5) if conclusion else 0
    for one in chain([first], [conclusion] if conclusion else [], opening):
        most, reserved = left - reserved, 0
        if one in chosen:
            continue
        if (needs := cost(one)) <= most:
            chosen.append(one)
        elif one in (first, conclusion) or most >= _FEWEST_TOKENS:
            chosen.append(_from(answer, one.start, most - 1, vocabulary))
        if (left := left - min(needs, most)) <= 0:
            break
    while chosen[-1].start > first.start and not gist.tells(chosen[-1]):
        chosen.pop()
    return chosen


def _from(answer: str, start: int, most: int, vocabulary: Vocabulary) -> Extent:
    """At most `most` tokens, up to the end of a word."""
    text = tokens.head(answer[start : start + most * _CHARS_A_TOKEN * 2], most, vocabulary)
    if answer[start + len(text) : start + len(text) + 1].strip():
        space = max(text.rfind(" "), text.rfind("\n"))
        text = text[:space] if space > max(len(text) - 30, len(text) // 2) else text
    return Extent(start, start + len(text))


def _sentence(answer: str, start: int, after_label: int, most: int, vocabulary: Vocabulary) -> Extent:
    end = _from(answer, start, most, vocabulary).end
    stop = SENTENCE_END.search(answer, after_label, end)
    return Extent(start, stop.end() if stop else end)


def _picked(answer: str, labels: list[str], vocabulary: Vocabulary) -> list[Extent]:
    """An answer's offer is its last list."""
    last = {(one[1] or one[2]).lower(): one for one in _LABELLED.finditer(answer)} if labels else {}
    offers = (last[label] for label in labels if label in last)
    return [_sentence(answer, one.start(), one.end(), rules.CHOICE_TOKENS, vocabulary) for one in offers]


def _joined(answer: str, pieces: list[Extent]) -> str:
    """In the answer's order, with "…" wherever words are left out."""
    shown, reached = "", 0
    for start, end in sorted(pieces):
        gap = answer[reached:start]
        if gap.strip():
            mark = "…\n" if shown and gap.endswith("\n") else "… "
            if shown and mark == "… " and _cuts_two_sentences(answer, reached, start):
                # With one mark, the start of the first and the end of the second would read as one sentence.
                mark = "…\n… "
            # After a whole sentence the mark stands apart, so that the sentence can be quoted as it is.
            gap = " " * (shown[-1:] in tuple(".!?:")) + mark
        shown, reached = shown + gap + answer[max(start, reached) : end], max(end, reached)
    return shown.rstrip()


def _cuts_two_sentences(answer: str, start: int, end: int) -> bool:
    """Whether a gap begins inside one sentence and ends inside another."""
    stops = [stop.end() for stop in SENTENCE_END.finditer(answer, start - 1, end)]
    return bool(stops and answer[start : stops[0]].strip() and answer[stops[-1] : end].strip())

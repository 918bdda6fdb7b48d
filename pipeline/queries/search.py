"""Ranked search in one session. It keeps no index: each request reads the events, newest first, up to a limit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from keepline.pipeline.queries.later_events import passage_outdated
from keepline.pipeline.queries.reach import Reach
from keepline.pipeline.queries.searched_texts import Searched, SearchedTexts
from keepline.pipeline.session.item_text import item_text
from keepline.pipeline.session.log import SessionLog
from keepline.pipeline.text.matching import MatchedPassage, Matcher
from keepline.schemas import jsontext
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.records import Item
from keepline.schemas.requests import Hit, SearchReply, SearchRequest

# A request stops after this much and says where to go on. Work is the bound, not the clock, so that every replica
# gives the same answer.
MAX_SEARCHED_EVENTS = 20_000
MAX_SEARCHED_BYTES = 32 * 1024 * 1024
_READ_BACKWARDS = 256
# A match beyond this many characters may not be on `expand`'s first page, so its hit gets a cursor.
_WORTH_A_CURSOR = 2000
# What the person and the agent said to each other states what happened. Files and outputs mostly just share its words.
_DIALOGUE_WEIGHT = 1.5
# A hit that scores less than this fraction of the best one is left out.
_WEAKEST_FRACTION = 0.1
# Snippets are made for this many hits beyond the limit, since some will turn out to show the same thing.
_SPARE_HITS = 50
_LINE_NUMBERS = re.compile(r"\b\d+(?:[→:|]|\b)")


@dataclass
class _Found:
    """One distinct text that matches, at its newest place."""

    item: Item
    searched: Searched
    passages: list[MatchedPassage]
    copies: int = 1


def search(reach: Reach, request: SearchRequest) -> SearchReply:
    log, head, matcher = reach.log, reach.head, Matcher(request.query)
    if request.cursor is not None and not re.fullmatch("[0-9]{1,15}", request.cursor):
        raise bad_request(f"{quoted(request.cursor)} is not a cursor; pass the `next` of the search before")
    found, resume = _scan(reach, min(head, int(request.cursor or head)), matcher)
    # Hits that show the same thing become one. It is the newest of them, at the rank of the best.
    distinct: dict[object, tuple[_Found, str, int]] = {}
    for one, passage in _ranked(found, matcher)[: request.limit + _SPARE_HITS]:
        snippet, offset = matcher.snippet(one.searched.text, passage)
        key = _sameness(one.searched, snippet)
        if key not in distinct or one.item.position > distinct[key][0].item.position:
            distinct[key] = one, jsontext.well_formed(snippet), offset
    hits = []
    for one, snippet, offset in list(distinct.values())[: request.limit]:
        cursor = _cursor(log, one, matcher, offset)
        searched = one.searched
        outdated = searched.outdated or passage_outdated(snippet, searched.text, searched.later_edits, log)
        hits.append(Hit(searched.ref, snippet, cursor, searched.source, outdated, one.copies))
    return SearchReply(hits, resume)


def _scan(reach: Reach, start: int, matcher: Matcher) -> tuple[list[_Found], str | None]:
    log, head, texts = reach.log, reach.head, SearchedTexts(reach)
    for item in _backwards(log, min(head, start + MAX_SEARCHED_EVENTS), start + 1):
        texts.pass_over(item)
    # None stands for a text that does not match, so that its copies are not read either.
    by_text: dict[int, _Found | None] = {}
    searched_bytes, resume = 0, None
    for item in _backwards(log, start, 1):
        if start - item.position >= MAX_SEARCHED_EVENTS or searched_bytes >= MAX_SEARCHED_BYTES:
            resume = str(item.position)
            break
        searched_bytes += item.bytes
        for searched in texts.of(item):
            if (key := hash(searched.text)) not in by_text:
                passages = list(matcher.read(searched.text, searched.source))
                by_text[key] = _Found(item, searched, passages) if passages else None
            elif newer := by_text[key]:
                newer.copies += 1
    return [one for one in by_text.values() if one], resume


def _backwards(log: SessionLog, newest: int, oldest: int) -> Iterator[Item]:
    for last in range(newest, oldest - 1, -_READ_BACKWARDS):
        yield from reversed(list(log.items(max(last - _READ_BACKWARDS + 1, oldest), last)))


def _ranked(found: list[_Found], matcher: Matcher) -> list[tuple[_Found, MatchedPassage]]:
    """Each text with its best passage. The whole phrase beats any score, and of equal scores the newer comes first."""
    scored = []
    for one in found:
        passage = _best(one.passages, matcher)
        weight = _DIALOGUE_WEIGHT if one.searched.is_dialogue else 1
        # Rounded, because the last bit of a logarithm differs between platforms.
        scored.append((round(matcher.score(passage) * weight, 6), one, passage))
    scored.sort(key=lambda each: (not each[2].has_phrase, -each[0]))
    least = _WEAKEST_FRACTION * max((score for score, _, _ in scored), default=0)
    exact_only = matcher.is_one_name and any(passage.has_phrase for _, _, passage in scored)
    return [
        (one, passage) for score, one, passage in scored if passage.has_phrase or (score >= least and not exact_only)
    ]


def _best(passages: list[MatchedPassage], matcher: Matcher) -> MatchedPassage:
    return max(passages, key=lambda passage: (passage.has_phrase, round(matcher.score(passage), 6)))


def _sameness(searched: Searched, snippet: str) -> object:
    """Two reads of a file that differ elsewhere, or only in line numbers, show the same thing."""
    labels = searched.part.labels if searched.part else None
    if labels and labels.shows_file and searched.part and searched.part.kind == "result":
        return labels.reads, " ".join(_LINE_NUMBERS.sub("", snippet).split())[:150]
    return searched.ref, snippet


def _cursor(log: SessionLog, found: _Found, matcher: Matcher, offset: int) -> str | None:
    """The cursor at which `expand` shows the match.

    The text that `expand` returns holds every part of an event, and writes calls differently. Where the offset in it is
    not known, the match is looked for again there.
    """
    if found.searched.offset is not None:
        offset += found.searched.offset
    else:
        text = item_text(found.item, log.payload(found.item))
        passages = list(matcher.read(text)) if len(text) > _WORTH_A_CURSOR else []
        offset = matcher.snippet(text, _best(passages, matcher))[1] if passages else 0
    return str(offset) if offset > _WORTH_A_CURSOR else None

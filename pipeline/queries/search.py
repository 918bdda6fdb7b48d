"""Ranked search in one session. The index ranks the texts, and only those that may become hits are read."""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from keepline.pipeline.queries.later_events import LaterEvents
from keepline.pipeline.queries.reach import Reach
from keepline.pipeline.queries.search_index import Index
from keepline.pipeline.queries.search_scores import PassageScores
from keepline.pipeline.queries.search_window import Window
from keepline.pipeline.queries.searched_texts import Searched, Sort, texts_of
from keepline.pipeline.session.item_text import item_text
from keepline.pipeline.session.log import SessionLog
from keepline.pipeline.session.tally import time_of
from keepline.pipeline.text.matching import Query
from keepline.pipeline.text.snippets import CUT
from keepline.schemas import jsontext
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.records import Item, Part
from keepline.schemas.requests import Hit, SearchReply, SearchRequest

# A request stops after this much and says where to go on. Work is the bound, not the clock, so that every replica
# gives the same answer.
MAX_SEARCHED_EVENTS = 20_000
MAX_SEARCHED_BYTES = 32 * 1024 * 1024
# A match beyond this many characters may not be on `expand`'s first page, so its hit gets a cursor.
_WORTH_A_CURSOR = 2000
# This many texts beyond the limit are looked at, since some will turn out to show the same thing.
_SPARE_HITS = 50
_LINE_NUMBERS = re.compile(r"\b\d+(?:[→:|]|\b)")
_NOT_IN_MEMORY = " [no longer in memory]"


class _Found(NamedTuple):
    text: int
    item: Item
    searched: Searched
    snippet: str
    offset: int


def search(reach: Reach, index: Index, request: SearchRequest) -> SearchReply:
    query = Query(request.query)
    if request.cursor is not None and not re.fullmatch("[0-9]{1,15}", request.cursor):
        raise bad_request(f"{quoted(request.cursor)} is not a cursor; pass the `next` of the search before")
    last = min(reach.head, int(request.cursor or reach.head))
    if not last:
        return SearchReply([])
    sizes = index.sizes(max(last - MAX_SEARCHED_EVENTS, 0) + 1, last)[::-1]
    first = last - int(np.searchsorted(sizes[:-1].cumsum(), MAX_SEARCHED_BYTES))
    segments = index.segments(first, last)
    later = LaterEvents(reach, index.marked(first, reach.head))
    hits = _Hits(reach, later, Window(reach, later, segments, first, last), query).best(request.limit)
    return SearchReply(hits, str(first - 1) if first > 1 else None)


class _Hits:
    def __init__(self, reach: Reach, later: LaterEvents, window: Window, query: Query) -> None:
        self._log, self._later, self._window, self._query = reach.log, later, window, query
        self._scores = PassageScores(window, query)
        self._read = lru_cache(maxsize=8)(partial(_texts_at, reach.log))

    def best(self, limit: int) -> list[Hit]:
        # Hits that show the same thing become one. It is the newest of them, at the rank of the best.
        distinct: dict[object, _Found] = {}
        for passage in islice(self._ranked(), limit + _SPARE_HITS):
            if len(distinct) >= limit and not self._may_renew(passage, distinct):
                continue
            found = self._found(passage)
            key = _sameness(found.searched, found.snippet)
            if found.item.position > distinct[key].item.position if key in distinct else len(distinct) < limit:
                distinct[key] = found
            if len(distinct) >= limit and not any(_files_shown(one.searched.part) for one in distinct.values()):
                break
        return [self._hit(found) for found in distinct.values()]

    def _ranked(self) -> Iterator[int]:
        """The best passage of each text that matches. The whole phrase beats any score."""
        window, with_phrase = self._window, set[int]()
        for passage in self._scores.phrase_candidates():
            text = window.owner_of(passage)
            if text not in with_phrase and self._query.starts_in(self._text(text)[1].text, *window.bounds_of(passage)):
                with_phrase.add(text)
                yield passage
        if not (self._query.is_one_name and with_phrase):
            yield from (one for one in self._scores.best_passages() if window.owner_of(one) not in with_phrase)

    def _may_renew(self, passage: int, distinct: dict[object, _Found]) -> bool:
        """Whether it is from a newer read of a file than some hit. That can be told without its payload."""
        place = int(self._window.places[self._window.owner_of(passage)])
        older = {_files_shown(one.searched.part) for one in distinct.values() if one.item.position < place} - {()}
        return bool(older) and any(_files_shown(part) in older for part in self._log.item(place).reading.parts)

    def _text(self, text: int) -> tuple[Item, Searched]:
        item, texts = self._read(int(self._window.places[text]))
        return item, texts[self._window.texts["number"][text]]

    def _found(self, passage: int) -> _Found:
        text = self._window.owner_of(passage)
        item, searched = self._text(text)
        snippet, offset = self._query.snippet(searched.text, *self._window.bounds_of(passage), self._scores.worth)
        return _Found(text, item, searched, jsontext.well_formed(snippet), offset)

    def _hit(self, found: _Found) -> Hit:
        text, item, searched, snippet, _ = found
        source, part = searched.source, searched.part
        if part and part.kind == "call" and (result := self._later.result_of(item, part)):
            source += f", {'failed' if result[1].labels.error else 'answered'} at ref {result[0]}"
        outdated = self._later.outdated(item, part, snippet, searched.text)
        if searched.sort == Sort.FACT and (newer := self._later.newest("memory", item.position)):
            snippet, outdated = snippet + _NOT_IN_MEMORY, f"replaced by ref {newer}"
        copies = self._window.copies_of(text)
        return Hit(searched.ref, snippet, self._cursor(found), source, outdated, copies, time_of(item))

    def _cursor(self, found: _Found) -> str | None:
        """The cursor at which `expand` shows the match.

        The text that `expand` returns holds every part of an event, and writes calls differently. Where the offset in
        it is not known, the match is looked for again there.
        """
        query, worth, offset = self._query, self._scores.worth, 0
        if found.searched.offset is not None:
            offset = found.offset + found.searched.offset
        elif len(text := item_text(found.item, self._log.payload(found.item))) > _WORTH_A_CURSOR:
            _, offset = query.snippet(text, *query.best_passage(text, worth), worth)
        return str(offset) if offset > _WORTH_A_CURSOR else None


def _texts_at(log: SessionLog, place: int) -> tuple[Item, list[Searched]]:
    item = log.item(place)
    return item, texts_of(item, log)


def _files_shown(part: Part | None) -> tuple[str, ...]:
    return part.labels.reads if part and part.kind == "result" and part.labels.shows_file else ()


def _sameness(searched: Searched, snippet: str) -> object:
    """Two reads of a file that differ elsewhere, or only in line numbers, show the same thing."""
    if files := _files_shown(searched.part):
        return files, " ".join(_LINE_NUMBERS.sub("", snippet.removeprefix(CUT)).split())[:150]
    return searched.ref, snippet

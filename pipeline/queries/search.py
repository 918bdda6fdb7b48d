"""Ranked search. The index ranks the texts, and only those that may become hits are read."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from keepline.pipeline.queries.later_events import LaterEvents
from keepline.pipeline.queries.reach import Reach
from keepline.pipeline.queries.search_index import Index, joined
from keepline.pipeline.queries.search_scores import PassageScores
from keepline.pipeline.queries.search_window import Window, shown_in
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
WORTH_A_CURSOR = 2000
# This many texts beyond the limit are looked at, since some will turn out to show the same thing.
_SPARE_HITS = 50
_LINE_NUMBERS = re.compile(r"\b\d+(?:[→:|]|\b)")
_NOT_IN_MEMORY = " [no longer in memory]"


class SearchedSession(Protocol):
    """The session that a text of a window is from."""

    log: SessionLog

    @property
    def texts_at(self) -> Callable[[int], tuple[Item, list[Searched]]]: ...

    def hit(self, found: "Found", scores: PassageScores) -> Hit: ...


class Found(NamedTuple):
    session: SearchedSession
    item: Item
    searched: Searched
    snippet: str
    offset: int
    copies: int
    # See `Window.moments`.
    moment: int
    has_phrase: bool
    score: float


def search(reach: Reach, index: Index, request: SearchRequest) -> SearchReply:
    query = Query(request.query)
    if request.cursor is not None and not re.fullmatch("[0-9]{1,15}", request.cursor):
        raise bad_request(f"{quoted(request.cursor)} is not a cursor; pass the `next` of the search before")
    if not (last := min(reach.head, int(request.cursor or reach.head))):
        return SearchReply([])
    own = OwnSession(reach, index, last)
    scores = PassageScores(window := Window(own.segments, own.shown), query)
    return SearchReply(
        [own.hit(one, scores) for one in best_hits(window, scores, lambda _: own, request.limit)], own.next
    )


class OwnSession:
    """The events up to `last` of the session that searches, as far back as one request may go."""

    def __init__(self, reach: Reach, index: Index, last: int) -> None:
        sizes = index.sizes(max(last - MAX_SEARCHED_EVENTS, 0) + 1, last)[::-1]
        first = last - int(np.searchsorted(sizes[:-1].cumsum(), MAX_SEARCHED_BYTES))
        self.log, self.next = reach.log, str(first - 1) if first > 1 else None
        self.segments = index.segments(first, last)
        self._later = later = LaterEvents(reach, index.marked(first, reach.head))
        self.texts_at = lru_cache(maxsize=8)(partial(_texts_at, reach.log))
        texts = joined([segment.texts for segment in self.segments])
        shown = shown_in(reach, texts, first, last)
        if not reach.all_branches:
            shown.places[(texts["sort"] == Sort.TOOLS) & (shown.places < later.newest("tools", 0))] = 0
        self.shown = shown._replace(withdrawn=(texts["sort"] == Sort.FACT) & (shown.places < later.newest("memory", 0)))

    def hit(self, found: Found, scores: PassageScores) -> Hit:
        item, searched, snippet = found.item, found.searched, found.snippet
        source, part = searched.source, searched.part
        if part and part.kind == "call" and (result := self._later.result_of(item, part)):
            source += f", {'failed' if result[1].labels.error else 'answered'} at ref {result[0]}"
        outdated = self._later.outdated(item, part, snippet, searched.text)
        if searched.sort == Sort.FACT and (newer := self._later.newest("memory", item.position)):
            snippet, outdated = snippet + _NOT_IN_MEMORY, f"replaced by ref {newer}"
        return Hit(searched.ref, snippet, self._cursor(found, scores), source, outdated, found.copies, time_of(item))

    def _cursor(self, found: Found, scores: PassageScores) -> str | None:
        """The cursor at which `expand` shows the match.

        The text that `expand` returns holds every part of an event, and writes calls differently. Where the offset in
        it is not known, the match is looked for again there.
        """
        query, worth, offset = scores.query, scores.worth, 0
        if found.searched.offset is not None:
            offset = found.offset + found.searched.offset
        elif len(text := item_text(found.item, self.log.payload(found.item))) > WORTH_A_CURSOR:
            _, offset = query.snippet(text, *query.best_passage(text, worth), worth)
        return str(offset) if offset > WORTH_A_CURSOR else None


def best_hits(
    window: Window, scores: PassageScores, session_of: Callable[[int], SearchedSession], limit: int
) -> list[Found]:
    """`session_of` is given the number of a text."""
    # Hits that show the same thing become one. It is the newest of them, at the rank of the best.
    passages, distinct = _RankedPassages(window, scores, session_of), dict[object, Found]()
    for passage, has_phrase, score in islice(passages.best_first(), limit + _SPARE_HITS):
        if len(distinct) >= limit and not passages.may_renew(passage, distinct.values()):
            continue
        found = passages.found(passage, has_phrase, score)
        best = distinct.get(key := _sameness(found.searched, found.snippet))
        if best is None and len(distinct) < limit:
            distinct[key] = found
        elif best and found.moment > best.moment:
            distinct[key] = found._replace(has_phrase=best.has_phrase, score=best.score)
        if len(distinct) >= limit and not any(_files_shown(one.searched.part) for one in distinct.values()):
            break
    return list(distinct.values())


class _RankedPassages:
    def __init__(self, window: Window, scores: PassageScores, session_of: Callable[[int], SearchedSession]) -> None:
        self._window, self._scores, self._query, self._session_of = window, scores, scores.query, session_of

    def best_first(self) -> Iterator[tuple[int, bool, float]]:
        """The best passage of each text that matches, whether it has the whole phrase, and its score."""
        window, with_phrase = self._window, set[int]()
        for passage, score in self._scores.phrase_candidates():
            text = window.owner_of(passage)
            if text not in with_phrase and self._query.starts_in(self._text(text)[1].text, *window.bounds_of(passage)):
                with_phrase.add(text)
                yield passage, True, score
        if not (self._query.is_one_name and with_phrase):
            others = self._scores.best_passages()
            yield from ((one, False, score) for one, score in others if window.owner_of(one) not in with_phrase)

    def may_renew(self, passage: int, hits: Iterable[Found]) -> bool:
        """Whether it is from a newer read of a file than some hit. That can be told without its payload."""
        window, text = self._window, self._window.owner_of(passage)
        if not (older := {_files_shown(one.searched.part) for one in hits if one.moment < window.moments[text]} - {()}):
            return False
        item = self._session_of(text).log.item(int(window.places[text]))
        return any(_files_shown(part) in older for part in item.reading.parts)

    def found(self, passage: int, has_phrase: bool, score: float) -> Found:
        window, text = self._window, self._window.owner_of(passage)
        item, searched = self._text(text)
        snippet, offset = self._query.snippet(searched.text, *window.bounds_of(passage), self._scores.worth)
        about = (window.copies_of(text), int(window.moments[text]), has_phrase, score)
        return Found(self._session_of(text), item, searched, jsontext.well_formed(snippet), offset, *about)

    def _text(self, text: int) -> tuple[Item, Searched]:
        item, texts = self._session_of(text).texts_at(int(self._window.places[text]))
        return item, texts[self._window.texts["number"][text]]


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

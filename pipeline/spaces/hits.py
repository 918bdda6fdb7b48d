"""A search in a space: each shard's hits, and how they become one list."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

import numpy as np
from msgspec.structs import replace

from keepline.pipeline.queries.later_events import base_name, files_in, is_same_file
from keepline.pipeline.queries.reach import OwnBranch
from keepline.pipeline.queries.search import WORTH_A_CURSOR, Found, OwnSession, best_hits
from keepline.pipeline.queries.search_scores import PassageScores
from keepline.pipeline.queries.search_window import Reachable, Window
from keepline.pipeline.queries.searched_texts import Searched
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.session.log import SessionLog
from keepline.pipeline.session.tally import time_of
from keepline.pipeline.spaces.crossing import crossing_texts
from keepline.pipeline.spaces.index import SpaceIndex
from keepline.pipeline.spaces.members import Member, SpaceStore
from keepline.pipeline.text.matching import Query
from keepline.schemas.headers import day_text
from keepline.schemas.records import Item
from keepline.schemas.refs import other_ref
from keepline.schemas.requests import Hit
from keepline.schemas.spaces import CountWords, FindHits, FoundHits, RankedHit, WordCounts, Write
from keepline.schemas.subjects import unescape


class _OtherSession:
    def __init__(self, handle: str, ledger: Ledger, log: SessionLog, digests: set[int]) -> None:
        """`digests` are those of its texts in the index."""
        self._digests = digests
        self._handle, self._ledger, self.log = handle, ledger, OwnBranch(log, ledger.head).log
        self.texts_at = lru_cache(maxsize=8)(self._texts_at)

    def _texts_at(self, place: int) -> tuple[Item, list[Searched]]:
        texts = crossing_texts(item := self.log.item(place), self.log, self._digests)
        return item, [one._replace(ref=other_ref(self._handle, one.ref)) for one in texts]

    def hit(self, found: Found, scores: PassageScores) -> Hit:
        searched, (agent, session) = found.searched, map(unescape, self._ledger.scope)
        cursor = str(offset) if (offset := found.offset + (searched.offset or 0)) > WORTH_A_CURSOR else None
        about = (searched.source, "", found.copies, time_of(found.item))
        return Hit(searched.ref, found.snippet, cursor, *about, agent=agent, session=session)


class SpaceSearch:
    """On one shard. The session that asks is searched too if it is there, so that all hits are ranked as one."""

    def __init__(
        self, store: SpaceStore, index: SpaceIndex, members: list[Member], own: OwnSession | None, asked: CountWords
    ) -> None:
        self._store, self._index, self._own, self._query = store, index, own, Query(asked.query)
        self._members, shown = {member.number: member for member in members}, index.shown(members, asked.own)
        if own:
            # Its own texts come last, so of two equal texts its own is the hit.
            ours = own.shown._replace(ranks=own.shown.ranks + len(members))
            shown = Reachable._make(map(np.concatenate, zip(shown, ours, strict=True)))
        self._window = Window([index, *(own.segments if own else ())], shown)
        self._other = cache(self._read_other)

    def counts(self) -> WordCounts:
        return PassageScores(self._window, self._query).counts

    def hits(self, asked: FindHits) -> FoundHits:
        scores = PassageScores(self._window, self._query, asked.counts)
        ranked = [
            RankedHit(one.session.hit(one, scores), one.has_phrase, one.score, files_in(one.searched.part))
            for one in best_hits(self._window, scores, self._session_of, asked.limit)
        ]
        return FoundHits(ranked, len(self._members), bool(self._own), self._own.next if self._own else None)

    def _session_of(self, text: int) -> OwnSession | _OtherSession:
        if self._own and text >= len(self._index.texts):
            return self._own
        return self._other(int(self._index.sessions[text]))

    def _read_other(self, number: int) -> _OtherSession:
        ledger = self._store.ledger_of(member := self._members[number])
        digests = set(self._index.texts["digest"][self._index.sessions == number].tolist())
        return _OtherSession(member.handle, ledger, self._store.log(ledger), digests)


def summed(counts: Sequence[WordCounts]) -> WordCounts:
    holders = tuple(map(sum, zip(*(one.holders for one in counts), strict=True)))
    return WordCounts(sum(one.passages for one in counts), sum(one.chars for one in counts), holders)


def merged(lists: Sequence[FoundHits], asked: FindHits) -> list[RankedHit]:
    """The best of all shards' hits, by the rules by which each shard has ranked its own."""
    if len(lists) == 1:
        return lists[0].hits
    every = [one for found in lists for one in found.hits]
    if Query(asked.query).is_one_name and any(one.has_phrase for one in every):
        every = [one for one in every if one.has_phrase]
    distinct: dict[tuple[str, str], RankedHit] = {}
    for one in sorted(every, key=lambda one: (one.has_phrase, round(one.score, 6), one.hit.time_ms), reverse=True):
        distinct.setdefault((one.hit.source, one.hit.snippet), one)
    return list(distinct.values())[: asked.limit]


def with_later_writes(ranked: RankedHit, writes: Iterable[Write], own: str) -> Hit:
    """Within the session that asks, `outdated` has already said what a write did to the very lines."""
    hit, handle = ranked.hit, ranked.hit.ref[1:].partition(":")[0] if ranked.hit.session is not None else own
    position = int(hit.ref.rpartition(":")[2].partition(".")[0])

    def is_later(write: Write) -> bool:
        if write.handle == handle:
            return handle != own and write.position > position
        return write.time_ms >= hit.time_ms > 0

    later = [one for one in writes if is_later(one) and any(is_same_file(one.path, path) for path in ranked.files)]
    if not later:
        return hit
    last = max(later, key=lambda one: (one.time_ms, one.position))
    ref = str(last.position) if last.handle == own else other_ref(last.handle, last.position)
    when = f" on {day_text(last.time_ms)}" if last.time_ms else ""
    return replace(hit, written_since=f"{base_name(last.path)} was written since, last{when} at ref {ref}")

"""What one store answers about a space."""

import sqlite3
import threading
from collections.abc import Callable
from operator import attrgetter
from typing import TypeVar

from keepline.pipeline.caches import SizedCache
from keepline.pipeline.queries.later_events import base_name
from keepline.pipeline.queries.reach import OwnBranch
from keepline.pipeline.queries.search import OwnSession
from keepline.pipeline.record.snapshots import Shelf
from keepline.pipeline.session.allowance import Meter, MeteredLog
from keepline.pipeline.spaces import brief_checks
from keepline.pipeline.spaces.brief import LATEST_SESSIONS
from keepline.pipeline.spaces.crossing import page_of
from keepline.pipeline.spaces.hits import SpaceSearch
from keepline.pipeline.spaces.index import SpaceIndex, StaleIndex, is_damage
from keepline.pipeline.spaces.members import Member, Space, SpaceStore
from keepline.pipeline.spaces.recap import MAX_SENTENCES, Recaps
from keepline.schemas import spaces
from keepline.schemas.errors import KeeplineError

Value = TypeVar("Value")

_LOCKS = 64


class Spaces:
    """Any thread may use it. Its methods raise `LongWork` past the meter's allowance."""

    def __init__(self, store: SpaceStore, cache_bytes: int, meter: Meter, shelf: Shelf) -> None:
        self._store, self._meter = store, meter
        self._recaps = Recaps(store, cache_bytes * 2 // 3, meter, shelf)
        self._indexes: SizedCache[Space, SpaceIndex] = SizedCache(cache_bytes // 3)
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def drop_all(self) -> None:
        """For when a session was removed. What is on disk of the others is soon read again."""
        for cache in (self._recaps.held, self._indexes):
            cache.clear()

    def answer(self, agent: str, request: spaces.SpaceRequest, own: OwnSession | None = None) -> object:
        space = Space(request.space, agent, request.sharers)
        match request:
            case spaces.FindHits():
                return self._search(space, own, request, lambda search: search.hits(request))
            case spaces.CountWords():
                return self._search(space, own, request, SpaceSearch.counts)
            case spaces.IndexSpace():
                return self._with_index(space, lambda *_: {})
            case spaces.FindWrites():
                names, recaps = set(map(base_name, request.paths)), self._recaps.of(self._store.members(space))
                return [
                    write for one in recaps for name in names & one.writes.keys() for write in one.writes[name].values()
                ]
            case spaces.GatherPast():
                return self._past([one for one in self._store.members(space) if one.handle != request.own])
            case spaces.ReadOther():
                return self._page(space, request)
            case spaces.CheckSources():
                return brief_checks.check(self._store, space, request.sources)
        raise AssertionError(type(request))

    def _search(
        self, space: Space, own: OwnSession | None, asked: spaces.CountWords, use: Callable[[SpaceSearch], Value]
    ) -> Value:
        return self._with_index(space, lambda index, members: use(SpaceSearch(self._store, index, members, own, asked)))

    def _past(self, members: list[Member]) -> spaces.Past:
        recaps = self._recaps.of(members)
        sentences = sorted((one for recap in recaps for one in recap.sentences), key=attrgetter("time_ms"))
        cut = [one.time_ms for one in sentences[:-MAX_SENTENCES][-1:]]
        latest = sorted((one for one in recaps if one.requests), key=attrgetter("active_ms"))[-LATEST_SESSIONS:]
        horizon = max([0, *cut, *(one.horizon_ms for one in recaps)])
        return spaces.Past(sentences[-MAX_SENTENCES:], horizon, [one.as_past_session() for one in latest])

    def _page(self, space: Space, request: spaces.ReadOther) -> spaces.OtherPage:
        if not (members := self._store.members(space, request.handle)):
            return spaces.OtherPage()
        if len(members) > 1:
            raise KeeplineError("conflict", f"two sessions of the space have the handle {request.handle}")
        ledger = self._store.ledger_of(members[0])
        reach = OwnBranch(MeteredLog(self._store.log(ledger), self._meter), ledger.head)
        return spaces.OtherPage(page_of(reach, request.handle, request.ref, request.cursor, request.max_tokens))

    def _with_index(self, space: Space, use: Callable[[SpaceIndex, list[Member]], Value]) -> Value:
        # All who share a space use one index.
        key = space._replace(agent="") if space.sharers else space
        with self._locks[hash(key) % _LOCKS]:
            for may_discard in (False, True, False):
                try:
                    return self._use_index(key, space, use)
                except StaleIndex:
                    # The first time, another process may only have added a session that had not yet been listed.
                    must_go = may_discard
                except sqlite3.Error as error:
                    held, must_go = self._indexes.get(key), is_damage(error)
                    self._indexes.discard(key)
                    was_deleted = held is not None and held.database_id != self._store.database_id(space)
                    if not (must_go or was_deleted):
                        raise KeeplineError("full", f"the space's index cannot be written: {error}") from None
                if must_go:
                    self._indexes.discard(key)
                    self._store.discard_database(space)
        raise KeeplineError("behind", "the space's index is being made again")

    def _use_index(self, key: Space, space: Space, use: Callable[[SpaceIndex, list[Member]], Value]) -> Value:
        index, members = self._indexes.get(key), self._store.members(space)
        if index is None or index.database_id != self._store.database_id(space):
            index = SpaceIndex(self._store, space)
        try:
            index.catch_up(members, self._meter)
        finally:
            self._indexes.put(key, index, index.size)
        with index.reading(members):
            return use(index, members)

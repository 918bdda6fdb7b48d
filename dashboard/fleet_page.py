"""The first page: the deployment's agents and sessions."""

import copy
import time
from collections import defaultdict
from typing import Any, Generic, NamedTuple, TypeVar

import anyio.to_thread
from anyio.abc import TaskGroup

from keepline.dashboard.address import FleetQuery
from keepline.dashboard.jobs import Job, Jobs
from keepline.ops.sessions import Fleet, list_fleet
from keepline.pipeline.prices import Prices
from keepline.pipeline.queries.fleet import Row, by_agent, ordered, total
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import Settings

_SESSIONS_A_PAGE = 50
_AGENTS_AT_FIRST, _AGENTS_A_PAGE = 12, 100
_PASSED_A_PAGE = 10
_ACTIVE_MINUTES = 5

Entry = TypeVar("Entry")


class Paged(NamedTuple, Generic[Entry]):
    rows: list[Entry]
    page: int
    pages: int


class Snapshot:
    """The fleet at one moment, with what every page would otherwise work out again."""

    def __init__(self, fleet: Fleet) -> None:
        self.rows, self.passed, self.problems = fleet
        self.total, self.agents = total(self.rows), by_agent(self.rows)
        self.named = {(row.agent, row.session): row for row in self.rows}
        self.children: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
        for row in self.rows:
            if row.parent:
                self.children[row.parent.agent, row.parent.session].append(row)


class FleetPage:
    def __init__(self, streams: Streams, settings: Settings, tasks: TaskGroup) -> None:
        self._streams = streams
        self._prices = Prices(settings.prices)
        self._snapshots = Jobs[Snapshot](tasks, 1, 1.0, is_whole=lambda fleet: not fleet.problems)

    async def snapshot(self, wait: bool = True) -> Job[Snapshot]:
        async def take() -> Snapshot:
            return await anyio.to_thread.run_sync(Snapshot, await list_fleet(self._streams, self._prices))

        return await self._snapshots.get("fleet", take, wait)

    async def values(self, query: FleetQuery) -> dict[str, Any]:
        # A copy, since the job may end anew while the rows are sorted.
        job = copy.copy(await self.snapshot())
        return {"fleet": job} | (await anyio.to_thread.run_sync(_selection, job.value, query) if job.value else {})


def _selection(fleet: Snapshot, query: FleetQuery) -> dict[str, Any]:
    rows, whole, agents = fleet.rows, fleet.total, fleet.agents
    recently = 1000 * (time.time() - 60 * _ACTIVE_MINUTES)
    words = query.match.casefold().split()
    if query.agent is not None or query.space is not None or query.match or query.active:
        rows = [row for row in rows if query.agent in (None, row.agent) and query.space in (None, row.space)]
        rows = [row for row in rows if not query.active or (row.last_active or 0) > recently]
        rows = [row for row in rows if all(word in _findable(row) for word in words)]
        whole, agents = total(rows), by_agent(rows)
    agents = ordered(agents, query.sort, query.reverse)
    # These counts name no session, and so no space, title, host or project.
    passed = [row for row in fleet.passed if query.agent in (None, row.agent) and query.space is None]
    passed = [row for row in passed if not query.active or row.last_ms > recently]
    passed = [row for row in passed if all(word in row.agent.casefold() for word in words)]
    return {
        "passed": _paged(passed, query.passed or 1, _PASSED_A_PAGE),
        "passed_requests": sum(row.requests for row in passed),
        "whole": whole,
        "recently": recently,
        "active": sum((row.last_active or 0) > recently for row in rows),
        "active_minutes": _ACTIVE_MINUTES,
        "agents": _paged(agents, query.agents or 1, _AGENTS_A_PAGE if query.agents else _AGENTS_AT_FIRST),
        "agent_count": len(agents),
        "sessions": _paged(ordered(rows, query.sort, query.reverse), query.page, _SESSIONS_A_PAGE),
    }


def _findable(row: Row) -> str:
    return " ".join(
        filter(None, (f"{row.agent}/{row.session}", row.title, row.host, row.project, row.space))
    ).casefold()


def _paged(rows: list[Entry], page: int, size: int) -> Paged[Entry]:
    """A list may have shrunk since its link was made, so a page past its end is its last."""
    pages = max(-(-len(rows) // size), 1)
    page = min(page, pages)
    return Paged(rows[(page - 1) * size : page * size], page, pages)

"""The first page: the deployment's health, and its agents and sessions."""

import time
from collections import defaultdict
from typing import Any

import anyio.to_thread
from anyio.abc import TaskGroup

from keepline.dashboard.address import FleetQuery
from keepline.dashboard.jobs import Job, Jobs
from keepline.ops.sessions import Fleet, list_fleet
from keepline.ops.stack import workers_for
from keepline.ops.status import Status, survey
from keepline.pipeline.prices import Prices
from keepline.pipeline.queries.fleet import Row, by_agent, ordered, total
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import Settings

_SESSIONS_A_PAGE = 50
_AGENTS_SHOWN = 12
ACTIVE_MINUTES = 5
_ROLL_CALL_SECONDS = 1.0


class Snapshot:
    """The fleet at one moment, with what every page would otherwise work out again."""

    def __init__(self, fleet: Fleet) -> None:
        self.rows, self.problems = fleet
        self.total, self.agents = total(self.rows), by_agent(self.rows)
        self.named = {(row.agent, row.session): row for row in self.rows}
        self.children: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
        for row in self.rows:
            if row.parent:
                self.children[row.parent.agent, row.parent.session].append(row)


class FleetPage:
    def __init__(self, streams: Streams, settings: Settings, tasks: TaskGroup) -> None:
        self._streams = streams
        self._roles = workers_for(settings)
        self._prices = Prices(settings.prices)
        self._snapshots = Jobs[Snapshot](tasks, 1, 1.0)
        self._statuses = Jobs[Status](tasks, 1, 1.0)

    async def snapshot(self, wait: bool = True) -> Job[Snapshot]:
        async def take() -> Snapshot:
            return await anyio.to_thread.run_sync(Snapshot, await list_fleet(self._streams, self._prices))

        return await self._snapshots.get("fleet", take, wait)

    async def health(self) -> Job[Status]:
        """The roll call takes a second, which no page waits for."""
        return await self._statuses.get("health", lambda: survey(self._streams, self._roles, _ROLL_CALL_SECONDS), False)

    async def values(self, query: FleetQuery) -> dict[str, Any]:
        job = await self.snapshot()
        return {"fleet": job} | (await anyio.to_thread.run_sync(_selection, job.value, query) if job.value else {})


def _selection(fleet: Snapshot, query: FleetQuery) -> dict[str, Any]:
    rows, whole, agents = fleet.rows, fleet.total, fleet.agents
    if query.agent is not None or query.match:
        words = query.match.casefold().split()
        rows = [row for row in rows if query.agent in (None, row.agent)]
        rows = [row for row in rows if all(word in f"{row.agent}/{row.session}".casefold() for word in words)]
        whole, agents = total(rows), by_agent(rows)
    pages = max(-(-len(rows) // _SESSIONS_A_PAGE), 1)
    page, recently = min(query.page, pages), 1000 * (time.time() - 60 * ACTIVE_MINUTES)
    first = (page - 1) * _SESSIONS_A_PAGE
    return {
        "whole": whole,
        "recently": recently,
        "active": sum((row.last_active or 0) > recently for row in rows),
        "agents": ordered(agents, query.sort, query.reverse)[:_AGENTS_SHOWN],
        "agent_count": len(agents),
        "rows": ordered(rows, query.sort, query.reverse)[first : first + _SESSIONS_A_PAGE],
        "first": first,
        "page": page,
        "pages": pages,
    }

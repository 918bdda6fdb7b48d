"""A session's page: its figures and relatives, its timeline, its steps, and one prompt."""

from typing import Any, NamedTuple

from anyio.abc import TaskGroup
from msgspec.structs import replace

from keepline.bus.transport import Transport
from keepline.dashboard.address import SessionQuery
from keepline.dashboard.chart import chart
from keepline.dashboard.fleet_page import Snapshot
from keepline.dashboard.gather import Gathered
from keepline.dashboard.jobs import Job, Jobs
from keepline.dashboard.panels import panel
from keepline.ops.recorded import Given, recorded_for, timeline_pages
from keepline.pipeline.caches import SizedCache
from keepline.pipeline.prices import Prices
from keepline.pipeline.queries.fleet import Row, describe, ordered
from keepline.schemas.activity import Activity, Step
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import AssembleRequest, State, StateRequest
from keepline.schemas.subjects import Scope

_STEPS_SHOWN, _STEPS_AFTER = 24, 4
_CHILDREN_SHOWN = 24
_HELD = 16
_CHART_HEIGHT = 70


class SessionAtStep(NamedTuple):
    """The session around the step that was asked for. With no step, it is the prompt that comes next."""

    state: State
    step: Step | None


class SessionPage:
    def __init__(self, transport: Transport, prices: Prices, tasks: TaskGroup) -> None:
        self._transport = transport
        self._prices = prices
        self._places = Jobs[SessionAtStep](tasks, _HELD, 0.5)
        self._panels = Jobs[dict[str, Any]](tasks, _HELD, 10.0)
        self._timelines = Jobs[Gathered](tasks, _HELD, 1.0)
        self._gathered: SizedCache[tuple[Scope, int, AssembleRequest], Gathered] = SizedCache(_HELD)

    async def values(self, query: SessionQuery, fleet: Snapshot | None, with_panel: bool) -> dict[str, Any]:
        place = await self._places.get((query.scope, query.step, query.at), lambda: self._place(query))
        if place.value is None:
            return {"place": place}
        state, step = place.value
        assert state.activity
        names, given = (query.agent, query.session), Given(query.budget, query.format, query.model)
        row = describe(Row(*names), state.activity, self._prices)
        if fleet and not row.last_active and names in fleet.named:
            row.last_active = fleet.named[names].last_active
        recorded = recorded_for(step, state)
        request = replace(given.over(recorded), at=step.prompt_at if step else state.head)
        children = ordered(fleet.children.get(names, []), "last_active") if fleet else []
        timeline, gathered = await self._timeline(query.scope, replace(request, at=None), state.activity)
        values = {
            "place": place,
            "state": state,
            "step": step,
            "row": row,
            "request": request,
            "recorded": recorded,
            "costs": {each.number: self._cost(each) for each in state.steps},
            "children": children[:_CHILDREN_SHOWN],
            "child_count": len(children),
            "timeline": timeline,
            "gathered": gathered,
            "chart": chart(gathered.moments, gathered.evictions, int(state.head), request.budget, _CHART_HEIGHT),
        }
        if with_panel:
            key = (replace(query, step=None, at=None), request)
            values["panel"] = await self._panels.get(key, lambda: panel(self._transport, query, request))
        return values

    def _cost(self, step: Step) -> float | None:
        if step.asked is None or step.usage is None:
            return None
        return self._prices.cost(self._prices.either(step.asked.answered_by, step.asked.model), step.usage)

    async def _place(self, query: SessionQuery) -> SessionAtStep:
        async def listed(first: str, steps: int) -> State:
            return await self._transport.ask(query.scope, "state", StateRequest(steps_from=first, steps=steps), State)

        state = await listed(f"step:{query.step}" if isinstance(query.step, int) else str(query.at or "head"), 2)
        if state.activity is None:
            raise KeeplineError("not_found", "this session has no events. It has not begun yet, or it was forgotten")
        if not state.steps:
            return SessionAtStep(state, None)
        seen_at = 0 if query.step else query.at or 0
        step = next((each for each in state.steps if int(each.prompt_at) >= seen_at), None)
        last = min(state.steps[0].number + _STEPS_AFTER, state.activity.steps)
        around = await listed(f"step:{max(last - _STEPS_SHOWN, 0) + 1}", _STEPS_SHOWN)
        return SessionAtStep(around, None if query.step == "next" else step)

    async def _timeline(
        self, scope: Scope, request: AssembleRequest, activity: Activity
    ) -> tuple[Job[Gathered], Gathered]:
        """The chart fills in as pages come, and later asks only for what is new."""
        key, head = (scope, activity.began_ms, request), activity.events
        gathered = self._gathered.get(key) or Gathered(head)
        self._gathered.put(key, gathered, 1)
        gathered.grow_to(head)

        async def extend() -> Gathered:
            if gathered.reached < head:
                async for page in timeline_pages(self._transport, scope, request, gathered.reached + 1):
                    gathered.add_moments(page.moments)
                gathered.reached = max(gathered.reached, head)
            return gathered

        return await self._timelines.get(gathered, extend, wait=False), gathered

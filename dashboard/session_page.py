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
from keepline.dashboard.linking import Linker
from keepline.dashboard.outline import Outline
from keepline.dashboard.panels import Panel, paged
from keepline.ops.recorded import Given, recorded_for, timeline_pages
from keepline.pipeline.caches import SizedCache
from keepline.pipeline.prices import Prices
from keepline.pipeline.queries.fleet import Row, describe, ordered
from keepline.pipeline.store.spaces import handle_of
from keepline.schemas.activity import Activity, Step
from keepline.schemas.errors import KeeplineError
from keepline.schemas.refs import other_ref
from keepline.schemas.requests import AssembleRequest, State, StateRequest
from keepline.schemas.subjects import Scope

_STEPS_SHOWN, _STEPS_AFTER = 24, 4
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
        # The next prompt changes with each event. Its panel stays on the page until a newer one is ready.
        self._next_panels = Jobs[dict[str, Any]](tasks, _HELD, 0.5)
        self._readings = Jobs[Outline](tasks, _HELD, 0.0)
        self._outlines: SizedCache[tuple[Scope, int], Outline] = SizedCache(_HELD)
        self._timelines = Jobs[Gathered](tasks, _HELD, 1.0)
        self._gathered: SizedCache[tuple[Scope, int, AssembleRequest], Gathered] = SizedCache(_HELD)

    async def values(self, query: SessionQuery, fleet: Snapshot | None, with_panel: bool) -> dict[str, Any]:
        place = await self._places.get((query.scope, query.step, query.at), lambda: self._place(query))
        if place.value is None:
            return {"place": place}
        state, step = place.value
        assert state.activity
        names, given = (query.agent, query.session), Given(query.budget, query.format, query.model)
        # The fleet's list alone has a session's title, host and project.
        listed = fleet.named.get(names) if fleet else None
        row = describe(Row(*names), state.activity, self._prices)
        if listed:
            row.last_active = row.last_active or listed.last_active
            row.title, row.host, row.project = listed.title, listed.host, listed.project
        recorded, head = recorded_for(step, state), int(state.head)
        asked, prompt_at = given.over(recorded), int(step.prompt_at) if step else head
        children = ordered(fleet.children.get(names, []), "last_active") if fleet else []
        timeline, gathered = await self._timeline(query.scope, asked, state.activity)
        reading, outline = await self._outline(query.scope, state.activity)
        lineage = outline.lineage(head)
        values = {
            "place": place,
            "state": state,
            "step": step,
            "row": row,
            "request": asked,
            "prompt_at": prompt_at,
            "recorded": recorded,
            "costs": {each.number: self._cost(each) for each in state.steps},
            "left_behind": {each.number for each in state.steps if lineage.is_left_behind(int(each.ref))},
            "is_listed": fleet is not None,
            "children": children,
            "outline": outline,
            "reading": reading,
            "other": _session_of(query.ref.strip(), state, fleet),
            "linker": Linker(),
            "timeline": timeline,
            "gathered": gathered,
            "chart": chart(gathered.moments, gathered.evictions, head, asked.budget, _CHART_HEIGHT),
        }
        if query.tab == "relatives":
            values["kin"] = paged([*children, *reversed(outline.shares)], query.page)
        elif with_panel:
            request = replace(asked, at=f"step:{step.number}" if step else head)
            jobs = self._panels if step else self._next_panels
            key = (replace(query, step=None, at=None), state.activity.began_ms, request if step else asked)
            values["panel"] = await jobs.get(key, Panel(self._transport, query, request, prompt_at, head).values)
        return values

    async def _outline(self, scope: Scope, activity: Activity) -> tuple[Job[Outline] | None, Outline]:
        key = (scope, activity.began_ms)
        outline = self._outlines.get(key) or Outline()
        self._outlines.put(key, outline, 1)
        if outline.reached >= activity.events:
            return None, outline
        reading = await self._readings.get(outline, lambda: outline.extend(self._transport, scope, activity.events))
        return reading if outline.reached < activity.events else None, outline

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


def _session_of(ref: str, state: State, fleet: Snapshot | None) -> Row | None:
    """The other session of the space that a ref names, if it names one."""
    members = (row for row in fleet.rows if row.space == state.space) if fleet and ref.startswith("@") else ()
    named = (row for row in members if ref.startswith(other_ref(handle_of(Scope.named(row.agent, row.session)), "")))
    return next(named, None)

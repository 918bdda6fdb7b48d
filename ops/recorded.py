"""Asking for a prompt as a session's agent asked for it."""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from keepline.bus.transport import Transport
from keepline.schemas.activity import Step
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.inspection import ExplainRequest, Explanation, Timeline, TimelineRequest, WeighRequest, Weight
from keepline.schemas.refs import parse_ref, parse_steps
from keepline.schemas.requests import AssembleRequest, State, StateRequest
from keepline.schemas.subjects import Scope, unescape
from keepline.schemas.usage import Asked
from keepline.schemas.vocabulary import Format

USUAL_BUDGET = 128_000


class Given(NamedTuple):
    """What an operator chose. The rest is taken from the record."""

    budget: int | None = None
    format: Format | None = None
    model: str | None = None
    recall: bool | None = None
    at: str | None = None

    def over(self, recorded: Asked, otherwise: int | None = USUAL_BUDGET) -> AssembleRequest:
        if (budget := self.budget or recorded.budget or otherwise) is None:
            raise bad_request("this session has not recorded a budget; give one with --budget")
        return AssembleRequest(
            budget=budget,
            format=self.format or recorded.format or "openai-chat",
            # An empty name asks for no model in particular.
            model=recorded.model if self.model is None else self.model or None,
            recall=recorded.recall if self.recall is None else self.recall,
            at=self.at,
        )


async def recorded_at(transport: Transport, scope: Scope, at: str | None) -> Asked:
    """What was asked for the prompt at a ref or a step, or else for the newest."""
    state = await transport.ask(scope, "state", StateRequest(steps_from=at or "head", steps=2), State)
    if state.head == "0":
        agent, session = (quoted(unescape(token)) for token in scope)
        raise KeeplineError("not_found", f"the session {session} of the agent {agent} has no events")
    steps = state.steps
    if at and steps[1:] and not parse_steps(at) and int(steps[1].prompt_at) <= parse_ref(at, int(state.head)).last:
        # The ref ends a step, so the prompt there is the next step's.
        steps = steps[1:]
    return recorded_for(steps[0] if at and steps else None, state)


def recorded_for(step: Step | None, state: State) -> Asked:
    if step and step.asked and step.asked.budget:
        return step.asked
    return (state.activity and state.activity.asked) or Asked()


async def weigh_at(transport: Transport, scope: Scope, request: AssembleRequest) -> Weight:
    return await transport.ask(scope, "weigh", WeighRequest(**asdict(request)), Weight)


async def explain_pages(
    transport: Transport, scope: Scope, request: AssembleRequest, **only: Any
) -> AsyncIterator[Explanation]:
    """Every page, of one prompt even if the session grows meanwhile. `only` holds fields that narrow the request."""
    at = request.at or (await transport.ask(scope, "state", StateRequest(), State)).head
    cursor: str | None = "1"
    while cursor:
        asked = ExplainRequest(**asdict(replace(request, at=at)) | only, cursor=cursor)
        yield (page := await transport.ask(scope, "explain", asked, Explanation))
        cursor = page.next


async def timeline_pages(
    transport: Transport, scope: Scope, request: AssembleRequest, first: int = 1
) -> AsyncIterator[Timeline]:
    cursor: str | None = str(first)
    while cursor:
        yield (
            page := await transport.ask(scope, "timeline", TimelineRequest(**asdict(request), cursor=cursor), Timeline)
        )
        cursor = page.next

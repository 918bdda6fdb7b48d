"""Running a command on the prompt that a session's agent really asked for."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from keepline.bus.transport import Transport
from keepline.cli import output
from keepline.cli.connect import with_transport
from keepline.ops.recorded import Given, recorded_at
from keepline.schemas.requests import AssembleRequest
from keepline.schemas.subjects import Scope
from keepline.workers.settings import Settings

Value = TypeVar("Value")


def ask_as_recorded(
    settings: Settings,
    scope: Scope,
    given: Given,
    ask: Callable[[Transport, Scope, AssembleRequest], Awaitable[Value]],
    usual_budget: int | None = None,
) -> tuple[AssembleRequest, Value]:
    """Without `usual_budget`, a budget that is neither given nor recorded is an error."""

    async def work(transport: Transport) -> tuple[AssembleRequest, Value]:
        recorded = await recorded_at(transport, scope, given.at)
        request = given.over(recorded, usual_budget)
        answer = await ask(transport, scope, request)
        if not (given.budget or recorded.budget):
            output.note(f"note: the session has not recorded a budget, so this is for {request.budget:,}; see --budget")
        return request, answer

    return with_transport(settings, work)

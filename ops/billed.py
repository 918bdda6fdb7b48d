"""The imported model calls that an agent's sessions have already paid for."""

from keepline.bus.transport import Transport
from keepline.ops.sessions import list_fleet
from keepline.pipeline.prices import Prices
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import MAX_STEPS_LISTED, State, StateRequest
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.streams import Streams

_RETRY_SECONDS = 15.0


async def billed_calls(streams: Streams, agent: str, since_ms: int) -> dict[str, list[str]]:
    """The calls' ids by session, in order. A session that ended before `since_ms` is not looked into."""
    fleet = await list_fleet(streams, Prices(), agent)
    if fleet.problems:
        raise KeeplineError("unavailable", fleet.problems[0])
    transport = Transport(streams.connection, _RETRY_SECONDS)
    return {
        row.session: await _calls_of(transport, Scope.named(agent, row.session), row.steps or 0)
        for row in fleet.rows
        if row.usage and (row.last_active or 0) >= since_ms
    }


async def _calls_of(transport: Transport, scope: Scope, steps: int) -> list[str]:
    ids = []
    for first in range(1, steps + 1, MAX_STEPS_LISTED):
        request = StateRequest(steps_from=f"step:{first}", steps=MAX_STEPS_LISTED)
        state = await transport.ask(scope, "state", request, State)
        ids += [step.asked.call for step in state.steps if step.usage and step.asked and step.asked.call]
    return ids

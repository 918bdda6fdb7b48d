"""Telling keepline how many requests passed through. No request waits for that."""

import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import anyio

from keepline.gateway.sessions import SessionPool
from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.passed import Passed, PassedReport

_GATHER_SECONDS = 2.0
_PATIENCE_SECONDS = 3.0
_MAX_AGENTS = 1000
# Assemblers take only so many requests at once, and prompts need those places more.
_AGENTS_AT_ONCE = 4
# Sending the report again would get the same answer.
_REFUSALS = ("bad_request", "forbidden", "full")

logger = logging.getLogger("keepline")


@dataclass
class _Unreported:
    """One agent's counts."""

    gathered: dict[str, Passed] = field(default_factory=dict)
    # It may have been counted although no answer came, so nothing is added to it.
    sent: PassedReport | None = None

    @property
    def requests(self) -> int:
        return sum(
            one.requests for one in (*self.gathered.values(), *(self.sent.reasons.values() if self.sent else ()))
        )


class PassedReporter:
    def __init__(self, sessions: Callable[[], Awaitable[SessionPool]]) -> None:
        self._sessions = sessions
        self._id = secrets.token_hex(8)
        self._made_ms = 0
        self._agents: dict[str, _Unreported] = {}
        self._places = anyio.Semaphore(_AGENTS_AT_ONCE)

    def add(self, agent: str, reason: str) -> None:
        if agent not in self._agents and len(self._agents) >= _MAX_AGENTS:
            _warn_of_loss(agent, 1, f"the counts of {_MAX_AGENTS:,} other agents are waiting")
            return
        gathered = self._agents.setdefault(agent, _Unreported()).gathered
        gathered[reason] = Passed(1, _now_ms()).plus(gathered.get(reason))

    async def keep_reporting(self) -> None:
        while True:
            await anyio.sleep(_GATHER_SECONDS)
            await self._report_all()

    async def finish(self) -> None:
        with anyio.move_on_after(_PATIENCE_SECONDS):
            await self._report_all()
        for agent, left in self._agents.items():
            _warn_of_loss(agent, left.requests, "keepline did not answer before the gateway ended")

    async def _report_all(self) -> None:
        async with anyio.create_task_group() as tasks:
            for agent in self._agents:
                tasks.start_soon(self._report, agent)

    async def _report(self, agent: str) -> None:
        left = self._agents[agent]
        async with self._places:
            with anyio.move_on_after(_PATIENCE_SECONDS):
                try:
                    pool = await self._sessions()
                    if left.sent:
                        await pool.report_passed(agent, left.sent)
                        left.sent = None
                    if left.gathered:
                        self._made_ms = max(_now_ms(), self._made_ms + 1)
                        left.sent, left.gathered = PassedReport(self._id, self._made_ms, left.gathered), {}
                        await pool.report_passed(agent, left.sent)
                        left.sent = None
                except KeeplineError as error:
                    if left.sent and error.code in _REFUSALS:
                        _warn_of_loss(agent, sum(one.requests for one in left.sent.reasons.values()), str(error))
                        left.sent = None
        if not left.requests:
            del self._agents[agent]


def _warn_of_loss(agent: str, requests: int, cause: str) -> None:
    said = "the dashboard may lack %d of the requests of the agent %s that passed through: %s"
    logger.warning(said, requests, quoted(agent), cause)


def _now_ms() -> int:
    return int(1000 * time.time())

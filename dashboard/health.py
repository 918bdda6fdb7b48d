"""The deployment's health, kept current for as long as a page is open. No page waits for it.

The roll call and the probes go round apart, since a probe that fails takes many seconds, and a worker that stops or
returns must show at once.
"""

import math
import time
from collections.abc import Awaitable, Callable
from typing import Generic, NamedTuple, TypeVar

import anyio
from anyio.abc import TaskGroup

from keepline.dashboard.jobs import outcome
from keepline.ops.stack import workers_for
from keepline.ops.status import Status, look, probe
from keepline.schemas.errors import KeeplineError
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import Settings

Value = TypeVar("Value")

_ROLL_CALL_SECONDS = 0.75
_REST_SECONDS, _REST_AFTER_A_PASS_SECONDS = 0.25, 2.0
# The checks end this long after the last request for a page.
_WATCHED_SECONDS = 10.0


class Health(NamedTuple):
    # None until the first roll call has ended, and while the server is away.
    status: Status | None = None
    problems: tuple[str, ...] = ()
    # In seconds.
    age: float = 0.0
    is_probed: bool = False
    lacks_nats: bool = False


class _Result(NamedTuple, Generic[Value]):
    value: Value | KeeplineError
    at: float
    # What was found over an earlier connection says nothing of the server that is there now.
    connection: int


class HealthWatch:
    def __init__(self, streams: Streams, settings: Settings, tasks: TaskGroup) -> None:
        self._streams, self._tasks = streams, tasks
        self._roles = workers_for(settings)
        self._asked_at = -math.inf
        self._is_watching = False
        self._looked: _Result[Status] | None = None
        self._probed: _Result[list[str]] | None = None

    def now(self) -> Health:
        self._asked_at = time.monotonic()
        if not self._is_watching:
            self._is_watching = True
            self._tasks.start_soon(self._watch)
        if not self._streams.connection.is_connected:
            return _without_nats("the connection to it is lost")
        looked, probed = self._looked, self._probed
        if looked is None or looked.connection != self._connection:
            return Health()
        age = time.monotonic() - looked.at
        if isinstance(found := looked.value, KeeplineError):
            if found.code == "unavailable":
                return _without_nats(found.message, age)
            return Health(None, (f"health cannot be checked: {found.message}",), age)
        if probed is None or probed.connection != self._connection:
            return Health(found, tuple(found.problems), age)
        failures = [probed.value.message] if isinstance(probed.value, KeeplineError) else probed.value
        return Health(found, (*found.problems, *failures), age, is_probed=True)

    @property
    def _connection(self) -> int:
        return self._streams.connection.stats["reconnects"]

    async def _watch(self) -> None:
        async with anyio.create_task_group() as probing:
            probing.start_soon(self._keep_probing)
            while time.monotonic() - self._asked_at < _WATCHED_SECONDS:
                self._looked = await self._result(lambda: look(self._streams, self._roles, _ROLL_CALL_SECONDS))
                if isinstance(self._looked.value, KeeplineError):
                    self._probed = None
                await anyio.sleep(_REST_SECONDS)
            probing.cancel_scope.cancel()
        # The next page may be opened hours from now.
        self._looked, self._probed, self._is_watching = None, None, False

    async def _keep_probing(self) -> None:
        while True:
            self._probed = probed = await self._result(lambda: probe(self._streams, set()))
            await anyio.sleep(_REST_SECONDS if probed.value else _REST_AFTER_A_PASS_SECONDS)

    async def _result(self, check: Callable[[], Awaitable[Value]]) -> _Result[Value]:
        connection = self._connection
        return _Result(await outcome(check), time.monotonic(), connection)


def _without_nats(cause: str, age: float = 0.0) -> Health:
    """Nothing else can be known then, so nothing else is blamed."""
    return Health(None, (f"NATS does not answer: {cause}. Is the server running?",), age, lacks_nats=True)

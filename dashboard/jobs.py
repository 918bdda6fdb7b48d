"""Work that may outlast the request for a page. The page says that it is waiting, and asks again."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import anyio
from anyio.abc import TaskGroup

from keepline.pipeline.caches import SizedCache
from keepline.schemas.errors import KeeplineError

Value = TypeVar("Value")

# How long a page waits before it is sent without the result.
PATIENCE_SECONDS = 1.5
_MOST_RUNNING = 8
# Work that repeats rests this many times as long as it takes, so watching a large fleet does not load it.
_REST = 4
_REST_AFTER_A_FAULT_SECONDS = 1.0
# A page says so if it shows a result that should have been replaced this long ago.
_OVERDUE_SECONDS = 5.0


@dataclass
class Job(Generic[Value]):
    """The newest result, or why there is none. With neither, the first run has not ended."""

    value: Value | None = None
    error: KeeplineError | None = None
    fresh_until: float = 0.0
    ended: anyio.Event | None = field(default=None, repr=False)
    made_at: float = field(default_factory=time.monotonic)
    overdue_at: float = math.inf
    # How long the last run without a fault took.
    seconds: float = 0.0

    @property
    def age(self) -> float:
        """In seconds. A result is shown until the next is there, so after a pause it may be very old."""
        return time.monotonic() - self.made_at

    @property
    def is_overdue(self) -> bool:
        return self.value is not None and time.monotonic() > self.overdue_at


async def outcome(work: Callable[[], Awaitable[Value]]) -> Value | KeeplineError:
    """One page's failure must not end the server."""
    try:
        return await work()
    except Exception as error:
        cause = error
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        if isinstance(cause, KeeplineError):
            return cause
        logging.getLogger("keepline").exception("the dashboard failed")
        return KeeplineError("internal", f"the dashboard failed with {type(cause).__name__}")


class Jobs(Generic[Value]):
    def __init__(
        self, tasks: TaskGroup, held: int, fresh_seconds: float, is_whole: Callable[[Value], bool] = lambda _: True
    ) -> None:
        """A result that is not whole counts as a fault: it is shown, and soon tried again."""
        self._is_whole = is_whole
        self._tasks = tasks
        self._jobs: SizedCache[Hashable, Job[Value]] = SizedCache(held)
        self._fresh_seconds = fresh_seconds
        self._running = 0

    async def get(self, key: Hashable, work: Callable[[], Awaitable[Value]], wait: bool = True) -> Job[Value]:
        """Run `work`, unless its result is fresh or it is running already."""
        job = self._jobs.get(key) or Job()
        if job.ended is None and time.monotonic() >= job.fresh_until and self._running < _MOST_RUNNING:
            job.ended, self._running = anyio.Event(), self._running + 1
            self._jobs.put(key, job, 1)
            self._tasks.start_soon(self._run, job, job.ended, work)
        if job.ended and wait:
            with anyio.move_on_after(PATIENCE_SECONDS):
                await job.ended.wait()
        return job

    async def _run(self, job: Job[Value], ended: anyio.Event, work: Callable[[], Awaitable[Value]]) -> None:
        began = time.monotonic()
        result = await outcome(work)
        job.value, job.error = (None, result) if isinstance(result, KeeplineError) else (result, None)
        job.made_at = now = time.monotonic()
        if isinstance(result, KeeplineError) or not self._is_whole(result):
            job.fresh_until = now + _REST_AFTER_A_FAULT_SECONDS
        else:
            # One slow run may only have waited for a worker to return. Two in a row show what the work costs.
            job.fresh_until = now + max(self._fresh_seconds, _REST * min(job.seconds, now - began))
            job.seconds = now - began
        job.overdue_at = job.fresh_until + 2 * (now - began) + _OVERDUE_SECONDS
        job.ended, self._running = None, self._running - 1
        ended.set()

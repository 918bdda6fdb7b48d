"""Work that may outlast the request for a page. The page says that it is waiting, and asks again."""

import logging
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
# Work that repeats rests this many times as long as it took, so watching a large fleet does not load it.
_REST = 4


@dataclass
class Job(Generic[Value]):
    """The newest result, or why there is none. With neither, the first run has not ended."""

    value: Value | None = None
    error: KeeplineError | None = None
    fresh_until: float = 0.0
    ended: anyio.Event | None = field(default=None, repr=False)


class Jobs(Generic[Value]):
    def __init__(self, tasks: TaskGroup, held: int, fresh_seconds: float) -> None:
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
        try:
            job.value, job.error = await work(), None
        except KeeplineError as error:
            job.value, job.error = None, error
        except Exception as error:
            # One page's failure must not end the server.
            logging.getLogger("keepline").exception("the dashboard failed")
            job.value, job.error = None, KeeplineError("internal", f"the dashboard failed with {type(error).__name__}")
        now = time.monotonic()
        job.fresh_until = now + (1.0 if job.error else max(self._fresh_seconds, _REST * (now - began)))
        job.ended, self._running = None, self._running - 1
        ended.set()

"""Processes beside a worker, for long work. A thread would share the interpreter's lock with everybody's turns."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import anyio.to_process

Value = TypeVar("Value")

_IDLE_SECONDS = 60


class SideProcesses:
    """They start on first use, and end after a minute without work, since each holds a tokenizer of its own."""

    def __init__(self, most: int) -> None:
        self._limiter = anyio.CapacityLimiter(most)
        self._started = self._calls = 0
        self._last_used = 0.0

    async def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Calls are taken in the order in which they come. Cancelling one kills its process."""
        self._calls += 1
        self._started = max(self._started, min(self._calls, int(self._limiter.total_tokens)))
        try:
            return await anyio.to_process.run_sync(function, *arguments, cancellable=True, limiter=self._limiter)
        finally:
            self._calls, self._last_used = self._calls - 1, time.monotonic()

    async def end_when_idle(self) -> None:
        while True:
            await anyio.sleep(_IDLE_SECONDS / 4)
            while self._started and not self._calls and time.monotonic() - self._last_used > _IDLE_SECONDS:
                self._started -= 1
                with suppress(anyio.BrokenWorkerProcess):
                    await anyio.to_process.run_sync(os._exit, 0, cancellable=True, limiter=self._limiter)

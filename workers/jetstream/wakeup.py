"""Waiting for a condition that other tasks make true."""

import asyncio
import math
import time
from collections.abc import Callable


class Wakeup:
    """Unlike anyio's Event it can be used again, and unlike its Condition it needs no lock.

    It is made of the futures that nats-py's loop provides. A turn waits here several times, and an Event in a cancel
    scope costs several times as much.
    """

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiters)

    def notify(self) -> None:
        for waiter in self._waiters:
            _wake(waiter)

    async def wait(self, seconds: float = math.inf) -> None:
        """Until the next `notify`, or for `seconds` at most."""
        loop = asyncio.get_running_loop()
        self._waiters.append(waiter := loop.create_future())
        timer = loop.call_later(seconds, _wake, waiter) if seconds < math.inf else None
        try:
            await waiter
        finally:
            self._waiters.remove(waiter)
            if timer:
                timer.cancel()

    async def until(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        """False if `seconds` have passed first."""
        deadline = time.monotonic() + seconds
        while not condition():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            await self.wait(left)
        return True


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)

"""Trying again after a failure that may pass."""

import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from keepline.bus.requester import NoAnswer
from keepline.schemas.errors import KeeplineError

Value = TypeVar("Value")


async def retry(
    attempt: Callable[[], Awaitable[Value]],
    seconds: float,
    when: Callable[[KeeplineError], bool] = lambda error: isinstance(error, NoAnswer),
    on_failure: Callable[[KeeplineError], None] = lambda error: None,
) -> Value:
    """Call `attempt` until it succeeds, with pauses that grow to half a second.

    An error is raised if `when` is false for it, or once `seconds` are over; `math.inf` never gives up.
    `on_failure` is shown each error that leads to another attempt.
    """
    deadline, pause = time.monotonic() + seconds, 0.02
    while True:
        try:
            return await attempt()
        except KeeplineError as error:
            if not when(error) or time.monotonic() + pause > deadline:
                raise
            on_failure(error)
        # Jitter keeps a crowd of callers from coming back at the same moment, even if all of them seeded `random`.
        await anyio.sleep(pause * random.SystemRandom().uniform(0.5, 1))
        pause = min(pause * 2, 0.5)

"""An assembler's place in its shard's queue group."""

from collections.abc import Awaitable, Callable, Container, Mapping

import anyio
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from keepline.bus.connection import drain, skip_the_queue

QUEUE = "assemblers"

Handler = Callable[[Msg], Awaitable[None]]


class RequestQueue:
    def __init__(self, connection: Connection, handlers: Mapping[str, Handler], quick: Handler) -> None:
        """`quick` is the one among the `handlers` that never waits for the server."""
        self._connection, self._handlers, self._quick = connection, handlers, quick
        self._taken: dict[str, Subscription] = {}
        self._changing = anyio.Lock()

    async def take(self, subjects: Container[str]) -> None:
        """Take requests on these subjects and no others. Those that were on their way are handed over first."""
        async with self._changing, anyio.create_task_group() as tasks:
            for subject, handler in self._handlers.items():
                if subject in subjects and subject not in self._taken:
                    self._taken[subject] = await self._connection.subscribe(subject, QUEUE, handler)
                    if handler == self._quick:
                        skip_the_queue(self._connection, self._taken[subject])
                elif subject not in subjects and subject in self._taken:
                    tasks.start_soon(drain, self._taken.pop(subject))

    async def leave(self, subject: str) -> None:
        if subject in self._taken:
            await drain(self._taken.pop(subject))

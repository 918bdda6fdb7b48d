"""What NATS alone costs: nats-py's own request and JetStream publish, with nothing of keepline on the path."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

import nats.errors
from nats.aio.client import Client as Connection
from nats.js.errors import NotFoundError

from keepline.ops.supervisor import Supervisor

_REQUEST_SECONDS = 20
_START_SECONDS = 60


class Floor:
    def __init__(self, connection: Connection, run: str, pid: int) -> None:
        self.pid = pid
        self._connection = connection
        self._jetstream = connection.jetstream(timeout=_REQUEST_SECONDS)
        self._run = run

    async def request(self, size: int = 0) -> bytes:
        return await self.ask(f"{self._run}.request", b"%d" % size if size else b"")

    async def ask(self, subject: str, body: bytes) -> bytes:
        return (await self._connection.request(subject, body, _REQUEST_SECONDS)).data

    async def publish(self, body: bytes, lane: int = 0) -> None:
        await self._jetstream.publish(f"{self._run}.events.{lane}", body)

    async def request_after_last_message(self) -> bytes:
        """The two round trips of a prompt that must reflect every event of its session."""
        await self._jetstream.get_last_msg(self._run, f"{self._run}.events.0")
        return await self.request()


@asynccontextmanager
async def running_floor(connection: Connection, url: str, run: str) -> AsyncIterator[Floor]:
    """A responder, and a stream on disk with as many replicas as EVENTS. Both are gone afterwards."""
    jetstream = connection.jetstream(timeout=_REQUEST_SECONDS)
    replicas = 1
    for name in ("EVENTS_0", "EVENTS"):
        with suppress(NotFoundError):
            replicas = (await jetstream.stream_info(name)).config.num_replicas or 1
    with closing(Supervisor()) as supervisor:
        command = [sys.executable, "-P", "-m", "keepline.loadtest.speed.responder", f"{run}.request"]
        # In the environment, because a URL may hold a password.
        supervisor.start("responder", command, {**os.environ, "KEEPLINE_URL": url})
        await jetstream.add_stream(name=run, subjects=[f"{run}.events.*"], num_replicas=replicas)
        try:
            floor = Floor(connection, run, supervisor.pid("responder"))
            await _until_answered(floor)
            yield floor
        finally:
            await jetstream.delete_stream(run)


async def _until_answered(floor: Floor) -> None:
    async with asyncio.timeout(_START_SECONDS):
        while True:
            try:
                await floor.request()
                return
            except nats.errors.NoRespondersError:
                await asyncio.sleep(0.05)

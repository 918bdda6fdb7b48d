"""What every worker shares: a FastStream app for its connection, its signals and its life cycle."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import anyio
from nats.aio.client import Client as Connection

from keepline.client.connection import reconnect_options, servers_of
from keepline.workers.loop import run_loop
from keepline.workers.settings import Settings
from keepline.workers.streams import Streams

DRAIN_SECONDS = 10

log = logging.getLogger("keepline")


class Worker(Protocol):
    async def run(self) -> None:
        """Work until cancelled."""

    async def drain(self) -> None:
        """Take no more work, and finish what was taken. `run` is cancelled afterwards."""


Build = Callable[[Streams, Settings], Awaitable[Worker]]


def serve(name: str, settings: Settings, build: Build) -> None:
    """Run one worker until SIGTERM or SIGINT."""
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s {name} %(levelname)s %(message)s")
    # Long work goes to threads; a short interval keeps them from holding up the event loop.
    sys.setswitchinterval(0.0005)
    run_loop(lambda: _serve(name, settings, build))


async def _serve(name: str, settings: Settings, build: Build) -> None:
    # FastStream takes half a second to import, which only a running worker should pay.
    from faststream import FastStream
    from faststream.nats import NatsBroker

    async def note(error: Exception) -> None:
        log.warning("NATS: %s", str(error) or type(error).__name__)

    broker = NatsBroker(
        servers_of(settings.url), name=f"keepline-{name}", error_cb=note, logger=None, **reconnect_options()
    )
    app = FastStream(broker, logger=None)
    started: list[Worker] = []

    async def work() -> None:
        connection = await broker.connect()
        tolerate_bad_bytes(connection)
        streams = Streams(connection, settings)
        await streams.ensure()
        started.append(await build(streams, settings))
        log.info("started")
        await started[0].run()

    async with anyio.create_task_group() as life:
        working: list[asyncio.Task[None]] = []

        @app.after_startup
        async def start() -> None:
            working.append(asyncio.create_task(work()))
            life.start_soon(_outcome, working[0])

        @app.on_shutdown
        async def stop() -> None:
            with anyio.move_on_after(DRAIN_SECONDS):
                for worker in started:
                    await worker.drain()
            for task in working:
                task.cancel()
                await asyncio.wait([task])

        await app.run()


async def _outcome(task: asyncio.Task[None]) -> None:
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


def tolerate_bad_bytes(connection: Connection) -> None:
    """nats-py stops reading for good at a subject or status line that is not UTF-8, and a stream would resend it."""
    build, process = connection._build_message, connection._process_headers

    def mended(raw: bytes) -> bytes:
        return raw if raw.isascii() else raw.decode(errors="backslashreplace").encode()

    def build_message(sid: int, subject: bytes, reply: bytes, data: bytes, headers: Any) -> Any:
        return build(sid, mended(subject), mended(reply), data, headers)

    async def process_headers(headers: bytes) -> Any:
        try:
            return await process(headers)
        except (UnicodeError, IndexError):
            return None

    connection._build_message = build_message  # type: ignore[method-assign]
    connection._process_headers = process_headers  # type: ignore[method-assign]

"""What every worker shares: a FastStream app for its connection, its signals and its life cycle."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import Awaitable, Callable
from typing import NoReturn, Protocol

import anyio
from nats.aio.client import Client as Connection

from keepline.schemas.errors import KeeplineError
from keepline.workers import health
from keepline.workers.endpoints import serving_endpoints
from keepline.workers.following import answer_following
from keepline.workers.logs import start_logging
from keepline.workers.loop import run_loop
from keepline.workers.presence import answer_roll_calls
from keepline.workers.settings import Settings, stray_variables
from keepline.workers.streams import Streams

_BEAT_SECONDS = 0.25
_COLLECT_AFTER = (10_000, 10, 1000)

log = logging.getLogger("keepline")


class Worker(Protocol):
    async def run(self) -> None:
        """Work until cancelled."""

    async def drain(self) -> None:
        """Take no more work, and finish what was taken. `run` is cancelled afterwards."""


Build = Callable[[Streams, Settings], Awaitable[Worker]]


def serve(name: str, settings: Settings, build: Build) -> None:
    """Run one worker until SIGTERM or SIGINT. A failure is logged, and ends the process with status 1."""
    start_logging(name, settings)
    for warning in stray_variables():
        log.warning(warning)
    os.umask(0o077)
    # Long work goes to threads; a short interval keeps them from holding up the event loop.
    sys.setswitchinterval(0.0005)
    health.set_unready(health.STARTING, "life")
    try:
        with serving_endpoints(settings.http):
            run_loop(lambda: _serve(name, settings, build))
    except KeeplineError as error:
        log.error("%s", error)
        sys.exit(1)
    except Exception:
        log.exception("the worker failed")
        sys.exit(1)
    log.info("stopped")


async def _serve(name: str, settings: Settings, build: Build) -> None:
    # FastStream takes half a second to import, which only a running worker should pay.
    from faststream import FastStream

    from keepline.workers.broker import Broker

    broker = Broker(name, settings)
    app = FastStream(broker, logger=None)
    connections: list[Connection] = []
    started: list[Worker] = []
    working: list[asyncio.Task[None]] = []

    async def work() -> None:
        connections.append(await broker.connect())
        await answer_roll_calls(connections[0], name, settings)
        streams = Streams(connections[0], settings)
        await streams.ensure()
        await answer_following(streams)
        started.append(await build(streams, settings))
        _calm_the_collector()
        health.set_ready("life")
        log.info("started")
        await started[0].run()

    async with anyio.create_task_group() as life:
        life.start_soon(_keep_watch, connections)

        @app.after_startup
        async def start() -> None:
            working.append(asyncio.create_task(work()))
            life.start_soon(_outcome, working[0])

        @app.on_shutdown
        async def stop() -> None:
            health.set_unready("draining", "life")
            with anyio.move_on_after(settings.drain_seconds) as drain:
                for worker in started:
                    await worker.drain()
            if drain.cancelled_caught:
                log.warning("not drained after %g s; the work in hand is left for a retry", settings.drain_seconds)
            for task in working:
                while not task.done():
                    # nats-py swallows a cancellation here and there.
                    task.cancel()
                    await asyncio.wait([task], timeout=1)

        await app.run()
        life.cancel_scope.cancel()


def _calm_the_collector() -> None:
    """A full collection stops a worker for as long as it takes to visit every cached view, so make them rare."""
    gc.freeze()
    gc.set_threshold(*_COLLECT_AFTER)


async def _keep_watch(connections: list[Connection]) -> NoReturn:
    while True:
        health.beat()
        if connections and connections[0].is_connected:
            health.set_ready("nats")
        elif connections:
            health.set_unready("not connected to NATS", "nats")
        await asyncio.sleep(_BEAT_SECONDS)


async def _outcome(task: asyncio.Task[None]) -> None:
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()

"""What every worker shares: a FastStream app for its connection, its signals and its life cycle."""

import logging
import os
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, NoReturn, Protocol

import anyio
from anyio.abc import TaskGroup

from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import FOLLOWING
from keepline.schemas.subjects import EVERY_SESSION
from keepline.workers.conditional import answer_following
from keepline.workers.jetstream import roster
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime import health, roll_call
from keepline.workers.runtime.collector import collect_by_the_clock
from keepline.workers.runtime.endpoints import serving_endpoints
from keepline.workers.runtime.exporting import exporting_traces
from keepline.workers.runtime.logs import start_logging
from keepline.workers.runtime.loop import run_loop
from keepline.workers.settings import Settings, stray_variables

if TYPE_CHECKING:
    from keepline.workers.broker import Broker

_BEAT_SECONDS = 0.25

logger = logging.getLogger("keepline")


class Worker(Protocol):
    async def run(self) -> None:
        """Work until cancelled."""

    async def drain(self) -> None:
        """Take no more work, and finish what was taken. `run` is cancelled afterwards."""


Build = Callable[[Streams, Settings, "Broker"], Awaitable[Worker]]


def serve(name: str, settings: Settings, build: Build) -> None:
    """Run one worker until SIGTERM or SIGINT. A failure is logged, and ends the process with status 1."""
    start_logging(name, settings)
    for warning in stray_variables():
        logger.warning(warning)
    os.umask(0o077)
    # Long work goes to threads; a short interval keeps them from holding up the event loop.
    sys.setswitchinterval(0.0005)
    health.set_unready(health.STARTING, "life")
    try:
        with serving_endpoints(settings.http), exporting_traces(name):
            run_loop(lambda: _serve(name, settings, build))
    except KeeplineError as error:
        logger.error("%s", error)
        sys.exit(1)
    except Exception:
        logger.exception("the worker failed")
        sys.exit(1)
    logger.info("stopped")


async def _serve(name: str, settings: Settings, build: Build) -> None:
    # FastStream takes half a second to import, which only a running worker should pay.
    from faststream import FastStream

    from keepline.workers.broker import Broker

    broker = Broker(name, settings)
    app = FastStream(broker, logger=None)
    started: list[Worker] = []
    working, told_to_stop, stopped = anyio.CancelScope(), anyio.Event(), anyio.Event()

    async def work(tasks: TaskGroup) -> None:
        streams = Streams(await broker.connect(), settings)
        await broker.answer(roll_call.SUBJECT, "", broker.peers.answer_roll_call)
        tasks.start_soon(broker.peers.run)
        await streams.ensure()
        following = EVERY_SESSION.subject(FOLLOWING, streams.shard)
        await broker.answer(following, "following", partial(answer_following, streams))
        started.append(await build(streams, settings, broker))
        tasks.start_soon(collect_by_the_clock)
        tasks.start_soon(roster.hold_a_place, streams, broker.peers.me, told_to_stop)
        health.set_ready("life")
        logger.info("started")
        await started[0].run()

    async def work_until_stopped() -> None:
        with working:
            async with anyio.create_task_group() as tasks:
                await work(tasks)
                tasks.cancel_scope.cancel()
        if not working.cancel_called:
            # A process that stays up without working would keep its share of the requests, and never be restarted.
            life.cancel_scope.cancel()
        stopped.set()

    async with anyio.create_task_group() as life:
        life.start_soon(_keep_watch, broker)

        @app.after_startup
        async def start() -> None:
            life.start_soon(work_until_stopped)

        @app.on_shutdown
        async def stop() -> None:
            health.set_unready("draining", "life")
            told_to_stop.set()
            with anyio.move_on_after(settings.drain_seconds) as drain:
                for worker in started:
                    await worker.drain()
            if drain.cancelled_caught:
                logger.warning("not drained after %g s; the work in hand is left for a retry", settings.drain_seconds)
            working.cancel()
            await stopped.wait()

        await app.run()
        life.cancel_scope.cancel()
    if not working.cancel_called:
        raise KeeplineError("internal", f"the {name} stopped working without being told to")


async def _keep_watch(broker: "Broker") -> NoReturn:
    while True:
        health.beat()
        if broker.link and broker.link.is_connected:
            health.set_ready("nats")
        elif broker.link:
            health.set_unready("not connected to NATS", "nats")
        await anyio.sleep(_BEAT_SECONDS)

"""Running the gateway on a socket."""

import logging
from collections.abc import Awaitable, Callable, Generator, Mapping
from contextlib import contextmanager

import anyio
import uvicorn

from keepline.gateway.app import Gateway
from keepline.gateway.errors import UNREACHABLE
from keepline.gateway.totals import RequestTotals
from keepline.gateway.upstream import Route
from keepline.pipeline.text.vocabularies import encoding
from keepline.schemas.errors import KeeplineError
from keepline.workers.runtime import health
from keepline.workers.runtime.sockets import listening, url_of
from keepline.workers.settings import Settings

_CHECK_SECONDS = 2.0
# Longer than SDKs and load balancers keep an idle connection, so that it is they who close it.
_IDLE_SECONDS = 120
_MAX_HEADER_BYTES = 256 * 1024

logger = logging.getLogger("keepline")


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        """The caller decides what a signal means."""
        yield


async def serve(
    settings: Settings, until: Callable[[str], Awaitable[object]], routes: Mapping[str, Route] | None = None
) -> RequestTotals:
    """Serve while `until(url)` runs. Requests that are open when it returns get `drain_seconds` to finish."""
    gateway = Gateway(settings, routes)
    # It takes most of a second, in which the first request would hold up all others.
    encoding("o200k_base")
    config = uvicorn.Config(
        gateway,
        http="h11",
        ws="none",
        lifespan="off",
        # A path may hold a key. The provider's own Date and Server headers are passed on.
        access_log=False,
        date_header=False,
        server_header=False,
        proxy_headers=False,
        log_config=None,
        log_level="critical",
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=max(round(settings.drain_seconds), 1),
        h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
    )
    server = _Server(config)
    with listening(*settings.gateway.address, "gateway") as listener:
        try:
            async with anyio.create_task_group() as serving, anyio.create_task_group() as watching:
                serving.start_soon(server.serve, [listener])
                watching.start_soon(_watch_the_pipeline, gateway, settings)
                watching.start_soon(gateway.reporter.keep_reporting)
                await until(url_of(listener))
                watching.cancel_scope.cancel()
                health.set_unready("draining", "gateway")
                server.should_exit = True
        finally:
            with anyio.CancelScope(shield=True):
                await gateway.close()
    return gateway.totals


async def _watch_the_pipeline(gateway: Gateway, settings: Settings) -> None:
    """A gateway that may pass requests through is ready without the pipeline."""
    fault = health.Fault("gateway")
    while True:
        health.beat()
        try:
            with anyio.move_on_after(health.STUCK_SECONDS / 2):
                await (await gateway.sessions()).client.session("gateway", "_").state()
                gateway.is_resting = False
            fault.clear()
        except KeeplineError as error:
            if error.code in UNREACHABLE and not settings.gateway.passes_through:
                fault.report(error)
        await anyio.sleep(_CHECK_SECONDS)

"""`keepline gateway`, and the gateway of `keepline up`."""

import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated

import anyio
import typer

from keepline.cli import options, output
from keepline.ops.stack import Stack, claim_port
from keepline.ops.usual_places import accepts
from keepline.schemas.errors import KeeplineError
from keepline.schemas.limits import MAX_BUDGET
from keepline.workers.runtime.exporting import exporting_traces
from keepline.workers.runtime.logs import start_logging
from keepline.workers.runtime.loop import run_loop
from keepline.workers.settings import Settings, load_settings

commands = typer.Typer()

Budget = Annotated[
    int | None,
    typer.Option(min=1, max=MAX_BUDGET, help="The most tokens in a prompt. Default: from the model's window."),
]
Upstream = Annotated[
    str | None, typer.Option(help="The provider's URL, to which a request's path is added. Default: by provider.")
]

Shadow = Annotated[
    bool, typer.Option("--shadow", help="Change no request, and report what keepline would have sent and saved.")
]

_START_SECONDS = 120


@commands.command()
def gateway(
    listen: Annotated[str | None, typer.Option(help="HOST:PORT. Default: 127.0.0.1:8787.")] = None,
    budget: Budget = None,
    upstream: Upstream = None,
    shadow: Shadow = False,
    url: options.Url = None,
    config: options.Config = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, with keepline's prompt in place of a history that is too long."""
    from keepline.gateway.server import serve
    from keepline.workers.runtime.endpoints import serving_endpoints

    settings = load_settings(
        config,
        url=url,
        gateway_listen=listen,
        gateway_budget=budget,
        gateway_upstream=upstream,
        gateway_shadow=shadow or None,
    )
    start_logging("gateway", settings)

    async def until_stopped(address: str) -> None:
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            output.say(f"ready {address}")
            await anext(signals)

    with serving_endpoints(settings.http), exporting_traces("gateway"):
        # Parsing a long history sets off the collector, which need not walk all that was imported each time.
        gc.freeze()
        totals = run_loop(lambda: serve(settings, until_stopped))
    if summary := totals.summary():
        logging.getLogger("keepline").info("%s", summary)


@contextmanager
def gateway_beside(stack: Stack, settings: Settings, environment: Mapping[str, str]) -> Iterator[str]:
    """A gateway that is restarted like the stack's workers, and stops before them. Gives its URL, if one is wanted."""
    if not settings.gateway.listen:
        yield ""
        return
    host, port = settings.gateway.address
    port = port or claim_port()
    listen = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    variables = {**os.environ, **environment}
    if settings.http.listen:
        probes, first = settings.http.address
        variables["KEEPLINE_HTTP_LISTEN"] = f"{probes}:{first + len(stack.workers)}"
    if accepts(host, port):
        raise KeeplineError("conflict", f"the gateway cannot listen on {listen}: another program does")
    command = [sys.executable, "-P", "-m", "keepline.cli", "gateway", "--listen", listen, "--url", stack.url]
    stack.supervisor.start("gateway", command, variables)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not accepts(host, port):
            if stack.supervisor.has_died("gateway") or time.monotonic() > deadline:
                raise KeeplineError("unavailable", "the gateway did not start; its log is above")
            time.sleep(0.05)
        yield f"http://{listen}"
    finally:
        stack.stop("gateway")

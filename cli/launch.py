"""`keepline run`: one command behind a gateway of its own."""

import logging
import os
import shutil
import signal
import sys
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import anyio
import typer
from msgspec.structs import replace

from keepline.bus import local_token
from keepline.bus.access import Access
from keepline.bus.connection import DEFAULT_URL
from keepline.cli import options, output
from keepline.cli.gateway import Budget, Shadow, Upstream, accepts
from keepline.ops.repository import LOCAL_AGENT, space_named
from keepline.ops.shared_stack import is_kept, shared_stack
from keepline.ops.stack import make_private
from keepline.schemas.errors import KeeplineError, quoted
from keepline.workers.runtime.exporting import exporting_traces
from keepline.workers.runtime.loop import run_loop
from keepline.workers.settings import Settings, load_settings

if TYPE_CHECKING:
    from keepline.gateway.launch import Launch

commands = typer.Typer()

_NOTHING_CAME = "no turn came through the gateway. If the command made some, its own settings name a base URL"


@commands.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(help="The agent's command, after --.", show_default=False)],
    budget: Budget = None,
    upstream: Upstream = None,
    shadow: Shadow = False,
    space: options.Space = None,
    agent: Annotated[
        str | None,
        typer.Option(help=f"The agent's name. Default: the command's, or {LOCAL_AGENT} with --space."),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(help="The folder for a stack that has to be started. Default: ~/.local/share/keepline."),
    ] = None,
    url: options.Url = None,
    config: options.Config = None,
) -> None:
    """Run codex, opencode, pi, hermes, claude or another command through keepline."""
    from keepline.gateway.launch import Launcher
    from keepline.gateway.server import serve

    settings = load_settings(
        config,
        url=url,
        gateway_budget=budget,
        gateway_upstream=upstream,
        gateway_shadow=shadow or None,
        gateway_agent=agent,
    )
    space = "" if space is None else space_named(space)
    if not shutil.which(command[0]):
        raise KeeplineError("not_found", f"there is no command {quoted(command[0])}")
    launcher = Launcher(command, os.environ, has_upstream=bool(settings.gateway.upstream))
    for doubt in launcher.doubts:
        output.note(f"keepline: {doubt}")
    folder = data or Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "keepline"
    make_private(folder)
    # The terminal is the command's.
    logging.basicConfig(filename=folder / "gateway.log", format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("keepline").setLevel(settings.log.level.upper())
    statuses = []

    async def run_command(gateway: str) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            statuses.append(await _run(launcher.pointed_at(gateway, Path(scratch))))

    # A stack that another `keepline run` started must be joined, or it would end with that command.
    one_runs = not data and not is_kept(folder) and _is_ours_on_the_usual_port(settings)
    is_named = url is not None or settings.url != DEFAULT_URL
    environment = {**os.environ, **({"KEEPLINE_CONFIG": str(config.absolute())} if config else {})}
    with nullcontext(settings.url) if is_named or one_runs else shared_stack(folder, environment) as stack_url:
        agent = settings.gateway.agent or (LOCAL_AGENT if space else Path(command[0]).stem)
        routes = {key: route._replace(space=space) for key, route in launcher.routes.items()}
        gateway = replace(settings.gateway, listen="127.0.0.1:0", keys=(), limits={}, agent=agent)
        with exporting_traces("gateway", lambda warning: output.note(f"keepline: {warning}")):
            totals = run_loop(lambda: serve(replace(settings, url=stack_url, gateway=gateway), run_command, routes))
    output.note(f"keepline: {totals.summary() or _NOTHING_CAME}")
    raise typer.Exit(statuses[0])


def _is_ours_on_the_usual_port(settings: Settings) -> bool:
    """Any user can listen there. A server counts if this user started it, or has been given a way to sign in."""
    usual = urlsplit(DEFAULT_URL)
    host, port = usual.hostname or "", usual.port or 0
    return local_token.is_served(port) or (settings.nats != Access() and accepts(host, port))


async def _run(launch: "Launch") -> int:
    """The exit status, as a shell gives it."""
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        try:
            process = await anyio.open_process(
                launch.command, env=launch.environment, stdin=None, stdout=None, stderr=None
            )
        except OSError as error:
            output.note(f"keepline: cannot run {quoted(launch.command[0])}: {error.strerror}")
            return 126

        async def pass_on_signals() -> None:
            async for number in signals:
                # A terminal sends Ctrl-C to the command itself.
                if number != signal.SIGINT or not sys.stdin.isatty():
                    with suppress(ProcessLookupError):
                        process.send_signal(number)

        async with process, anyio.create_task_group() as tasks:
            tasks.start_soon(pass_on_signals)
            status = await process.wait()
            tasks.cancel_scope.cancel()
    return status if status >= 0 else 128 - status

"""`keepline run`: one command behind a gateway of its own."""

import logging
import os
import shlex
import shutil
import signal
import sys
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import anyio
import typer
from msgspec.structs import replace

from keepline.bus.access import without_secrets
from keepline.bus.connection import DEFAULT_URL
from keepline.cli import options, output
from keepline.cli.connect import names_a_server, stack_environment
from keepline.cli.gateway import Budget, Shadow, Upstream
from keepline.ops import usual_places
from keepline.ops.repository import LOCAL_AGENT, space_named
from keepline.ops.shared_stack import shared_stack
from keepline.ops.stack import make_private
from keepline.schemas.errors import KeeplineError, quoted
from keepline.workers.runtime.exporting import exporting_traces
from keepline.workers.runtime.loop import run_loop
from keepline.workers.settings import load_settings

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
    folder = data or usual_places.data_folder()
    make_private(folder)
    # The terminal is the command's.
    logging.basicConfig(filename=folder / "gateway.log", format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("keepline").setLevel(settings.log.level.upper())
    statuses = []

    async def run_command(gateway: str) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            statuses.append(await _run(launcher.pointed_at(gateway, Path(scratch))))

    is_named = url is not None or settings.url != DEFAULT_URL
    has_a_server = is_named or (not data and usual_places.is_ours_on_the_port(settings, beside=folder))
    # Programs find the usual port without being told, so a folder that was set apart stays off it.
    own_stack = shared_stack(folder, stack_environment(config), 0 if data else usual_places.PORT)
    with nullcontext(settings.url) if has_a_server else own_stack as stack_url:
        name = Path(command[0]).stem
        agent = settings.gateway.agent or (LOCAL_AGENT if space else name)
        routes = {
            key: route._replace(space=space, command=name, project=_working_folder())
            for key, route in launcher.routes.items()
        }
        gateway = replace(settings.gateway, listen="127.0.0.1:0", keys=(), limits={}, agent=agent)
        with exporting_traces("gateway", lambda warning: output.note(f"keepline: {warning}")):
            totals = run_loop(lambda: serve(replace(settings, url=stack_url, gateway=gateway), run_command, routes))
    output.note(f"keepline: {totals.summary() or _NOTHING_CAME}")
    if totals.first_session:
        flags = ["--config", str(config.absolute())] if config else []
        if url is not None:
            flags += ["--url", without_secrets(url)]
        elif not has_a_server and (stack_url != DEFAULT_URL or names_a_server(config)):
            flags += ["--data", str(folder.absolute())]
        output.note("\n  ".join(["To look at it:", *_ways_to_look(totals.first_session, flags)]))
    raise typer.Exit(statuses[0])


def _ways_to_look(names: tuple[str, str], flags: list[str]) -> list[str]:
    """Commands that can be pasted. One with a control character could not be, once it is made harmless."""
    end_of_options = ["--"] if any(name.startswith("-") for name in names) else []
    ways = (["sessions", *flags], ["dashboard", *flags], ["explain", *flags, *end_of_options, *names])
    return [line for way in ways if output.harmless(line := shlex.join(["keepline", *way])) == line]


def _working_folder() -> str:
    """Empty if it has been deleted."""
    with suppress(OSError):
        return str(Path.cwd())
    return ""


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

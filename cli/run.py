"""Commands that run keepline: `up`, `worker`, and `accounts` for the server."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from keepline.cli import options, output
from keepline.cli.gateway import gateway_beside
from keepline.ops.shared_stack import offered
from keepline.ops.stack import Stack, make_private
from keepline.schemas.errors import bad_request, quoted
from keepline.workers.runtime.logs import start_logging
from keepline.workers.settings import load_settings

commands = typer.Typer()

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Stopped(KeyboardInterrupt):
    """A plain KeyboardInterrupt that passes through `exec`, as in an import, makes Python die of SIGINT at its exit."""


@commands.command()
def up(
    data: Annotated[Path, typer.Option(help="The folder for the streams and the store.")] = Path("keepline-data"),
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on loopback; 0 picks a free one.")] = 4222,
    workers: Annotated[int, typer.Option(min=1, max=64, help="The number of classifiers, and of assemblers.")] = 1,
    gateway: Annotated[str | None, typer.Option(help="Also run a gateway, on this HOST:PORT.")] = None,
    is_open: Annotated[bool, typer.Option("--open", help="Make no token: let in every user of this machine.")] = False,
    config: options.Config = None,
) -> None:
    """Run nats-server on loopback and all workers, until interrupted."""
    settings = load_settings(config, gateway_listen=gateway)
    settings.rules()
    start_logging("up", settings)
    os.umask(0o077)
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt)
    environment = {"KEEPLINE_CONFIG": str(config.absolute())} if config else {}
    try:
        with (
            Stack(
                data, port, environment=environment, log_to_files=False, copies=workers, private=not is_open
            ) as stack,
            offered(stack),
            gateway_beside(stack, settings, environment) as gateway_url,
        ):
            output.say(f"ready {stack.url}")
            if gateway_url:
                output.say(f"ready {gateway_url}")
            stack.keep_serving()
    except KeyboardInterrupt:
        pass


@commands.command()
def worker(
    role: Annotated[str, typer.Argument(help="classifier, externalizer, assembler, courier, summarizer or retention.")],
    store: options.StoreFolder = None,
    url: options.Url = None,
    shard: options.Shard = None,
    listen: Annotated[
        str | None, typer.Option(help="HOST:PORT for /healthz, /readyz and /metrics.", show_default=False)
    ] = None,
    config: options.Config = None,
) -> None:
    """Run one worker."""
    from keepline.workers.app import serve
    from keepline.workers.roles import ROLES

    if role not in ROLES:
        raise bad_request(f"there is no worker {quoted(role)}; choose from {', '.join(ROLES)}")
    settings = load_settings(config, url=url, shard=shard, store_path=store, http_listen=listen)
    if missing := settings.missing_for(role):
        raise bad_request(f"the {role} has nothing to do until the setting {missing} is given")
    if role == "classifier":
        settings.rules()
    elif role != "retention":
        make_private(settings.store_path, create=False)
    serve(role, settings, ROLES[role])


@commands.command()
def accounts(
    agents: Annotated[list[str] | None, typer.Argument(help="The agents' names.", show_default=False)] = None,
    shards: Annotated[int | None, typer.Option(min=1, max=1024, help="The number of shards, if any.")] = None,
) -> None:
    """Print the NATS configuration that gives each agent a user who reaches only its own sessions."""
    from keepline.ops.accounts import accounts_config

    output.print_exact(accounts_config(agents or [], shards))


def _interrupt(*_: object) -> None:
    # A second signal must not cut the clean-up short. A handler, because children would inherit SIG_IGN.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    raise _Stopped

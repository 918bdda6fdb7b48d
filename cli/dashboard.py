"""`keepline dashboard`."""

from typing import Annotated

import typer

from keepline.cli import options, output
from keepline.cli.connect import reached, with_streams
from keepline.workers.runtime.sockets import listening, url_of
from keepline.workers.settings import host_and_port

commands = typer.Typer()


@commands.command()
def dashboard(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Port 0 takes any free port.")] = "127.0.0.1:8420",
    url: options.Url = None,
    data: options.Data = None,
    config: options.Config = None,
) -> None:
    """Serve a read-only web page of the fleet: health, costs, and any session's prompts. It prints its address."""
    from keepline.dashboard.server import serve

    def announce(token: str) -> None:
        output.say(f"ready {url_of(listener)}/?token={token}")

    with (
        listening(*host_and_port(listen, "--listen", 0), "dashboard") as listener,
        reached(url, data, config) as settings,
    ):
        with_streams(settings, lambda streams: serve(streams, settings, listener, announce))

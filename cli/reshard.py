"""`keepline reshard`."""

from pathlib import Path
from typing import Annotated

import typer

from keepline.cli import options, output
from keepline.cli.connect import with_streams
from keepline.cli.restore import print_refilled
from keepline.workers.settings import load_settings

commands = typer.Typer()


@commands.command()
def reshard(
    work: Annotated[Path, typer.Option(help="Holds a session while it moves. Give a later run the same one.")] = Path(
        "keepline-reshard"
    ),
    url: options.Url = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Move each session to the shard that the server's mapping now gives it."""
    from keepline.ops import restore as restoring

    with output.stages() as stage:
        done = with_streams(
            load_settings(config, url=url), lambda streams: restoring.reshard(streams, work, stage("moving"))
        )
    print_refilled(done, "moved", as_json)

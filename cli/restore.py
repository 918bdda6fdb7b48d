"""`keepline restore`."""

from typing import TYPE_CHECKING

import typer

from keepline.cli import options, output
from keepline.cli.connect import with_streams
from keepline.workers.settings import load_settings

if TYPE_CHECKING:
    from keepline.ops.refill import Refilled

commands = typer.Typer()


@commands.command()
def restore(
    store: options.StoreFolder = None,
    url: options.Url = None,
    shard: options.Shard = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Refill the log from a store, after the log lost events or was replaced."""
    from keepline.ops import restore as restoring

    settings = load_settings(config, url=url, shard=shard, store_path=store)
    with output.stages() as stage:
        done = with_streams(settings, lambda streams: restoring.restore(streams, settings, stage))
    print_refilled(done, "restored", as_json)


def print_refilled(done: "Refilled", verb: str, as_json: bool) -> None:
    if as_json:
        output.print_json(done)
    else:
        output.say(f"{verb} {output.count(done.sessions, 'session')}, with {output.count(done.events, 'event')}")
        for problem in done.problems:
            output.note(f"not {verb}: {problem}")
    raise typer.Exit(1 if done.problems else 0)

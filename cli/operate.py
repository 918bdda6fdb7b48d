"""Commands for operators."""

from typing import Annotated

import typer

from keepline.cli import options, output
from keepline.cli.connect import with_streams
from keepline.workers import replay as replaying
from keepline.workers.settings import load_settings

commands = typer.Typer()


@commands.command()
def replay(
    store: options.StoreFolder = None,
    pointers: Annotated[bool, typer.Option("--pointers", help="Emit every pointer again.")] = False,
    url: options.Url = None,
    shard: options.Shard = None,
    config: options.Config = None,
) -> None:
    """Rebuild a store from the streams, or bring it up to date."""
    settings = load_settings(config, url=url, shard=shard, store_path=store)
    with output.progress_bar() as bar:
        task = bar.add_task("replaying")

        def report(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)

        done = with_streams(settings, lambda streams: replaying.replay(streams, settings, report, pointers=pointers))
    output.say(f"the store holds {done.items:,} items, up to sequence {done.events:,}")
    if done.untagged:
        output.note(f"{done.untagged:,} events wait for a tag; a running classifier and externalizer will add them")

"""`keepline backup`."""

from pathlib import Path
from typing import Annotated

import typer

from keepline.cli import options, output
from keepline.cli.connect import opened_store, reached, with_streams
from keepline.cli.signals import treat_sigterm_as_ctrl_c
from keepline.workers.settings import load_settings

commands = typer.Typer()


@commands.command()
def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Each snapshot becomes a new folder in this one.")],
    store: Annotated[
        Path | None, typer.Option(help="Copy this store, with no server, in place of reading the log.")
    ] = None,
    url: options.Url = None,
    data: options.Data = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a dated snapshot of every session, for `keepline restore`. Workers may be running."""
    from keepline.ops.backup import back_up
    from keepline.pipeline.store.snapshots import snapshot_of

    # A snapshot that is half written must be removed.
    treat_sigterm_as_ctrl_c()
    if store:
        with opened_store(load_settings(config, store_path=store)) as opened, output.stages() as stage:
            made = snapshot_of(opened.files, folder, stage("checking"))
    else:
        with reached(url, data, config) as settings, output.stages() as stage:
            made = with_streams(settings, lambda streams: back_up(streams, folder, stage))
    sessions, events = sum(one.sessions for one in made.stores), sum(one.events for one in made.stores)
    newest = max(one.until_ms for one in made.stores)
    until = output.utc_time(newest / 1000) if newest else None
    if as_json:
        output.print_json({"path": str(made.path), "sessions": sessions, "events": events, "until": until})
    else:
        held = f"{output.count(events, 'event')} of {output.count(sessions, 'session')}"
        output.say(f"wrote {made.path}, with {held}{f', up to {until}' if until else ''}")

"""`keepline verify`."""

from contextlib import nullcontext
from typing import Annotated

import typer
from msgspec.structs import replace

from keepline.cli import options, output
from keepline.cli.connect import Place, find_place, opened_store, with_streams
from keepline.workers.settings import load_settings

commands = typer.Typer()


@commands.command()
def verify(
    store: options.StoreFolder = None,
    offline: Annotated[bool, typer.Option("--offline", help="Check the store alone, with no server.")] = False,
    url: options.Url = None,
    data: options.Data = None,
    shard: options.Shard = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Check every hash, the store against the log, and every pointer. Exits with 1 unless all is sound."""
    from keepline.ops import verify as verifying

    place = Place(load_settings(config, url=url, shard=shard, store_path=store), config)
    # A store that is named belongs to some server's log, and not to the folder of `keepline run`.
    if data or not (place.settings.store.path or shard is not None):
        place = find_place(url, data, config)
    if place.folder:
        own_store = replace(place.settings.store, path=str(store or place.folder / "store"))
        place = place._replace(settings=replace(place.settings, store=own_store))
    with (
        nullcontext(place.settings) if offline else place.running() as settings,
        opened_store(settings) as opened,
        output.stages() as stage,
    ):
        verdict = verifying.verify_store(opened, stage("hashes"))
        if not offline:
            with_streams(settings, lambda streams: verifying.verify_log(streams, opened, verdict, stage))
    if as_json:
        output.print_json(verdict)
    else:
        for problem in verdict.problems:
            output.say(problem)
        checked = f"{output.count(verdict.events, 'event')} of {output.count(verdict.sessions, 'session')}"
        if not offline:
            checked += f", {verdict.log_messages:,} messages of the log and {verdict.pointers:,} pointers"
        output.say(f"ok: {checked}" if verdict.ok else f"problems: {verdict.problem_count:,}, in {checked}")
        if verdict.untagged:
            output.note(f"{verdict.untagged:,} more events wait for a tag")
    raise typer.Exit(0 if verdict.ok else 1)

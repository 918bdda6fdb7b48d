"""`keepline verify`."""

from typing import Annotated

import typer

from keepline.cli import options, output
from keepline.cli.connect import opened_store, with_streams
from keepline.workers.settings import load_settings

commands = typer.Typer()


@commands.command()
def verify(
    store: options.StoreFolder = None,
    offline: Annotated[bool, typer.Option("--offline", help="Check the store alone, with no server.")] = False,
    url: options.Url = None,
    shard: options.Shard = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Check every hash, the store against the log, and every pointer. Exits with 1 unless all is sound."""
    from keepline.ops import verify as verifying

    settings = load_settings(config, url=url, shard=shard, store_path=store)
    with opened_store(settings) as opened, output.stages() as stage:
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

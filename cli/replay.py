"""`keepline replay`."""

from typing import Annotated

import typer

from keepline.cli import options, output
from keepline.cli.connect import opened_store, with_streams
from keepline.schemas.errors import bad_request
from keepline.schemas.subjects import EVERY_SESSION, Scope, escape, read_pattern
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import load_settings

commands = typer.Typer()


@commands.command()
def replay(
    store: options.StoreFolder = None,
    subject: Annotated[
        str | None, typer.Option(help="Only the sessions that match, such as 'keepline.events.coder.*'.")
    ] = None,
    agent: Annotated[str | None, typer.Option(help="Only this agent's sessions.")] = None,
    session: Annotated[str | None, typer.Option(help="Only the sessions with this name.")] = None,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Build a new store, and put it in this one's place.")
    ] = False,
    relabel: Annotated[bool, typer.Option("--relabel", help="Label past events under the present rules.")] = False,
    pointers: Annotated[bool, typer.Option("--pointers", help="Emit the pointers again.")] = False,
    url: options.Url = None,
    shard: options.Shard = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Build a store from the streams, or bring it up to date. Sessions that are named are written anew."""
    from keepline.ops import relabel as resending
    from keepline.ops import replay as replaying

    settings = load_settings(config, url=url, shard=shard, store_path=store)
    pattern = _pattern(subject, agent, session)
    if rebuild and pattern:
        raise bad_request("--rebuild is for the whole store; sessions that are named are written anew without it")
    rules = settings.rules() if relabel else None
    counts: dict[str, int] = {}

    async def read_streams(streams: Streams, report: output.OnProgress) -> None:
        if pattern:
            counts["renewed"] = len(await replaying.renew_sessions(streams, settings, pattern, report))
        else:
            await replaying.catch_up(streams, settings, report)

    async def work(streams: Streams) -> None:
        if rebuild:
            kept = await replaying.history_to_keep(streams, settings)
            await replaying.rebuild(streams, settings, stage("rebuilding"), kept)
        await read_streams(streams, stage("replaying"))
        wanted = pattern or EVERY_SESSION
        if rules:
            with opened_store(settings) as opened:
                counts["relabelled"] = await resending.relabel(streams, opened, wanted, rules, stage("relabelling"))
            await read_streams(streams, stage("storing labels"))
        with opened_store(settings) as opened:
            if pointers:
                counts["pointers"] = await resending.emit_again(streams, opened, wanted, stage("emitting pointers"))
            counts.update(opened.totals(), seq=opened.progress().events.seq)

    with output.stages() as stage:
        with_streams(settings, work)
    if as_json:
        output.print_json(counts)
        return
    for name, words in (
        ("renewed", "sessions written anew"),
        ("relabelled", "events relabelled"),
        ("pointers", "pointers emitted"),
    ):
        if name in counts:
            output.say(f"{words}: {counts[name]:,}")
    events, sessions = output.count(counts["events"], "event"), output.count(counts["sessions"], "session")
    output.say(f"the store holds {events} of {sessions}")
    if counts["untagged"]:
        output.note(f"{counts['untagged']:,} more wait for a tag; a running classifier and externalizer will add them")


def _pattern(subject: str | None, agent: str | None, session: str | None) -> Scope | None:
    if agent is None and session is None:
        pattern = EVERY_SESSION if subject is None else read_pattern(subject)
        return None if pattern == EVERY_SESSION else pattern
    if subject is not None:
        raise bad_request("give --subject, or --agent and --session, but not both")
    return Scope(*("*" if name is None else escape(name) for name in (agent, session)))

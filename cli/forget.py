"""`keepline forget`."""

import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keepline.cli import options, output
from keepline.cli.connect import Place, find_place, with_streams
from keepline.schemas.durations import read_duration
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.subjects import Scope, unescape
from keepline.workers.jetstream.listing import list_shards
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import Settings

if TYPE_CHECKING:
    from keepline.workers.jetstream.expiry import Quiet
    from keepline.workers.jetstream.withdrawal import Tombstones

commands = typer.Typer()

_LOCAL_PATIENCE_SECONDS = 600


@commands.command()
def forget(
    agent: Annotated[str | None, typer.Argument(help="The agent's name.", show_default=False)] = None,
    session: Annotated[str | None, typer.Argument(help="The session's name.", show_default=False)] = None,
    older_than: Annotated[
        str | None, typer.Option(help="In place of the names: all sessions quiet for this long, as in 90m, 12h or 30d.")
    ] = None,
    agents: Annotated[
        list[str] | None, typer.Option("--agent", help="With --older-than: only agents that match, as in 'worker-*'.")
    ] = None,
    export: Annotated[Path | None, typer.Option(help="With --older-than: export each to this folder first.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be deleted, and delete nothing.")] = False,
    keep_shares: Annotated[
        bool, typer.Option("--keep-shares", help="Leave what the named session has shared with its receivers.")
    ] = False,
    erase: Annotated[bool, typer.Option(help="Have the server overwrite the bytes, which is slower.")] = True,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    url: options.Url = None,
    data: options.Data = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Delete a session, or all that are old, for good: from the streams and from every store."""
    if older_than is None:
        if agent is None or session is None or agents or export or as_json:
            raise typer.BadParameter("give AGENT and SESSION, or --older-than, which --agent, --export and --json need")
        place = find_place(url, data, config, Scope.named(agent, session), changes=True)
        with place.running() as settings:
            _forget_named(settings, place, agent, session, dry_run, erase, yes, not keep_shares)
        return
    if agent is not None:
        raise typer.BadParameter("give AGENT and SESSION, or --older-than, but not both; --agent limits it to an agent")
    seconds = read_duration(older_than)
    place = find_place(url, data, config, changes=True)
    with place.running() as settings:
        due = with_streams(settings, lambda streams: _due(streams, seconds, agents or ["*"]))
        outcomes = ["would be forgotten"] * len(due)
        if due and not dry_run:
            if not yes:
                confirm(f"{len(due):,} sessions that have been quiet for more than {older_than} (--dry-run lists them)")
            tombstones = with_streams(settings, lambda streams: _expire_all(streams, due, export, erase))
            outcomes = ["forgotten" if own else "kept: it woke" for own in tombstones]
            report_on_stores(settings, place, *tombstones)
    _print_outcomes(due, outcomes, as_json)


def _forget_named(
    settings: Settings, place: Place, agent: str, session: str, dry_run: bool, erase: bool, yes: bool, with_shares: bool
) -> None:
    from keepline.ops.copies import find_copies
    from keepline.workers.jetstream import forget as forgetting
    from keepline.workers.jetstream.withdrawal import forget_everywhere

    scope, named = Scope.named(agent, session), f"the session {quoted(session)} of the agent {quoted(agent)}"

    async def work(streams: Streams) -> list["Tombstones"]:
        found = await forgetting.find_session(streams, scope)
        return [await forget_everywhere(one, erase=erase, with_shares=with_shares) for one in found]

    copies = with_streams(settings, lambda streams: find_copies(streams, scope, with_shares))
    list_sessions("These sessions lose what they have recalled from it or been given by a share", copies.reached)
    list_sessions("These children and followers keep the instructions and rules that it gave them", copies.left)
    if copies.unsearched:
        output.note(f"keepline: its children and followers are not listed: {copies.unsearched}")
    if dry_run:
        output.say(f"would forget {named}")
        return
    if not yes:
        confirm(named)
    report_on_stores(settings, place, *with_streams(settings, work))
    output.say(f"forgot {named}" + ("" if place.folder else "; a store that is offline drops it when it returns"))


async def _due(streams: Streams, seconds: float, agents: list[str]) -> list["Quiet"]:
    from keepline.workers.jetstream.expiry import Expiry

    shards = [streams.of_shard(shard) for shard in await list_shards(streams)]
    return [quiet for shard in shards for quiet in await Expiry(shard, seconds, agents).due()]


async def _expire_all(streams: Streams, due: list["Quiet"], export: Path | None, erase: bool) -> list["Tombstones"]:
    from keepline.workers.jetstream.expiry import expire

    tombstones = []
    with output.stages() as stage:
        report = stage("forgetting")
        for quiet in due:
            tombstones.append(await expire(streams, quiet, export, erase))
            report(len(tombstones), len(due))
    return tombstones


def report_on_stores(settings: Settings, place: Place, *several: "Tombstones") -> None:
    """Wait until the text is gone from the stores' files too, and say where it may not be."""
    from keepline.ops.scrubbed import stores_behind
    from keepline.workers.jetstream.withdrawal import newest

    if not (tombstones := newest(*several)):
        return
    deadline, told = time.monotonic() + _LOCAL_PATIENCE_SECONDS, set[str]()
    while reasons := with_streams(settings, lambda streams: stores_behind(streams, tombstones)):
        if place.folder is None:
            for reason in reasons:
                output.note(f"A store's file may hold the text until its externalizer has caught up: {reason}")
            return
        # A folder's stack may end with this command, and nothing would then finish the work.
        if time.monotonic() > deadline:
            remedy = (
                f"`{shlex.join(['keepline', 'up', '--data', str(place.folder)])}` goes on with that, and shows its log"
            )
            raise KeeplineError("unavailable", f"the store's file still holds the text: {reasons[0]}. {remedy}")
        if reasons[0] not in told:
            told.add(reasons[0])
            output.note(f"keepline: waiting until the store's file is rid of the text: {reasons[0]}")


def list_sessions(title: str, sessions: list[Scope]) -> None:
    if sessions:
        output.say(f"{title}:")
    for scope in sessions:
        output.say(f"  {shlex.join(map(unescape, scope))}")


def confirm(what: str) -> None:
    output.note(f"This deletes {what} for good. Type yes to go on:")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise bad_request("not confirmed, so nothing was deleted. In a script, pass --yes")


def _print_outcomes(due: list["Quiet"], outcomes: list[str], as_json: bool) -> None:
    columns = ("agent", "session", "last_active", "outcome")
    rows = [
        (*map(unescape, quiet.scope), output.utc_time(quiet.since), outcome)
        for quiet, outcome in zip(due, outcomes, strict=True)
    ]
    if as_json:
        output.print_json([dict(zip(columns, row, strict=True)) for row in rows])
    elif rows:
        output.print_table(columns, rows)
    else:
        output.say("no session has been quiet for that long")

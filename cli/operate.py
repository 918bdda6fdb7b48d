"""Commands for operators. docs/operations.md says when to use which."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from keepline.cli import options, output
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.subjects import EVERY_SESSION, Scope, escape

if TYPE_CHECKING:
    from keepline.pipeline.store.reader import Store
    from keepline.workers.refill import Refilled, Report
    from keepline.workers.settings import Settings
    from keepline.workers.streams import Streams

commands = typer.Typer()

_SECONDS_BETWEEN_LINES = 10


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
    from keepline.cli.connect import with_streams
    from keepline.workers import relabel as resending
    from keepline.workers import replay as replaying
    from keepline.workers.settings import load_settings

    settings = load_settings(config, url=url, shard=shard, store_path=store)
    pattern = _pattern(subject, agent, session)
    if rebuild and pattern:
        raise bad_request("--rebuild is for the whole store; sessions that are named are written anew without it")
    rules = settings.rules() if relabel else None
    counts: dict[str, int] = {}

    async def read_streams(streams: "Streams", report: "Report") -> None:
        if pattern:
            counts["renewed"] = len(await replaying.renew_sessions(streams, settings, pattern, report))
        else:
            await replaying.catch_up(streams, settings, report)

    async def work(streams: "Streams") -> None:
        if rebuild:
            await replaying.refuse_to_discard_history(streams, settings)
            await replaying.rebuild(streams, settings, stage("rebuilding"))
        await read_streams(streams, stage("replaying"))
        wanted = pattern or EVERY_SESSION
        if rules:
            with _opened(settings) as opened:
                counts["relabelled"] = await resending.relabel(streams, opened, wanted, rules, stage("relabelling"))
            await read_streams(streams, stage("storing labels"))
        with _opened(settings) as opened:
            if pointers:
                counts["pointers"] = await resending.emit_again(streams, opened, wanted, stage("emitting pointers"))
            counts.update(opened.totals(), seq=opened.progress().events.seq)

    with _stages() as stage:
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
    output.say(f"the store holds {counts['events']:,} events of {counts['sessions']:,} sessions")
    if counts["untagged"]:
        output.note(f"{counts['untagged']:,} more wait for a tag; a running classifier and externalizer will add them")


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
    from keepline.cli.connect import with_streams
    from keepline.workers import verify as verifying
    from keepline.workers.settings import load_settings

    settings = load_settings(config, url=url, shard=shard, store_path=store)
    with _opened(settings) as opened, _stages() as stage:
        verdict = verifying.verify_store(opened, stage("hashes"))
        if not offline:
            with_streams(settings, lambda streams: verifying.verify_log(streams, opened, verdict, stage))
    if as_json:
        output.print_json(verdict)
    else:
        for problem in verdict.problems:
            output.say(problem)
        checked = f"{verdict.events:,} events of {verdict.sessions:,} sessions"
        if not offline:
            checked += f", {verdict.log_messages:,} messages of the log and {verdict.pointers:,} pointers"
        output.say(f"ok: {checked}" if verdict.ok else f"problems: {verdict.problem_count:,}, in {checked}")
        if verdict.untagged:
            output.note(f"{verdict.untagged:,} more events wait for a tag")
    raise typer.Exit(0 if verdict.ok else 1)


@commands.command()
def restore(
    store: options.StoreFolder = None,
    url: options.Url = None,
    shard: options.Shard = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Refill the log from a store, after the log lost events or was replaced."""
    from keepline.cli.connect import with_streams
    from keepline.workers import restore as restoring
    from keepline.workers.settings import load_settings

    settings = load_settings(config, url=url, shard=shard, store_path=store)
    with _stages() as stage:
        reports = stage("restoring sessions"), stage("rebuilding the store")
        done = with_streams(settings, lambda streams: restoring.restore(streams, settings, *reports))
    _print_refilled(done, "restored", as_json)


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
    from keepline.cli.connect import with_streams
    from keepline.workers import restore as restoring
    from keepline.workers.settings import load_settings

    with _stages() as stage:
        done = with_streams(
            load_settings(config, url=url), lambda streams: restoring.reshard(streams, work, stage("moving"))
        )
    _print_refilled(done, "moved", as_json)


@commands.command()
def export(
    agent: options.Agent,
    session: options.SessionName,
    to: Annotated[
        Path | None, typer.Option("--output", "-o", allow_dash=True, help="A file, in place of standard output.")
    ] = None,
    store: Annotated[Path | None, typer.Option(help="Read this store, with no server, in place of the log.")] = None,
    url: options.Url = None,
    config: options.Config = None,
) -> None:
    """Write a session's events as JSON Lines that `keepline import` reads back."""
    from keepline.cli.connect import with_streams
    from keepline.pipeline.transcripts.export import export_header, export_line
    from keepline.workers.forget import find_session
    from keepline.workers.settings import load_settings

    settings, scope = load_settings(config, url=url, store_path=store), Scope.named(agent, session)

    async def from_log(streams: "Streams") -> None:
        found, *others = await find_session(streams, scope)
        if others:
            raise KeeplineError("conflict", "the session is in two shards; run `keepline reshard` first")
        with _written(to) as file:
            file.write(export_header(agent, session))
            ref = 0
            async for event in found.events(await found.start()):
                ref += 1
                file.write(export_line(str(ref), event.headers, event.body))

    if store is None:
        with_streams(settings, from_log)
        return
    with _opened(settings) as opened:
        if opened.ledger(scope) is None:
            raise KeeplineError("not_found", f"the store holds no session {quoted(session)} of {quoted(agent)}")
        with _written(to) as file:
            file.write(export_header(agent, session))
            for ref, event in enumerate(opened.events(scope), 1):
                file.write(export_line(str(ref), event.headers, event.body))


@commands.command()
def forget(
    agent: options.Agent,
    session: options.SessionName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    url: options.Url = None,
    config: options.Config = None,
) -> None:
    """Delete a session for good, from the streams and from every store."""
    from keepline.cli.connect import with_streams
    from keepline.workers import forget as forgetting
    from keepline.workers.settings import load_settings

    settings, scope = load_settings(config, url=url), Scope.named(agent, session)
    named = f"the session {quoted(session)} of the agent {quoted(agent)}"

    async def work(streams: "Streams") -> None:
        for found in await forgetting.find_session(streams, scope):
            await forgetting.forget(found)

    if not yes:
        with_streams(settings, lambda streams: forgetting.find_session(streams, scope))
        output.note(f"This deletes {named} for good. Type yes to go on:")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise bad_request("not confirmed, so nothing was deleted. In a script, pass --yes")
    with_streams(settings, work)
    output.say(f"forgot {named}; a store that is offline drops it when it returns")


def _pattern(subject: str | None, agent: str | None, session: str | None) -> Scope | None:
    from keepline.pipeline.patterns import read_pattern

    if agent is None and session is None:
        pattern = EVERY_SESSION if subject is None else read_pattern(subject)
        return None if pattern == EVERY_SESSION else pattern
    if subject is not None:
        raise bad_request("give --subject, or --agent and --session, but not both")
    return Scope(*("*" if name is None else escape(name) for name in (agent, session)))


@contextmanager
def _opened(settings: "Settings") -> Iterator["Store"]:
    from keepline.pipeline.store.files import StoreFiles
    from keepline.pipeline.store.reader import Store

    with StoreFiles(settings.store_path, write=False, max_bytes=settings.store.max_bytes) as files:
        yield Store(files)


@contextmanager
def _written(path: Path | None) -> Iterator[BinaryIO]:
    """A file is private to its owner, and appears only when it is whole."""
    path = None if str(path) == "-" else path
    if path is None or (path.exists() and not path.is_file()):
        with path.open("wb") if path else nullcontext(sys.stdout.buffer) as stream:
            yield stream
        return
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.touch(0o600)
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise bad_request(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _stages() -> Iterator[Callable[[str], "Report"]]:
    """Progress for each stage: a bar on a terminal, and elsewhere a line now and then."""
    with output.progress_bar() as bar:

        def stage(name: str) -> "Report":
            task, said = bar.add_task(name, visible=False), time.monotonic()

            def report(done: int, total: int) -> None:
                nonlocal said
                if not bar.disable:
                    bar.update(task, completed=done, total=total, visible=True)
                elif time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                    output.note(f"{name}: {done:,} of {total:,}")
                    said = time.monotonic()

            return report

        yield stage


def _print_refilled(done: "Refilled", verb: str, as_json: bool) -> None:
    if as_json:
        output.print_json(done)
    else:
        output.say(f"{verb} {done.sessions:,} sessions, with {done.events:,} events")
        for problem in done.problems:
            output.note(f"not {verb}: {problem}")
    raise typer.Exit(1 if done.problems else 0)

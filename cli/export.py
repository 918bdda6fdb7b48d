"""`keepline export`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from keepline.cli import options, output
from keepline.cli.connect import opened_store, reached, with_streams
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import load_settings

commands = typer.Typer()


@commands.command()
def export(
    agent: options.Agent,
    session: options.SessionName,
    to: Annotated[
        Path | None, typer.Option("--output", "-o", allow_dash=True, help="A file, in place of standard output.")
    ] = None,
    store: Annotated[Path | None, typer.Option(help="Read this store, with no server, in place of the log.")] = None,
    url: options.Url = None,
    data: options.Data = None,
    config: options.Config = None,
) -> None:
    """Write a session's events as JSON Lines that `keepline import` reads back."""
    from keepline.pipeline.transcripts.export import export_header, export_line
    from keepline.workers.jetstream.forget import find_session

    scope = Scope.named(agent, session)

    async def from_log(streams: Streams) -> None:
        found, *others = await find_session(streams, scope)
        if others:
            raise KeeplineError("conflict", "the session is in two shards; run `keepline reshard` first")
        with _written(to) as write:
            async for line in found.export_lines(await found.start()):
                write(line)

    if store is None:
        with reached(url, data, config, scope) as settings:
            with_streams(settings, from_log)
        return
    with opened_store(load_settings(config, store_path=store)) as opened:
        if (ledger := opened.ledger(scope)) is None:
            raise KeeplineError("not_found", f"the store holds no session {quoted(session)} of {quoted(agent)}")
        if ledger.is_half_written:
            raise KeeplineError("behind", "the store holds only part of the session, which was being written anew")
        with _written(to) as write:
            write(export_header(agent, session))
            for ref, event in enumerate(opened.events(scope), 1):
                write(export_line(str(ref), event.headers, event.body, event.time_ms))


def _for_a_terminal(line: bytes) -> bytes:
    """The same JSON value, with the control characters that JSON lets through written as escapes."""
    text = line.decode()
    return text.translate({ord(c): f"\\u{ord(c):04x}" for c in set(text) if output.harmless(c) != c}).encode()


@contextmanager
def _written(path: Path | None) -> Iterator[Callable[[bytes], object]]:
    """A file is private to its owner, and appears only when it is whole."""
    path = None if str(path) == "-" else path
    if path is None or (path.exists() and not path.is_file()):
        with path.open("wb") if path else nullcontext(sys.stdout.buffer) as stream:
            yield (lambda line: stream.write(_for_a_terminal(line))) if stream.isatty() else stream.write
        return
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.touch(0o600)
        with partial.open("wb") as file:
            yield file.write
        partial.replace(path)
    except OSError as error:
        raise bad_request(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)

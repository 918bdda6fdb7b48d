"""`keepline import`."""

import base64
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from keepline.cli import options, output
from keepline.cli.connect import with_transport
from keepline.client.redaction import redact_event, redact_secrets
from keepline.client.transport import Transport
from keepline.pipeline.transcripts.files import read_path
from keepline.pipeline.transcripts.model import Event
from keepline.schemas import headers, pieces, wire
from keepline.schemas.limits import MAX_PAGE_TOKENS
from keepline.schemas.subjects import Scope
from keepline.workers.settings import load_settings

commands = typer.Typer()


@commands.command("import")
def import_(
    file: Annotated[Path, typer.Argument(allow_dash=True, help="A transcript, or - for standard input.")],
    agent: Annotated[str, typer.Option(help="The agent's name.")],
    session: Annotated[str, typer.Option(help="The main thread's session. Other threads become SESSION/NAME.")],
    redact: Annotated[bool, typer.Option("--redact", help="Take common secrets out before publishing.")] = False,
    url: options.Url = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Publish a recorded transcript. Importing it again adds only what is new."""
    settings = load_settings(config, url=url)
    with output.console(stderr=True).status("reading"):
        transcript = read_path(None if str(file) == "-" else file)
    threads = {f"{session}/{one.name}" if one.name else session: one.events for one in transcript.threads}
    if redact:
        threads = {name: [*map(_redacted, events)] for name, events in threads.items()}
    scopes = {name: Scope.named(agent, name) for name in threads}
    for events in threads.values():
        for event in events:
            pieces.check_event_size(len(event.body))

    async def work(transport: Transport) -> list[dict[str, Any]]:
        return [await _publish(transport, name, scopes[name], events) for name, events in threads.items()]

    results = with_transport(settings, work)
    if as_json:
        output.print_json({"source": transcript.source, "sessions": results, "notes": transcript.notes})
    else:
        rows = [(one["session"], one["events"], one["added"], len(one["rejected"])) for one in results]
        output.print_table(["session", "events", "added", "rejected"], rows, f"Read as {transcript.source}")
        for text in transcript.notes:
            output.note(f"note: {text}")
    for one in results:
        for rejection in one["rejected"]:
            output.note(f"{one['session']}: ref {rejection.ref} is stored but was rejected: {rejection.reason}")
    if any(one["rejected"] for one in results):
        raise typer.Exit(1)


def _redacted(event: Event) -> Event:
    return replace(event, body=redact_event(event.body, redact_secrets))


async def _publish(transport: Transport, name: str, scope: Scope, events: list[Event]) -> dict[str, Any]:
    before = int((await transport.ask(scope, "state", wire.StateRequest(), wire.State)).head)
    # Ids make a repeat harmless, but the log would keep it for ever. So the opening that is there is not sent again.
    is_stored = True
    with output.progress_bar() as bar:
        # One at a time: a retry of an earlier event must not land behind a later one.
        for position, event in enumerate(bar.track(events, description=output.harmless(name)), 1):
            is_stored = is_stored and position <= before and await _holds(transport, scope, position, event.body)
            if not is_stored:
                await transport.publish(scope, event.body, {**event.headers, headers.ID: event.id})
    state = await transport.ask(scope, "state", wire.StateRequest(), wire.State)
    rejected = [rejection for rejection in state.rejected if int(rejection.ref) > before]
    return {"session": name, "events": len(events), "added": int(state.head) - before, "rejected": rejected}


async def _holds(transport: Transport, scope: Scope, position: int, body: bytes) -> bool:
    cursor, done = None, 0
    while True:
        request = wire.ExpandRequest(ref=position, cursor=cursor, raw=True, max_tokens=MAX_PAGE_TOKENS)
        page = await transport.ask(scope, "expand", request, wire.Page)
        stored = base64.b64decode(page.text)
        if not body.startswith(stored, done):
            return False
        cursor, done = page.next, done + len(stored)
        if cursor is None:
            return done == len(body)

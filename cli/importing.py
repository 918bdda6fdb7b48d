"""`keepline import`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from keepline.cli import options, output
from keepline.cli.connect import with_transport
from keepline.client.transport import Transport
from keepline.pipeline.transcripts.files import read_path
from keepline.pipeline.transcripts.model import Thread
from keepline.schemas import headers, pieces, wire
from keepline.schemas.subjects import Scope

commands = typer.Typer()


@commands.command("import")
def import_(
    file: Annotated[Path, typer.Argument(allow_dash=True, help="A transcript, or - for standard input.")],
    agent: Annotated[str, typer.Option(help="The agent's name.")],
    session: Annotated[str, typer.Option(help="The main thread's session. Other threads become SESSION/NAME.")],
    url: options.Url = None,
    as_json: options.AsJson = False,
) -> None:
    """Publish a recorded transcript. Importing it again adds only what is new."""
    with output.console(stderr=True).status("reading"):
        transcript = read_path(None if str(file) == "-" else file)
    threads = {f"{session}/{thread.name}" if thread.name else session: thread for thread in transcript.threads}
    scopes = {name: Scope.named(agent, name) for name in threads}
    for thread in threads.values():
        for event in thread.events:
            pieces.check_event_size(len(event.body))

    async def work(transport: Transport) -> list[dict[str, Any]]:
        return [await _publish(transport, name, scopes[name], thread) for name, thread in threads.items()]

    results = with_transport(url, work)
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


async def _publish(transport: Transport, name: str, scope: Scope, thread: Thread) -> dict[str, Any]:
    before = int((await transport.ask(scope, "state", wire.StateRequest(), wire.State)).head)
    with output.progress_bar() as bar:
        # One at a time: a retry of an earlier event must not land behind a later one.
        for event in bar.track(thread.events, description=output.harmless(name)):
            await transport.publish(scope, event.body, {**event.headers, headers.ID: event.id})
    state = await transport.ask(scope, "state", wire.StateRequest(), wire.State)
    rejected = [rejection for rejection in state.rejected if int(rejection.ref) > before]
    return {"session": name, "events": len(thread.events), "added": int(state.head) - before, "rejected": rejected}

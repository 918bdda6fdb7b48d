"""`keepline import`."""

import base64
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial as partial_call
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from keepline.bus.transport import Transport
from keepline.cli import options, output
from keepline.cli.connect import find_place, with_transport
from keepline.cli.import_bills import Bills
from keepline.client.spaces import join, search_space
from keepline.ops.repository import LOCAL_AGENT, is_in_this_repository, space_named
from keepline.pipeline.session.membership import space_in
from keepline.pipeline.transcripts.files import read_path
from keepline.pipeline.transcripts.folders import described, find_logs, log_name, subagent_logs
from keepline.pipeline.transcripts.model import NotATranscript, Thread, Transcript, TranscriptEvent
from keepline.pipeline.transcripts.publishing import with_host_and_project
from keepline.schemas import headers, pieces, requests
from keepline.schemas.bodies import Join
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.event_texts import redact_event
from keepline.schemas.limits import MAX_PAGE_TOKENS
from keepline.schemas.redaction import redact_secrets
from keepline.schemas.subjects import Scope

commands = typer.Typer()


@commands.command("import")
def import_(
    file: Annotated[
        Path, typer.Argument(allow_dash=True, help="A transcript, a folder of them, or - for standard input.")
    ],
    agent: Annotated[
        str | None,
        typer.Option(
            help=f"The agent's name. With --space, the default is {LOCAL_AGENT}, as for `keepline run`.",
            show_default=False,
        ),
    ] = None,
    space: options.Space = None,
    session: Annotated[
        str | None,
        typer.Option(
            help="The main thread's session; other threads become SESSION/NAME. For a folder, what every session's "
            "name starts with. Default: the file's name.",
            show_default=False,
        ),
    ] = None,
    redact: Annotated[bool, typer.Option("--redact", help="Take common secrets out before publishing.")] = False,
    partial: Annotated[
        bool, typer.Option("--partial", help="Import what can be read, even if some messages or files cannot.")
    ] = False,
    encoding: options.Encoding = None,
    url: options.Url = None,
    data: options.Data = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Publish recorded transcripts, once they are checked. Importing one again adds only what is new."""
    place = find_place(url, data, config, changes=True, creates=True)
    path = None if str(file) == "-" else file
    if path is None and session is None:
        raise bad_request("standard input has no name to give the session; pass --session")

    if agent is None and space is None:
        raise typer.BadParameter("give --agent, or --space")
    usual = place.settings.gateway.agent or LOCAL_AGENT
    owner = usual if agent is None else agent
    is_this_repository, space = space == ".", None if space is None else space_named(space)

    def prepare(source: Path | None, name: str) -> _Prepared:
        transcript = read_path(source, encoding, partial=partial, compare=True)
        named, joined = str(source or "the input"), _spaces_joined_in(transcript)
        if not transcript.threads:
            raise NotATranscript("bad_request", f"{named}: the file holds no messages")
        if other := next((one for one in joined if one != space), None):
            advice = f"pass `--space {shlex.quote(other)}`, with another --agent if it is to be kept apart"
            raise bad_request(f"{named}: the exported session is in a space, which it would join again; {advice}")
        if space and is_this_repository and not joined:
            _check_is_from_here(transcript, named, space, was_named=source == path)
        # Copilot CLI gives all its logs one name, in a folder that is named after the session.
        if path and source == path and session is None and (transcript.source, name) == ("copilot-cli", "events"):
            name = f"{path.absolute().parent.name}/{name}"
        return _prepare(transcript, owner, name, redact)

    notes: list[str] = []
    faults: list[str] = []
    bills = Bills()
    batches: Iterable[_Prepared]
    if path and path.is_dir():
        sound, notes, faults = _check_folder(path, session, prepare, bills)
        if faults and not partial:
            for fault in faults:
                output.note(fault)
            raise bad_request(f"{len(faults):,} of the files cannot be read, so none was imported; see --partial")
        if not sound:
            which = " from this repository" * is_this_repository
            raise bad_request("; ".join([f"{path}: there is no transcript{which} in this folder", *faults, *notes[:5]]))
        # Read again, one at a time: a folder may be far larger than memory.
        batches = (prepare(*each) for each in sound.items())
    else:
        with output.console(stderr=True).status("reading"):
            batches = [only := prepare(path, log_name(file) if session is None else session)]
        notes = only.transcript.notes
        only.show_to(bills)
    with place.running() as settings:
        bills.look_into_stored(settings, owner)
        sources: dict[str, None] = {}
        results, is_damaged = [], False
        for batch in batches:
            sources[batch.transcript.source] = None
            is_damaged |= batch.transcript.is_damaged
            results += with_transport(settings, partial_call(batch.publish, space=space, bills=bills))
        notes += bills.notes()
        if space is not None:
            with output.console(stderr=True).status("indexing the space"):
                with_transport(settings, lambda transport: search_space(transport, owner, space, "index", 1))
    if space is not None and owner != usual:
        notes.append(f"`keepline run --space` uses the agent {usual}; give it --agent {owner} to reach these sessions")
    _report(", ".join(sources), results, notes + [f"not imported: {fault}" for fault in faults], as_json)
    if faults or is_damaged or any(one["rejected"] for one in results):
        raise typer.Exit(1)


class _Prepared(NamedTuple):
    """One file's sessions, with nothing left in them that publishing would refuse."""

    transcript: Transcript
    agent: str
    sessions: dict[str, Thread]

    def show_to(self, bills: Bills) -> None:
        bills.see(self.sessions, self.transcript.other_calls, self.transcript.source)

    def begins(self, other: "_Prepared") -> bool:
        """Whether the other file has all of this one, as a log has all of an earlier copy."""
        ours, theirs = (
            {name: [event.id for event in one.events] for name, one in each.sessions.items()} for each in (self, other)
        )
        return all(theirs.get(name, [])[: len(ids)] == ids for name, ids in ours.items())

    async def publish(self, transport: Transport, space: str | None, bills: Bills) -> list[dict[str, Any]]:
        results = []
        for name, thread in self.sessions.items():
            scope = Scope.named(self.agent, name)
            events = thread.events if self.transcript.source == "keepline" else bills.billed(name, thread.events)
            results.append(result := await _publish(transport, name, scope, events, space))
            bills.published(name, events[len(events) - result["added"] :])
            if space is not None and events:
                await join(transport, scope, Join(space, thread.is_subagent or thread.has_a_parent))
        return results


def _spaces_joined_in(transcript: Transcript) -> list[str]:
    """Only the first `space` event of a session counts."""
    firsts = (next(filter(None, (space_in(e.headers, e.body) for e in one.events)), "") for one in transcript.threads)
    return list(filter(None, firsts))


def _check_is_from_here(transcript: Transcript, file: str, space: str, was_named: bool) -> None:
    """A host keeps the logs of all projects in one folder, and they must not all get into one project's space."""
    folders = {thread.folder for thread in transcript.threads if not thread.is_subagent}
    if elsewhere := next((folder for folder in folders if folder and not is_in_this_repository(folder)), None):
        cause = f"it was recorded in {quoted(elsewhere)}, outside this repository"
    elif "" in folders and not was_named:
        cause = "it does not say in which project it was recorded"
    else:
        return
    raise NotATranscript("bad_request", f"{file}: {cause}; `--space {shlex.quote(space)}` imports it all the same")


def _prepare(transcript: Transcript, agent: str, session: str, redact: bool) -> _Prepared:
    sessions = {}
    for thread in transcript.threads:
        name = f"{session}/{thread.name}" if thread.name else session
        events = with_host_and_project(thread, transcript.source)
        events = [*map(_redacted, events)] if redact else events
        for event in events:
            pieces.check_event_size(len(event.body))
        # This refuses a name that no session can have.
        Scope.named(agent, name)
        sessions[name] = replace(thread, events=events)
    return _Prepared(transcript, agent, sessions)


def _check_folder(
    folder: Path, prefix: str | None, prepare: Callable[[Path, str], _Prepared], bills: Bills
) -> tuple[dict[Path, str], list[str], list[str]]:
    """The files that can be imported, with their sessions' names; notes; and what is wrong with the other files."""
    listing = find_logs([folder])
    sound: dict[Path, str] = {}
    notes, faults = described(listing.left_out), []
    owners: dict[str, Path] = {}
    files = [
        (path, "/".join(filter(None, (prefix, *path.parent.relative_to(folder).parts, log_name(path)))))
        for path in listing.logs
    ]
    with output.progress_bar() as bar:
        for path, name in bar.track(files, description="checking"):
            try:
                prepared = prepare(path, name)
                taken = next((each for each in prepared.sessions if each in owners), None)
                rival = prepare(owners[taken], sound[owners[taken]]) if taken else None
            except KeeplineError as error:
                if isinstance(error, NotATranscript):
                    notes.append(f"passed over: {error.message}")
                else:
                    faults.append(error.message)
                # Its subagents' logs would have come with it.
                files += [(file, f"{name}/{agent}") for (agent, _), file in subagent_logs(path).items()]
                continue
            # A log may be there both plain and compressed, and one of the two may have grown since.
            if taken and rival:
                other = owners[taken]
                if prepared.begins(rival):
                    notes.append(f"passed over: {path}: all of it is also in {other}")
                    continue
                if not rival.begins(prepared):
                    faults.append(f"{path}: the session {quoted(taken)} would also come from {other}")
                    continue
                notes.append(f"passed over: {other}: all of it is also in {path}")
                del sound[other]
            owners |= dict.fromkeys(prepared.sessions, path)
            sound[path] = name
            notes += [f"{path}: {note}" for note in prepared.transcript.notes]
            prepared.show_to(bills)
    return sound, notes, faults


def _report(source: str, results: list[dict[str, Any]], notes: list[str], as_json: bool) -> None:
    if as_json:
        output.print_json({"source": source, "sessions": results, "notes": notes})
    else:
        rows = [(one["session"], one["events"], one["added"], len(one["rejected"])) for one in results]
        output.print_table(["session", "events", "added", "rejected"], rows, f"Read as {source}")
        for text in notes:
            output.note(f"note: {text}")
    for one in results:
        for rejection in one["rejected"]:
            output.note(f"{one['session']}: ref {rejection.ref} is stored but was rejected: {rejection.reason}")


def _redacted(event: TranscriptEvent) -> TranscriptEvent:
    return replace(event, body=redact_event(event.body, redact_secrets))


async def _publish(
    transport: Transport, name: str, scope: Scope, events: list[TranscriptEvent], space: str | None
) -> dict[str, Any]:
    state = await transport.ask(scope, "state", requests.StateRequest(), requests.State)
    if space is not None and state.space not in (None, space):
        raise KeeplineError(
            "conflict", f"the session {quoted(name)} is in the space {quoted(state.space)}; pass another --session"
        )
    before = int(state.head)
    # Ids make a repeat harmless, but the log would keep it for ever. So the opening that is there is not sent again.
    is_stored = True
    with output.progress_bar() as bar:
        # One at a time: a retry of an earlier event must not land behind a later one.
        for position, event in enumerate(bar.track(events, description=output.harmless(name)), 1):
            is_stored = is_stored and position <= before and await _holds(transport, scope, position, event.body)
            if not is_stored:
                await transport.publish(scope, event.body, {**event.headers, headers.ID: event.id})
    state = await transport.ask(scope, "state", requests.StateRequest(), requests.State)
    rejected = [rejection for rejection in state.rejected if int(rejection.ref) > before]
    return {"session": name, "events": len(events), "added": int(state.head) - before, "rejected": rejected}


async def _holds(transport: Transport, scope: Scope, position: int, body: bytes) -> bool:
    cursor, done = None, 0
    while True:
        request = requests.ExpandRequest(ref=position, cursor=cursor, raw=True, max_tokens=MAX_PAGE_TOKENS)
        page = await transport.ask(scope, "expand", request, requests.Page)
        stored = base64.b64decode(page.text)
        if not body.startswith(stored, done):
            return False
        cursor, done = page.next, done + len(stored)
        if cursor is None:
            return done == len(body)

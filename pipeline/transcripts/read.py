"""A recorded transcript as events to publish. The format is detected from the content."""

from collections.abc import Sequence

from keepline.pipeline.transcripts import (
    atif,
    claude_code,
    cline,
    codex,
    copilot,
    coverage,
    export,
    gemini,
    gemini_cli,
    hermes,
    langchain,
    messages,
    opencode,
    opentelemetry,
    parts,
    pi,
    swe_agent,
)
from keepline.pipeline.transcripts.model import (
    Builder,
    LocatedValue,
    NotATranscript,
    Thread,
    Transcript,
    TranscriptEvent,
    UnknownFormat,
    entries,
    located,
)
from keepline.pipeline.transcripts.records import ValueAtLine, read_records
from keepline.schemas.errors import KeeplineError, bad_request, quoted

__all__ = ["NotATranscript", "Thread", "Transcript", "TranscriptEvent", "read_transcript"]

# Formats with one record a line. A file has the format if any one of its records is recognised.
_LOGS = (
    ("keepline", export.recognises, export.read),
    ("claude-code", claude_code.recognises, claude_code.read),
    ("codex", codex.recognises, codex.read),
    ("copilot-cli", copilot.recognises, copilot.read),
    ("pi", pi.recognises, pi.read),
    ("gemini-cli", gemini_cli.recognises, gemini_cli.read),
    ("opentelemetry", opentelemetry.recognises, opentelemetry.read),
)
# Objects that hold a whole session.
_SESSIONS = (
    ("atif", atif.recognises, atif.read),
    ("opencode", opencode.recognises, opencode.read),
    ("langchain", langchain.recognises, langchain.read),
    ("cline", cline.recognises, cline.read),
    ("swe-agent", swe_agent.recognises, swe_agent.read),
    ("hermes", hermes.recognises, hermes.read),
    ("adk", gemini.recognises_session, gemini.read_session),
    ("gemini", gemini.recognises_request, gemini.read_request),
)


def read_transcript(
    data: bytes, encoding: str | None = None, *, partial: bool = False, compare: bool = False
) -> Transcript:
    """Raises a `KeeplineError` that names the place and the cause; no message is left out without a note.

    `compare` also looks for text of the file that no event holds. That gives a note, or an error if it is most of what
    was said. With `partial` it is always a note, messages that the server would reject are kept as they are, and
    records that cannot be read are left out with a note.
    """
    builder = Builder(partial)
    records, missing = read_records(data, encoding, builder.unreadable)
    for note in missing:
        builder.gap(note)
    items = _top_level(records)
    transcript = builder.finish(_read(items, builder))
    # An export needs no comparison, because it holds each event's exact bytes and their hash.
    if compare and transcript.source != "keepline":
        bodies = (event.body for thread in transcript.threads for event in thread.events)
        found = coverage.compare(items, bodies, builder.skipped_values, builder.exempt_fields)
        if found.is_mostly_unread and not partial:
            raise bad_request(f"read as {transcript.source}, most of the file would be lost. {found.describe()}")
        if found.unread:
            transcript.notes.append(found.describe())
    return transcript


def is_a_hosts_record(value: object) -> bool:
    """Whether it is a line or a whole session of one of the hosts that have a reader of their own."""
    return isinstance(value, dict) and any(recognises(value) for _, recognises, _ in (*_LOGS, *_SESSIONS))


def _top_level(records: list[ValueAtLine]) -> list[LocatedValue]:
    if len(records) == 1 and isinstance(records[0].value, list):
        return entries(records[0].value, "item ")
    return [LocatedValue(f"line {line}", value) for line, value in records]


def _read(items: list[LocatedValue], builder: Builder) -> str:
    objects = [value for _, value in items if isinstance(value, dict)]
    for source, recognises, read in _LOGS:
        if any(map(recognises, objects)):
            read(items, builder)
            return source
    if source_of_list := _read_list(items, builder, ""):
        return source_of_list
    sources: list[str] = []
    for number, (where, value) in enumerate(items, 1):
        with located(where if len(items) > 1 else ""):
            found = _read_session(value, builder, str(number) if number > 1 else "")
        if found is None:
            raise _unknown(where, value, first=not sources)
        sources.append(found)
    return ", ".join(dict.fromkeys(sources))


def _read_list(items: Sequence[LocatedValue], builder: Builder, name: str) -> str | None:
    if any(langchain.is_message(value) for _, value in items):
        langchain.read_list(items, builder.thread(name))
        return "langchain"
    if any(hermes.is_row(value) for _, value in items):
        hermes.read_rows(items, builder, name)
        return "hermes"
    if any(gemini.is_event(value) for _, value in items):
        gemini.read_events(items, builder.thread(name), builder)
        return "adk"
    if any(messages.is_message(value) or parts.is_message(value) for _, value in items):
        return messages.read_list(items, builder, name)
    return None


def _read_session(session: object, builder: Builder, name: str) -> str | None:
    if isinstance(session, list):
        return _read_list(entries(session, "item "), builder, name)
    if not isinstance(session, dict):
        return None
    for source, recognises, read in _SESSIONS:
        if recognises(session):
            read(session, builder, name)
            return source
    return messages.read_session(session, builder, name) if messages.holds_messages(session) else None


def _unknown(where: str, value: object, first: bool) -> KeeplineError:
    found = f"an object with the keys {quoted(list(value)[:8])}" if isinstance(value, dict) else quoted(value)
    cause = f"{where}: expected a message with a role, a request body or a known agent's log, but found {found}"
    return (UnknownFormat if first else KeeplineError)("bad_request", cause)

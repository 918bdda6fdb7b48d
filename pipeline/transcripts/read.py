"""A recorded transcript as events to publish. The format is detected from the content."""

from collections.abc import Sequence

from keepline.pipeline.transcripts import (
    atif,
    claude_code,
    cline,
    codex,
    export,
    langchain,
    messages,
    opencode,
    pi,
    swe_agent,
)
from keepline.pipeline.transcripts.decode import Record, read_records
from keepline.pipeline.transcripts.model import Builder, Entry, Event, Thread, Transcript, entries, located
from keepline.schemas.errors import KeeplineError, quoted

__all__ = ["Event", "NotATranscript", "Thread", "Transcript", "read_transcript"]

# Files with one record a line, known by any one of their records.
_LOGS = (
    ("keepline", export.recognises, export.read),
    ("claude-code", claude_code.recognises, claude_code.read),
    ("codex", codex.recognises, codex.read),
    ("pi", pi.recognises, pi.read),
)
# Objects that hold a whole session.
_SESSIONS = (
    ("atif", atif.recognises, atif.read),
    ("opencode", opencode.recognises, opencode.read),
    ("langchain", langchain.recognises, langchain.read),
    ("cline", cline.recognises, cline.read),
    ("swe-agent", swe_agent.recognises, swe_agent.read),
)


class NotATranscript(KeeplineError):
    """Sound JSON of some other kind, which a caller that walks a folder may pass over."""


def read_transcript(data: bytes) -> Transcript:
    """Raises a `KeeplineError` that names the place and the cause; no message is left out without a note."""
    records, notes = read_records(data)
    builder = Builder(notes)
    return builder.finish(_read(_top_level(records), builder))


def _top_level(records: list[Record]) -> list[Entry]:
    if len(records) == 1 and isinstance(records[0].value, list):
        return entries(records[0].value, "item ")
    return [Entry(f"line {line}", value) for line, value in records]


def _read(items: list[Entry], builder: Builder) -> str:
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


def _read_list(items: Sequence[Entry], builder: Builder, name: str) -> str | None:
    if any(langchain.is_message(value) for _, value in items):
        langchain.read_list(items, builder.thread(name))
        return "langchain"
    if any(messages.is_message(value) for _, value in items):
        return messages.read_list(items, builder.thread(name))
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
    return messages.read_session(session, builder.thread(name)) if messages.holds_messages(session) else None


def _unknown(where: str, value: object, first: bool) -> KeeplineError:
    found = f"an object with the keys {quoted(list(value)[:8])}" if isinstance(value, dict) else quoted(value)
    cause = f"{where}: expected a message with a role, a request body or a known agent's log, but found {found}"
    return (NotATranscript if first else KeeplineError)("bad_request", cause)

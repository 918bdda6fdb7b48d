"""What an import changes in a thread's headers, once it knows the other logs."""

from collections.abc import Callable
from dataclasses import replace

import msgspec

from keepline.pipeline.transcripts.model import Thread, TranscriptEvent
from keepline.schemas import headers
from keepline.schemas.limits import MAX_HEADER_BYTES

# The sources that are programs, and not formats which any program may write.
_HOSTS = ("claude-code", "codex", "copilot-cli", "gemini-cli", "opencode", "pi", "cline", "hermes", "swe-agent", "adk")


def with_host_and_project(thread: Thread, source: str) -> list[TranscriptEvent]:
    known = {headers.HOST: source} if source in _HOSTS else {}
    if thread.folder and thread.folder.isprintable() and len(thread.folder.encode()) <= MAX_HEADER_BYTES:
        known[headers.PROJECT] = thread.folder
    return [replace(event, headers=event.headers | known) for event in thread.events[:1]] + thread.events[1:]


def billed_once(events: list[TranscriptEvent], pays: Callable[[str], bool]) -> list[TranscriptEvent]:
    """Takes the usage off the turns whose call is paid for elsewhere, or earlier among these events."""
    billed, done, current = [], set(), ""
    for event in events:
        if event.call:
            # The events of one Anthropic or Responses reply repeat its usage, and the server counts them as one.
            if event.call.id != current or event.headers.get(headers.FORMAT) == "openai-chat":
                done.add(current)
            current = event.call.id
        is_copy = event.call and (current in done or not pays(current))
        billed.append(_without_usage(event) if is_copy else event)
    return billed


def _without_usage(event: TranscriptEvent) -> TranscriptEvent:
    labels = {name: value for name, value in event.headers.items() if name != headers.PAID}
    if asked := headers.asked_of(labels):
        labels[headers.REQUEST] = headers.request_text(msgspec.structs.replace(asked, call=None))
    return replace(event, headers=labels)

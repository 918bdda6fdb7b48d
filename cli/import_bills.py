"""Decides which session of an import pays for each model call."""

from keepline.cli import output
from keepline.cli.connect import with_streams
from keepline.ops.billed import billed_calls
from keepline.pipeline.transcripts.copies import Copies
from keepline.pipeline.transcripts.model import Thread, TranscriptEvent
from keepline.pipeline.transcripts.publishing import billed_once
from keepline.pipeline.transcripts.usage import ModelCall
from keepline.schemas import headers
from keepline.schemas.errors import KeeplineError
from keepline.workers.settings import Settings


class Bills:
    """Every file is shown to `see`, and then the stored sessions are looked into, before anything is published."""

    def __init__(self) -> None:
        self._copies = Copies()
        # A session that holds one of these logs' calls was active at this time or later. None while they have no call.
        self._since_ms: int | None = None
        self._notes: list[str] = []
        self._repeated: set[tuple[str, str]] = set()

    def see(self, sessions: dict[str, Thread], other_calls: list[ModelCall], source: str) -> None:
        self._copies.see_others(tuple(sessions), other_calls)
        for name, thread in sessions.items():
            self._copies.see_turns(name, thread.calls, thread.is_derived)
            # An export is published as it is, so there is nothing to look up for it.
            if thread.calls and source != "keepline":
                time = next(event for event in thread.events if event.call).headers.get(headers.TIME)
                # Codex gives what it copies the time of the copying.
                since = headers.read_time(time) if time and not (source == "codex" and thread.is_derived) else 0
                self._since_ms = since if self._since_ms is None else min(since, self._since_ms)

    def look_into_stored(self, settings: Settings, agent: str) -> None:
        if (since := self._since_ms) is None:
            return
        try:
            with output.console(stderr=True).status("looking for calls that were imported before"):
                billed = with_streams(settings, lambda streams: billed_calls(streams, agent, since))
        except KeeplineError as error:
            self._notes.append(f"a call that another import stored may be billed twice, because {error.message}")
            return
        for name, ids in billed.items():
            for id in ids:
                # A session's last reply may have more pieces to come, with its final usage.
                self._copies.see_billed(name if id == ids[-1] else (name, "earlier"), id)

    def billed(self, session: str, events: list[TranscriptEvent]) -> list[TranscriptEvent]:
        return billed_once(events, lambda id: self._copies.pays(session, id))

    def published(self, session: str, added: list[TranscriptEvent]) -> None:
        unpaid = (one.call for one in added if not one.headers.keys() & {headers.PAID, headers.USAGE})
        self._repeated.update((session, call.id) for call in unpaid if call)

    def notes(self) -> list[str]:
        notes = list(self._notes)
        if self._repeated:
            notes.append(
                f"copies of calls that are billed elsewhere, and so have no cost here: {len(self._repeated):,}"
            )
        if others := self._copies.other_calls():
            tokens = sum(call.usage.prompt + call.usage.output for call in others)
            notes.append(
                f"{tokens:,} tokens belong to no turn, such as a session's totals or an advisor's, so the sessions' "
                "costs leave them out; `keepline savings` counts them"
            )
        return notes

"""Taking a value out of a session in the log. Every event keeps its ref."""

import random
import time
from typing import NamedTuple

import anyio

from keepline.bus.requester import NoAnswer
from keepline.pipeline.session import erasing
from keepline.pipeline.session.copies import without_withdrawn
from keepline.pipeline.session.intake import LoggedEvent
from keepline.pipeline.store.tombstones import Copy
from keepline.schemas.bodies import Erased
from keepline.schemas.errors import KeeplineError
from keepline.schemas.headers import PART
from keepline.schemas.stream_messages import StreamMessage
from keepline.workers.jetstream.forget import STRAGGLER_SECONDS
from keepline.workers.jetstream.rewrite import holds, is_partly_restored, joined, publish_copy, read_copies
from keepline.workers.jetstream.session import SessionInLog

_ATTEMPTS = 12
_PAUSE_SECONDS = 0.25
# An event whose parts have stopped coming for this long will never be whole.
_UPLOAD_SECONDS = 10


class Cleaned(NamedTuple):
    events: list[LoggedEvent]
    # How many of them held an erased value, and the salts of the values that go from all of them.
    changed: int
    everywhere: list[str]
    # The hashes of the `withdraw` events that count.
    withdrawals: list[str]
    # Whether the log's last copy is not these events.
    is_due: bool


async def read_cleaned(session: SessionInLog, ordered: Erased | None = None, withdrawal: str = "") -> Cleaned:
    """The session as it should be.

    An operator wants the value `ordered` out of all of it, and the `withdraw` event with the hash `withdrawal` carried
    out. Such orders are kept in the tombstone, which no agent can write.
    """
    copies = await read_copies(session, await session.tombstones())
    # An order that was cut short is still to be carried out.
    salts = {salt for promised, _ in copies if promised for salt in promised.everywhere}
    known = (erased for _, events in copies for erased in erasing.erasures_in(events) if erased.salt in salts)
    everywhere = list({erased.salt: erased for erased in (*known, *filter(None, [ordered]))}.values())
    unfinished = (one for promised, _ in copies if promised for one in promised.withdrawals)
    withdrawals = sorted({*unfinished, withdrawal} - {""})

    def clean(events: list[LoggedEvent]) -> list[LoggedEvent]:
        return erasing.cleaned(without_withdrawn(events, withdrawals), everywhere)

    events = clean(joined([], [clean(events) for _, events in copies]))
    before = {event.seq: (event.headers, event.sha256) for _, logged in copies for event in logged}
    changed = sum(before[event.seq] != (event.headers, event.sha256) for event in events)
    is_due = bool(changed) or len(copies) > 1
    return Cleaned(events, changed, [erased.salt for erased in everywhere], withdrawals, is_due)


async def check_erasable(session: SessionInLog) -> None:
    """Writing a half-restored session anew would pass its part off as the whole."""
    if await is_partly_restored(session):
        raise KeeplineError(
            "conflict", f"{session.scope} is not whole; finish its `keepline restore` or `reshard` first"
        )


async def erase(session: SessionInLog, ordered: Erased | None = None, withdrawal: str = "") -> int:
    """Write the session anew if it holds an erased value. Returns the sequence of the tombstone before its events."""
    await check_erasable(session)
    for attempt in range(_ATTEMPTS):
        # Two workers that do this at once must not keep spoiling each other's copy.
        await anyio.sleep(random.uniform(0, _PAUSE_SECONDS * attempt**2))
        last = await session.last_message()
        if last and _is_uploading(last):
            continue
        # Read first: whatever is before it was not missed by the reading, and may go if the copy after it is whole.
        tombstone = await session.start()
        cleaned = await read_cleaned(session, ordered, withdrawal)
        if last and cleaned.is_due:
            try:
                tombstone = await _write_anew(session, cleaned, last.seq)
            except KeeplineError as error:
                if error.code != "conflict" and not isinstance(error, NoAnswer):
                    raise
                continue
        await session.remove_events(tombstone)
        await anyio.sleep(STRAGGLER_SECONDS)
        await session.remove_derived_before(tombstone)
        return tombstone
    raise KeeplineError("conflict", "the session keeps changing; stop its agent, and run this again")


def _is_uploading(last: StreamMessage) -> bool:
    """A copy has only whole events, so one that is still coming in parts would lose its start."""
    is_part = not last.headers.get(PART, "/end").endswith("/end")
    return is_part and time.time() < last.time_ns / 1e9 + _UPLOAD_SECONDS


async def _write_anew(session: SessionInLog, cleaned: Cleaned, last: int) -> int:
    events = cleaned.events
    promised = Copy.of(events, cleaned.everywhere, cleaned.withdrawals)
    tombstone = await session.publish_tombstone("erased", last, promised)
    await publish_copy(session, events, last)
    if await session.start() != tombstone or not await holds(session, tombstone, events):
        raise KeeplineError("conflict", "another process has written the session anew meanwhile")
    return tombstone

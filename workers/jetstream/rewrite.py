"""Writing a session anew, since a stream can neither insert a message nor change one.

The new copy follows a tombstone, which tells stores to drop what came before. The old messages are deleted last, once
the new ones have been read back. So an attempt that is cut short loses nothing, and the next one starts from both.
"""

import sys
from itertools import pairwise

import msgspec

from keepline.bus.transport import send_event
from keepline.pipeline.session.intake import LoggedEvent, merged
from keepline.pipeline.store.tables import encode
from keepline.pipeline.store.tombstones import COPIED, Copy, copy_after
from keepline.schemas.headers import CONDITION, TIME, time_text
from keepline.schemas.records import TAG_HEADER, TAG_VERSION
from keepline.schemas.stream_messages import StreamMessage
from keepline.workers.jetstream.session import SessionInLog
from keepline.workers.jetstream.streams import through_election


async def read_copies(
    session: SessionInLog, tombstones: list[StreamMessage]
) -> list[tuple[Copy | None, list[LoggedEvent]]]:
    """The last whole copy, then what each attempt since has left: the start of a copy, and perhaps newer events."""
    removed = max((one.seq for one in tombstones if one.body not in COPIED), default=0)
    starts = {removed: None} | {one.seq: copy_after(one) for one in tombstones if one.seq > removed}
    copies: list[tuple[Copy | None, list[LoggedEvent]]] = []
    for after, before in pairwise([*starts, sys.maxsize]):
        promised, events = starts[after], await session.tagged_events(after, before)
        if promised and promised.is_whole_in(events):
            copies, promised = [], None
        copies.append((promised, events))
    return copies


async def is_partly_restored(session: SessionInLog) -> bool:
    """Whether `restore` or `reshard` has begun a copy of the session, and not finished it."""
    for last in (await session.tombstones())[-1:]:
        if last.body == b"rewritten" and (promised := copy_after(last)):
            return not promised.is_whole_in([event async for event in session.events(last.seq)])
    return False


def joined(wanted: list[LoggedEvent], copies: list[list[LoggedEvent]]) -> list[LoggedEvent]:
    """`wanted`, followed by whatever else the copies have."""
    for events in copies:
        wanted = merged(wanted, events) or events
    return wanted


async def holds(session: SessionInLog, after: int, wanted: list[LoggedEvent]) -> bool:
    return merged(wanted, [event async for event in session.events(after)]) is None


async def publish_copy(session: SessionInLog, events: list[LoggedEvent], seq: int) -> None:
    """Each message is conditional on the one before, so nothing can come between them or arrive twice."""
    streams, subject = session.streams, session.scope.subject("events")

    async def store(body: bytes, headers: dict[str, str], after: int | None) -> int:
        return await streams.publish(subject, body, {**headers, CONDITION: str(after)})

    for event in events:
        # The copy is stored later than the event happened.
        dated = {TIME: time_text(event.time_ms), **event.headers} if event.time_ms else event.headers
        seq = await send_event(store, event.body, dated, seq, streams.connection.max_payload)
        if event.tag:
            # One generation on, it wins over the tag that a classifier makes with today's rules.
            tag = msgspec.structs.replace(event.tag, seq=seq, generation=event.tag.generation + 1)
            await publish_tag(session, encode(tag))


async def publish_tag(session: SessionInLog, tag: bytes) -> None:
    subject = session.scope.subject("tags", session.streams.shard)
    await through_election(lambda: session.streams.publish(subject, tag, {TAG_HEADER: str(TAG_VERSION)}))

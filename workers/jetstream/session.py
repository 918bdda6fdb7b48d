"""One session's messages in the streams: reading them, and removing them."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Literal

import anyio
import msgspec
import nats.errors
from nats.aio.msg import Msg

from keepline.pipeline.session.intake import Intake, LoggedEvent
from keepline.pipeline.store.tables import scope_key
from keepline.pipeline.store.tombstones import COPY_HEADER, Copy, copy_after, read_tombstone
from keepline.pipeline.store.writer import read_tag
from keepline.pipeline.transcripts.export import export_header, export_line
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.schemas.headers import CONDITION
from keepline.schemas.records import TOMBSTONE_HEADER, TOMBSTONE_VERSION, Tag
from keepline.schemas.requests import Pointer
from keepline.schemas.stream_messages import StreamMessage
from keepline.schemas.subjects import Scope, unescape
from keepline.workers.jetstream.removal import delete, remove
from keepline.workers.jetstream.streams import ELECTION_SECONDS, POINTERS, Streams, through_election
from keepline.workers.jetstream.wakeup import Wakeup

Reason = Literal["forgotten", "erased", "rewritten", "moved"]


class SessionInLog:
    def __init__(self, streams: Streams, scope: Scope) -> None:
        self.streams = streams
        self.scope = scope
        self._events = (streams.events, scope.subject("events", streams.shard))
        self._tags = (streams.tags, scope.subject("tags", streams.shard))
        self._pointers = (POINTERS, scope.subject("pointers"))
        self._tombstones = (streams.events, streams.forget_prefix + scope_key(scope).hex())

    async def last_seq(self) -> int:
        return await through_election(lambda: self.streams.last_seq(*self._events))

    async def last_message(self) -> StreamMessage | None:
        stream, subject = self._events
        return await through_election(lambda: self.streams.get(stream, last_by_subj=subject))

    async def has_traces(self) -> bool:
        has_tags = partial(self.streams.last_seq, *self._tags)
        return bool(await self.last_seq() or await through_election(has_tags) or await self.promised())

    def messages(self, after: int = 0) -> AsyncIterator[StreamMessage]:
        return self.read(*self._events, after)

    def tag_messages(self, after: int = 0) -> AsyncIterator[StreamMessage]:
        return self.read(*self._tags, after)

    async def tombstones(self) -> list[StreamMessage]:
        return [record async for record in self.read(*self._tombstones, 0) if read_tombstone(record)]

    async def start(self) -> int:
        """The sequence of the last tombstone. What lies before it no longer counts, even if it is not removed yet."""
        return max((record.seq for record in await self.tombstones()), default=0)

    async def promised(self) -> Copy | None:
        """The copy that is to follow the last tombstone."""
        return copy_after(found[-1]) if (found := await self.tombstones()) else None

    async def events(self, after: int, before: float = math.inf) -> AsyncIterator[LoggedEvent]:
        intake = Intake(self.scope)
        async for record in self.messages(after):
            if record.seq >= before:
                return
            if event := intake.receive(record.seq, record.headers, record.body):
                yield event._replace(time_ms=record.time_ns // 1_000_000)

    async def export_lines(self, after: int) -> AsyncIterator[bytes]:
        if (promised := await self.promised()) and not promised.is_whole_in([one async for one in self.events(after)]):
            raise KeeplineError(
                "behind", f"{self.scope} is being written anew. Let any erase, restore or reshard finish"
            )
        yield export_header(*map(unescape, self.scope))
        ref = 0
        async for event in self.events(after):
            ref += 1
            yield export_line(str(ref), event.headers, event.body, event.time_ms)

    async def tagged_events(self, after: int, before: float = math.inf) -> list[LoggedEvent]:
        events = [event async for event in self.events(after, before)]
        tags: dict[tuple[int, bytes], Tag] = {}
        async for record in self.tag_messages():
            if tag := read_tag(record):
                held = tags.setdefault((tag.seq, tag.sha256), tag)
                if tag.generation > held.generation:
                    tags[tag.seq, tag.sha256] = tag
        return [event._replace(tag=tags.get((event.seq, event.sha256))) for event in events]

    async def publish_tombstone(self, reason: Reason, if_last: int | None = None, copy: Copy | None = None) -> int:
        """Publish the tombstone at which every store drops the session. Returns its sequence.

        Raises `conflict` if `if_last` is given and is no longer the sequence of the session's last message.
        """
        headers = {TOMBSTONE_HEADER: str(TOMBSTONE_VERSION)}
        if if_last is not None:
            headers |= {CONDITION: str(if_last), f"{CONDITION}-Subject": self._events[1]}
        if copy:
            headers[COPY_HEADER] = jsontext.dumps(copy).decode()
        return await through_election(lambda: self.streams.publish(self._tombstones[1], reason.encode(), headers))

    async def remove_events(self, before: int, *, erase: bool = True) -> None:
        """`erase` has the server overwrite the bytes."""
        await remove(self.streams, *self._events, before, erase)

    async def remove_derived(
        self, *, pointers: bool = True, erase: bool = True, ends: dict[str, int] | None = None
    ) -> None:
        """Tags and pointers, all or up to each stream's sequence in `ends`. A later event's tag is made again."""

        async def remove_all(stream: str, subject: str) -> None:
            if last := await through_election(partial(self.streams.last_seq, stream, subject)):
                await remove(self.streams, stream, subject, (ends[stream] if ends else last) + 1, erase)

        await asyncio.gather(remove_all(*self._tags), *([remove_all(*self._pointers)] if pointers else []))

    async def remove_derived_before(self, seq: int) -> None:
        """The tags and pointers of events below a sequence, which may have been written after those of later ones."""
        tags = [one.seq async for one in self.tag_messages() if (tag := read_tag(one)) and tag.seq < seq]
        pointers = [one.seq async for one in self.read(*self._pointers, 0) if _event_of(one) < seq]
        await asyncio.gather(delete(self.streams, self._tags[0], tags), delete(self.streams, POINTERS, pointers))

    async def read(self, stream: str, subject: str, after: int) -> AsyncIterator[StreamMessage]:
        """Each message comes from the stream's leader, so none that was acknowledged is missed."""
        while record := await through_election(partial(self.streams.get, stream, seq=after + 1, next_by_subj=subject)):
            after = record.seq
            yield record


def _event_of(pointer: StreamMessage) -> int:
    """0 for a message that is no pointer."""
    with suppress(msgspec.MsgspecError):
        return msgspec.json.decode(pointer.body, type=Pointer).seq
    return 0


async def shard_of(streams: Streams, scope: Scope) -> int | None:
    """Where the server's mapping sends a session. It is asked with a `state` request that names no reply subject."""
    connection, subject, arrivals = streams.connection, scope.subject("state"), Wakeup()
    mapped: list[str] = []

    async def note(message: Msg) -> None:
        mapped.append(message.subject.removeprefix(subject))
        arrivals.notify()

    async with AsyncExitStack() as subscriptions:
        with suppress(nats.errors.Error), anyio.move_on_after(ELECTION_SECONDS):
            for ending in ("", ".*"):
                subscriptions.push_async_callback((await connection.subscribe(subject + ending, cb=note)).unsubscribe)
            while not mapped:
                await connection.publish(subject)
                await arrivals.until(lambda: mapped, 1)
            return int(mapped[0][1:]) if mapped[0] else None
    raise KeeplineError("unavailable", f"the server does not say which shard {scope} belongs to")

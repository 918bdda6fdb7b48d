"""One session's messages in the streams: reading them, and removing them."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Literal, TypeVar

import nats.errors

from keepline.client.requester import NoAnswer, read_ack
from keepline.pipeline.sifting import Event, Sifter
from keepline.pipeline.store.layout import scope_key
from keepline.pipeline.store.writer import Record, read_tag, read_tombstone
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import TOMBSTONE_HEADER, TOMBSTONE_VERSION, Tag
from keepline.schemas.subjects import Scope
from keepline.workers.streams import NO_STREAM, POINTERS, JetStreamRefusal, Streams

Value = TypeVar("Value")
Reason = Literal["forgotten", "rewritten", "moved"]

_PATIENCE_SECONDS = 30


async def patiently(attempt: Callable[[], Awaitable[Value]]) -> Value:
    """Outlasts an election."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return await attempt()
        except NoAnswer as silence:
            is_final = isinstance(silence, JetStreamRefusal) and silence.err_code == NO_STREAM
            if is_final or time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.25)


class SessionInLog:
    def __init__(self, streams: Streams, scope: Scope) -> None:
        self.streams = streams
        self.scope = scope
        self._events = (streams.events, scope.subject("events", streams.shard))
        self._tags = (streams.tags, scope.subject("tags", streams.shard))
        self._pointers = (POINTERS, scope.subject("pointers"))
        self._tombstones = (streams.events, streams.forget_prefix + scope_key(scope).hex())

    async def last_seq(self) -> int:
        return await patiently(lambda: self.streams.last_seq(*self._events))

    async def has_traces(self) -> bool:
        return bool(await self.last_seq() or await patiently(lambda: self.streams.last_seq(*self._tags)))

    def messages(self, after: int = 0) -> AsyncIterator[Record]:
        return self._read(*self._events, after)

    def tag_messages(self, after: int = 0) -> AsyncIterator[Record]:
        return self._read(*self._tags, after)

    async def tombstones(self) -> list[Record]:
        return [record async for record in self._read(*self._tombstones, 0) if read_tombstone(record)]

    async def start(self) -> int:
        """The sequence of the last tombstone. What lies before it no longer counts, even if it is not removed yet."""
        return max((record.seq for record in await self.tombstones()), default=0)

    async def events(self, after: int) -> AsyncIterator[Event]:
        sifter = Sifter(self.scope)
        async for record in self.messages(after):
            if event := sifter.sift(record.seq, record.headers, record.body):
                yield event

    async def tagged_events(self, after: int) -> list[Event]:
        events = [event async for event in self.events(after)]
        tags: dict[tuple[int, bytes], Tag] = {}
        async for record in self.tag_messages():
            if tag := read_tag(record):
                held = tags.setdefault((tag.seq, tag.sha256), tag)
                if tag.generation > held.generation:
                    tags[tag.seq, tag.sha256] = tag
        return [event._replace(tag=tags.get((event.seq, event.sha256))) for event in events]

    async def bury(self, reason: Reason) -> int:
        """Publish the tombstone at which every store drops the session. Returns its sequence."""
        headers = {TOMBSTONE_HEADER: str(TOMBSTONE_VERSION)}

        async def attempt() -> int:
            return read_ack(await self.streams.requester.ask(self._tombstones[1], reason.encode(), headers))

        return await patiently(attempt)

    async def remove_events(self, before: int, *, erase: bool = False) -> None:
        """`erase` has the server overwrite the bytes."""
        await self._remove(*self._events, before, erase)

    async def remove_derived(self, *, pointers: bool = True, erase: bool = False) -> None:
        """Tags and pointers. The tag of an event that has come since is made again."""
        for stream, subject in (self._tags, self._pointers) if pointers else (self._tags,):
            last = await patiently(partial(self.streams.last_seq, stream, subject))
            await self._remove(stream, subject, last + 1, erase)

    async def _remove(self, stream: str, subject: str, before: int, erase: bool) -> None:
        """One by one: on nats-server 2.9.10 a purge by subject makes every consumer skip what it has yet to read.

        The newest go first, so that an interruption leaves the session's start, with no event short of its parts.
        """
        seqs = [record.seq async for record in self._read(stream, subject, 0) if record.seq < before]
        for seq in reversed(seqs):
            await patiently(partial(self._delete, stream, seq, erase))

    async def _delete(self, stream: str, seq: int, erase: bool) -> None:
        try:
            await self.streams.api(f"STREAM.MSG.DELETE.{stream}", {"seq": seq, "no_erase": not erase})
        except JetStreamRefusal:
            if await self.streams.get(stream, seq=seq):
                raise

    async def _read(self, stream: str, subject: str, after: int) -> AsyncIterator[Record]:
        """Each message comes from the stream's leader, so none that was acknowledged is missed."""
        while record := await patiently(partial(self.streams.get, stream, seq=after + 1, next_by_subj=subject)):
            after = record.seq
            yield record


async def shard_of(streams: Streams, scope: Scope) -> int | None:
    """Where the server's mapping sends a session. It is asked with a `state` request that names no reply subject."""
    connection, subject = streams.connection, scope.subject("state")
    subscriptions = [await connection.subscribe(subject + ending) for ending in ("", ".*")]
    try:
        await connection.publish(subject)
        arrivals = [asyncio.ensure_future(one.next_msg(_PATIENCE_SECONDS)) for one in subscriptions]
        done, waiting = await asyncio.wait(arrivals, return_when=asyncio.FIRST_COMPLETED)
        for arrival in waiting:
            arrival.cancel()
        await asyncio.gather(*arrivals, return_exceptions=True)
        shard = done.pop().result().subject.removeprefix(subject)
    except nats.errors.Error:
        raise KeeplineError("unavailable", f"the server does not say which shard {scope} belongs to") from None
    finally:
        for subscription in subscriptions:
            await subscription.unsubscribe()
    return int(shard[1:]) if shard else None

"""The externalizer worker: the store's only writer."""

import asyncio
import logging
from contextlib import suppress

import anyio.to_thread
import nats.errors

from keepline.client.requester import NoAnswer
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.writer import Batch, Record, commit, read_tag
from keepline.schemas.errors import KeeplineError
from keepline.workers.pointers import PointerEmitter, read_mark
from keepline.workers.reader import OrderedReader
from keepline.workers.streams import Streams

_BATCH_MESSAGES = 1024
_BATCH_BYTES = 8 * 1024 * 1024
_INLINE_BYTES = 4 * 1024 * 1024
# Events without a tag are committed after this long. On a turn the tag comes first, and both share one commit.
_UNTAGGED_SECONDS = 0.02
_WAKE_UP_BYTES = 32 * 1024

log = logging.getLogger("keepline")


def commits_subject(store_id: str) -> str:
    return f"keepline.commits.{store_id}"


class Externalizer:
    def __init__(self, streams: Streams, files: StoreFiles, *, emit_again: bool = False) -> None:
        self.store = Store(files)
        self._streams = streams
        self._files = files
        self._emit_again = emit_again
        self._progress = self.store.progress()
        self._changed = asyncio.Event()
        self._committing = asyncio.Lock()
        self.events = OrderedReader(streams, streams.events, self._progress.events, self._changed.set)
        self.tags = OrderedReader(streams, streams.tags, self._progress.tags, self._changed.set)
        self._pointers: PointerEmitter | None = None

    async def run(self) -> None:
        await self._decide_on_pointers()
        self._pointers = PointerEmitter(self._streams, self.store)
        async with asyncio.TaskGroup() as tasks:
            for work in (self.events.run(), self.tags.run(), self._pointers.run(), self._watch_files()):
                tasks.create_task(work)
            while True:
                await self._wait_for_work()
                async with self._committing:
                    await self._commit(*self._next_batch())
                # Lets the wake-up leave, and the readers refill.
                await asyncio.sleep(0)

    async def drain(self) -> None:
        await self._committing.acquire()
        if self._pointers:
            await self._pointers.finish()
            self._apply([], [])

    async def _decide_on_pointers(self) -> None:
        """A store that is being rebuilt does not repeat the pointers that an earlier one emitted."""
        if self._progress.events.seq and not self._emit_again:
            return
        while True:
            try:
                quiet_through = 0 if self._emit_again else await read_mark(self._streams)
                break
            except NoAnswer:
                await asyncio.sleep(0.5)
        with commit(self._files) as batch:
            batch.progress.quiet_through, batch.progress.emitted = quiet_through, 0

    async def _wait_for_work(self) -> None:
        while not self._tag_is_next():
            self._changed.clear()
            if not self.events.buffer:
                await self._changed.wait()
            elif len(self.events.buffer) >= _BATCH_MESSAGES or self.events.pending:
                return
            else:
                try:
                    async with asyncio.timeout(_UNTAGGED_SECONDS):
                        while not self._tag_is_next():
                            self._changed.clear()
                            await self._changed.wait()
                except TimeoutError:
                    return

    def _tag_is_next(self) -> bool:
        return bool(self.tags.buffer) and (bool(self.events.buffer) or not self.events.pending or self._tag_is_due(0))

    def _tag_is_due(self, newest_event: int) -> bool:
        tag = read_tag(self.tags.buffer[0])
        return tag is None or tag.seq <= max(newest_event, self._progress.events.seq)

    def _next_batch(self) -> tuple[list[Record], list[Record]]:
        """Keeps the two streams in step during a replay, so that neither piles up in the store."""
        events: list[Record] = []
        size = 0
        tags_lag = len(self.tags.buffer) >= _BATCH_MESSAGES and self._tag_is_due(0)
        while self.events.buffer and len(events) < _BATCH_MESSAGES and size < _BATCH_BYTES and not tags_lag:
            events.append(self.events.take())
            size += len(events[-1].body)
        tags: list[Record] = []
        newest = events[-1].seq if events else 0
        while self.tags.buffer and (self.events.drained or self.events.pending is None or self._tag_is_due(newest)):
            tags.append(self.tags.take())
        return events, tags

    async def _commit(self, events: list[Record], tags: list[Record]) -> None:
        # A thread costs a turn more than a small commit does, and nothing else here needs the loop meanwhile.
        if sum(len(record.body) for record in events) > _INLINE_BYTES:
            batch = await anyio.to_thread.run_sync(self._apply, events, tags)
        else:
            batch = self._apply(events, tags)
        for scope, item in batch.admitted:
            if item.rejected:
                log.warning("rejected ref %d of %s", item.position, scope)
        sessions = " ".join(map(str, batch.touched)).encode()
        # An empty wake-up means "any session". A lost one only delays requests until they look for themselves.
        with suppress(nats.errors.Error):
            subject = commits_subject(batch.progress.store_id)
            await self._streams.connection.publish(subject, sessions if len(sessions) <= _WAKE_UP_BYTES else b"")
        assert self._pointers
        self._pointers.wake()

    def _apply(self, events: list[Record], tags: list[Record]) -> Batch:
        assert self._pointers
        with commit(self._files) as batch:
            batch.add_events(events)
            batch.add_tags(tags)
            batch.progress.emitted = self._pointers.emitted
        self._progress = batch.progress
        return batch

    async def _watch_files(self) -> None:
        while not self._files.was_replaced():
            await asyncio.sleep(0.25)
        raise KeeplineError("unavailable", f"the store in {self._files.path} was deleted or replaced")

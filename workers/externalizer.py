"""The externalizer worker: the store's only writer."""

import asyncio
import logging
from contextlib import suppress

import anyio.to_thread
import msgspec
import nats.errors

from keepline.client.requester import NoAnswer
from keepline.pipeline.store.checkpoints import checkpoint_folder, remove_checkpoints
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.layout import Position
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.writer import Batch, Record, commit
from keepline.schemas.errors import KeeplineError
from keepline.workers import metrics
from keepline.workers.history import check_stream, diverged, divergence
from keepline.workers.pointers import PointerEmitter, read_mark
from keepline.workers.reader import OrderedReader
from keepline.workers.retagging import ask_for_missing_tags
from keepline.workers.streams import Streams
from keepline.workers.trouble import Trouble

TROUBLE_HEADER = "Keepline-Trouble"

_FULL_SECONDS = 1.0
_BATCH_MESSAGES = 1024
_BATCH_BYTES = 8 * 1024 * 1024
_INLINE_BYTES = 4 * 1024 * 1024
# Events without a tag are committed after this long. On a turn the tag comes first, and both share one commit.
_UNTAGGED_SECONDS = 0.02
_FAR_BEHIND, _FILL_SECONDS = 256, 0.05
_WAKE_UP_BYTES = 32 * 1024

log = logging.getLogger("keepline")


def commits_subject(store_id: str) -> str:
    return f"keepline.commits.{store_id}"


class _TagStart(msgspec.Struct, array_like=True):
    seq: int


_decode_tag_start = msgspec.msgpack.Decoder(_TagStart).decode


def _event_of(tag: Record) -> int:
    try:
        return _decode_tag_start(tag.body).seq
    except msgspec.MsgspecError:
        return 0


class Externalizer:
    def __init__(self, streams: Streams, files: StoreFiles, *, emits: bool = True) -> None:
        """Without `emits` it leaves pointers to the externalizer that takes the store over."""
        self.store = Store(files)
        self.divergence = Trouble("history")
        self.writing = Trouble("store")
        self._streams = streams
        self._files = files
        self._emits = emits
        self._progress = progress = self.store.progress()
        self._changed = asyncio.Event()
        self._committing = asyncio.Lock()
        self.events = OrderedReader(streams, streams.events, progress.events, self._changed.set, "", self._same_events)
        self.tags = OrderedReader(streams, streams.tags, progress.tags, self._changed.set, "", self._same_tags)
        self._tags_start_over = False
        # The event of the last tag that was committed ahead of it.
        self._early_tag = 0
        self._pointers: PointerEmitter | None = None
        self._count = metrics.EVENTS.labels("externalizer")

    async def run(self) -> None:
        await prepare_store(self._streams, self._files)
        async with asyncio.TaskGroup() as tasks:
            retagging = ask_for_missing_tags(self._streams, self.store, self._has_read_all_tags)
            for work in (self.events.run(), self.tags.run(), self._keep_house(), retagging):
                tasks.create_task(work)
            if self._emits:
                self._pointers = PointerEmitter(self._streams, self.store)
                tasks.create_task(self._pointers.run())
            while True:
                await self._wait_for_work()
                await self._fill_batch()
                async with self._committing:
                    await self._commit(*self._next_batch())
                # Lets the wake-up leave, and the readers refill.
                await asyncio.sleep(0)

    def obstacle(self) -> KeeplineError | None:
        return self.divergence.error or self.writing.error

    async def drain(self) -> None:
        if self.writing.error:
            return
        await self._committing.acquire()
        if self._pointers:
            await self._pointers.finish()
            self._apply([], [])

    async def _same_events(self) -> bool:
        position = max(self.events.position, self.store.progress().furthest, key=lambda one: one.seq)
        if reason := await divergence(self._streams, self._streams.events, position):
            self.divergence.report(diverged(reason))
        else:
            self.divergence.clear()
        return not reason

    async def _same_tags(self) -> bool:
        """A tag names its event's hash, so tags cannot mix two histories, and may all be read again."""
        reason = await divergence(self._streams, self._streams.tags, self.tags.position)
        if reason:
            log.warning("tags were lost: %s. Reading them from the start; missing ones are made again", reason)
            while self.tags.buffer:
                self.tags.take()
            self.tags.start_over()
            self._tags_start_over = True
            async with self._committing:
                await self._commit([], [])
        return not reason

    def _has_read_all_tags(self) -> bool:
        near_the_end = self.tags.pending is not None and self.tags.pending + len(self.tags.buffer) < _BATCH_MESSAGES
        return near_the_end and self.events.pending is not None

    async def _wait_for_work(self) -> None:
        while not self._tag_is_next():
            self._changed.clear()
            if not self.events.buffer:
                await self._changed.wait()
            elif len(self.events.buffer) >= _BATCH_MESSAGES or self.events.pending or self._is_tagged_already():
                return
            else:
                try:
                    async with asyncio.timeout(_UNTAGGED_SECONDS):
                        while not self._tag_is_next():
                            self._changed.clear()
                            await self._changed.wait()
                except TimeoutError:
                    return

    async def _fill_batch(self) -> None:
        """Far behind the log, a full batch is moments away, and costs far less than several small ones."""
        if self._is_filling():
            with suppress(TimeoutError):
                async with asyncio.timeout(_FILL_SECONDS):
                    while self._is_filling():
                        self._changed.clear()
                        await self._changed.wait()

    def _is_filling(self) -> bool:
        readers = (self.events, self.tags)
        return any((one.pending or 0) >= _FAR_BEHIND and len(one.buffer) < _BATCH_MESSAGES for one in readers)

    def _tag_is_next(self) -> bool:
        return bool(self.tags.buffer) and (bool(self.events.buffer) or self.events.pending == 0 or self._tag_is_due(0))

    def _is_tagged_already(self) -> bool:
        return self.events.buffer[0].seq <= self._early_tag <= self.events.buffer[-1].seq

    def _tag_is_due(self, newest_event: int) -> bool:
        return _event_of(self.tags.buffer[0]) <= max(newest_event, self._progress.events.seq)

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
        while self.tags.buffer and (self.events.drained or self._tag_is_due(newest)):
            tags.append(self.tags.take())
        if tags:
            self._early_tag = _event_of(tags[-1])
        return events, tags

    async def _commit(self, events: list[Record], tags: list[Record]) -> None:
        batch = await self._write(events, tags)
        sessions = " ".join(map(str, batch.touched)).encode()
        # An empty wake-up means "any session". A lost one only delays requests until they look for themselves.
        await self._tell_assemblers(sessions if len(sessions) <= _WAKE_UP_BYTES and not batch.forgotten else b"")
        if self._pointers:
            self._pointers.wake()
        self._count.inc(len(batch.admitted))
        for scope, item in batch.admitted:
            if item.rejected:
                metrics.REJECTED.inc()
                log.warning("rejected ref %d of %s", item.position, scope)

    async def _write(self, events: list[Record], tags: list[Record]) -> Batch:
        """A full store is tried again until there is room. The log keeps what comes meanwhile."""
        # A thread costs a turn more than a small commit does, and nothing else here needs the loop meanwhile.
        is_large = sum(len(record.body) for record in events) > _INLINE_BYTES
        while True:
            try:
                batch = (
                    await anyio.to_thread.run_sync(self._apply, events, tags) if is_large else self._apply(events, tags)
                )
            except KeeplineError as error:
                if error.code != "full":
                    raise
                self.writing.report(error)
                await self._tell_assemblers(b"", {TROUBLE_HEADER: "the store or its disk is full"})
                await asyncio.sleep(_FULL_SECONDS)
            else:
                self.writing.clear()
                return batch

    def _apply(self, events: list[Record], tags: list[Record]) -> Batch:
        with commit(self._files) as batch:
            if self._tags_start_over:
                batch.progress.tags = Position()
            batch.add_events(events)
            batch.add_tags(tags)
            if self._pointers:
                batch.progress.emitted = max(batch.progress.emitted, self._pointers.emitted)
            # Before the commit, so that no crash can leave them behind.
            for key in batch.forgotten:
                remove_checkpoints(checkpoint_folder(self._files.path), key)
        self._progress, self._tags_start_over = batch.progress, False
        return batch

    async def _tell_assemblers(self, sessions: bytes, headers: dict[str, str] | None = None) -> None:
        with suppress(nats.errors.Error):
            await self._streams.connection.publish(commits_subject(self._progress.store_id), sessions, headers=headers)

    async def _keep_house(self) -> None:
        while not self._files.was_replaced():
            # The slot of a reader that was killed keeps old pages from being used again.
            self._files.env.reader_check()
            metrics.LAG.labels("externalizer").set((self.events.pending or 0) + len(self.events.buffer))
            if self._pointers:
                metrics.LAG.labels("pointers").set(max(self._progress.items - self._pointers.emitted, 0))
            await asyncio.sleep(0.25)
        raise KeeplineError("unavailable", f"the store in {self._files.path} was deleted or replaced")


async def prepare_store(streams: Streams, files: StoreFiles) -> None:
    """A store that is being rebuilt does not repeat the pointers that an earlier one emitted."""
    check_stream(streams, Store(files).progress())
    while not Store(files).progress().events.seq:
        try:
            quiet_through = await read_mark(streams)
        except NoAnswer:
            await asyncio.sleep(0.5)
            await streams.ensure()
            continue
        with commit(files) as batch:
            batch.progress.quiet_through, batch.progress.stream = quiet_through, streams.events
        return

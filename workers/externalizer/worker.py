"""The externalizer worker: the store's only writer.

Two readers fill buffers from EVENTS and TAGS. The loop takes what both hold and commits it in one transaction, with the
two stream positions, so that after a crash nothing is applied twice. On a turn it waits a moment for the event's tag,
so that both share one commit. After each commit it wakes the assemblers, and then the pointers are emitted.
A huge event is stored a little at a time, and other sessions' events overtake it.
"""

import logging
import math
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

import anyio
import anyio.to_thread
import msgspec
import nats.errors
from nats.aio.msg import Msg

from keepline.bus import tracing
from keepline.bus.retry import retry
from keepline.pipeline.store.files import StoreFiles, shelf_folder
from keepline.pipeline.store.overtaking import BULK_BYTES, bulk, overtakers
from keepline.pipeline.store.packing import Packer
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.shelf import clear_shelves
from keepline.pipeline.store.writer import Batch, commit, read_tag
from keepline.schemas.errors import KeeplineError
from keepline.schemas.headers import TROUBLE_HEADER
from keepline.schemas.stream_messages import Position, StreamMessage
from keepline.schemas.subjects import commits_subject
from keepline.workers.classifier.retag import ask_for_missing_tags
from keepline.workers.externalizer.eraser import Eraser
from keepline.workers.externalizer.pointers import PointerEmitter
from keepline.workers.externalizer.prepare import prepare_store
from keepline.workers.externalizer.scrubber import Scrubber
from keepline.workers.jetstream.divergence import diverged, divergence
from keepline.workers.jetstream.ordered import OrderedReader
from keepline.workers.jetstream.pull import Delivery
from keepline.workers.jetstream.streams import Streams
from keepline.workers.jetstream.traced import event_span
from keepline.workers.jetstream.wakeup import Wakeup
from keepline.workers.runtime import metrics
from keepline.workers.runtime.health import Fault

_FULL_SECONDS = 1.0
_BATCH_MESSAGES = 1024
_BATCH_BYTES = 8 * 1024 * 1024
_INLINE_BYTES = 4 * 1024 * 1024
# Events without a tag are committed after this long. On a turn the tag comes first, and both share one commit.
_UNTAGGED_SECONDS = 0.02
_FAR_BEHIND, _FILL_SECONDS = 256, 0.05
_PROBES_IN_FLIGHT = 16
_WAKE_UP_BYTES = 32 * 1024

logger = logging.getLogger("keepline")


class _Work(NamedTuple):
    """What one commit stores."""

    events: list[StreamMessage]
    ahead: list[StreamMessage]
    tags: list[StreamMessage]


_NOTHING = _Work([], [], [])


class _TagStart(msgspec.Struct, array_like=True):
    seq: int


_decode_tag_start = msgspec.msgpack.Decoder(_TagStart).decode


def _event_of(tag: StreamMessage) -> int:
    try:
        return _decode_tag_start(tag.body).seq
    except msgspec.MsgspecError:
        return 0


class Externalizer:
    def __init__(self, streams: Streams, files: StoreFiles, *, emits: bool = True, is_worker: bool = True) -> None:
        """Without `emits` it leaves pointers to the externalizer that takes the store over.

        Only one that `is_worker` keeps erased values out of the log, and scrubs the store by itself.
        """
        self.store = Store(files)
        self.divergence = Fault("history")
        self.writing = Fault("store")
        self._streams = streams
        self._files = files
        self._packer = Packer()
        self._emits, self._is_worker = emits, is_worker
        self._progress = progress = self.store.progress()
        self._changed = Wakeup()
        self._committing = anyio.Lock(fast_acquire=True)
        self.scrubber = Scrubber(files, self._committing, partial(self._tell_assemblers, b""))
        self._eraser = Eraser(streams, self.store)
        self.events = OrderedReader(streams, streams.events, progress.events, self._changed.notify, self._same_events)
        self.tags = OrderedReader(streams, streams.tags, progress.tags, self._changed.notify, self._same_tags)
        self.events.on_probe = self.tags.on_probe = self._note_probe
        self.events.on_message = self._begin_span
        # Of the events in the buffer, by sequence. Each lasts until its event is committed.
        self._spans: dict[int, tracing.Span] = {}
        self._probes: deque[Position] = deque(maxlen=_PROBES_IN_FLIGHT)
        self._probe_tag: StreamMessage | None = None
        # The newest probe that has its tag, until it is committed.
        self._probe_due: tuple[Position, bytes] | None = None
        # Set and cleared only by the holder of `_committing`.
        self._tags_start_over = False
        # The event of the last tag that was committed ahead of it.
        self._early_tag = 0
        # The sequences of the events in the buffer that are stored already.
        self._overtaken: set[int] = set()
        self._pointers: PointerEmitter | None = None
        self._count = metrics.EVENTS.labels("externalizer")

    async def run(self) -> None:
        preparing = partial(prepare_store, self._streams, self._files)
        await retry(preparing, math.inf, lambda error: error.code == "full", self.writing.report)
        self.writing.clear()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask_for_missing_tags, self._streams, self.store, self._has_read_all_tags)
            for work in (self.events.run, self.tags.run, self._keep_house):
                tasks.start_soon(work)
            if self._is_worker:
                tasks.start_soon(self.scrubber.run)
                tasks.start_soon(self._eraser.run)
            if self._emits:
                self._pointers = PointerEmitter(self._streams, self.store)
                tasks.start_soon(self._pointers.run)
            while True:
                await self._wait_for_work()
                async with self._committing:
                    await self._commit(self._next_batch())
                await self.scrubber.keep_pace()
                # Lets the wake-up leave, and the readers refill.
                await anyio.sleep(0)

    def obstacle(self) -> KeeplineError | None:
        return self.divergence.error or self.writing.error

    async def drain(self) -> None:
        if self.writing.error:
            return
        await self._committing.acquire()
        if self._pointers:
            await self._pointers.finish()
            self._apply(_NOTHING)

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
            logger.warning("tags were lost: %s. Reading them from the start; missing ones are made again", reason)
            async with self._committing:
                while self.tags.buffer:
                    self.tags.take()
                self.tags.start_over()
                self._tags_start_over = True
                await self._commit(_NOTHING)
        return not reason

    def _note_probe(self, message: StreamMessage) -> None:
        """A probe and its tag come from two streams, in either order."""
        if message.subject == self._streams.events_probe:
            self._probes.append(message.position)
        elif read_tag(message):
            self._probe_tag = message
        for probe in self._probes:
            if self._probe_tag and _event_of(self._probe_tag) == probe.seq and probe != self._progress.probe:
                self._probe_due = probe, self._probe_tag.body

    def _begin_span(self, message: Msg, delivery: Delivery) -> None:
        if (span := event_span("store event", message, delivery)).is_recording:
            self._spans[delivery.seq] = span

    def _has_read_all_tags(self) -> bool:
        near_the_end = self.tags.pending is not None and self.tags.pending + len(self.tags.buffer) < _BATCH_MESSAGES
        return near_the_end and self.events.pending is not None

    async def _wait_for_work(self) -> None:
        await self._changed.until(lambda: self.events.buffer or self._tag_is_next() or self._probe_due)
        if self.events.buffer and not self._should_commit():
            await self._changed.until(self._tag_is_next, _UNTAGGED_SECONDS)
        # Far behind the log, a full batch is moments away, and costs far less than several small ones.
        await self._changed.until(lambda: not self._is_filling(), _FILL_SECONDS)

    def _should_commit(self) -> bool:
        is_backlog = len(self.events.buffer) >= _BATCH_MESSAGES or bool(self.events.pending)
        is_backlog = is_backlog or bool(self._overtaken) or bool(bulk(self.events.buffer[0]))
        return self._tag_is_next() or is_backlog or self._is_tagged_already()

    def _is_filling(self) -> bool:
        readers = (self.events, self.tags)
        return any((one.pending or 0) >= _FAR_BEHIND and len(one.buffer) < _BATCH_MESSAGES for one in readers)

    def _tag_is_next(self) -> bool:
        return bool(self.tags.buffer) and (bool(self.events.buffer) or self.events.pending == 0 or self._tag_is_due(0))

    def _is_tagged_already(self) -> bool:
        return self.events.buffer[0].seq <= self._early_tag <= self.events.buffer[-1].seq

    def _tag_is_due(self, newest_event: int) -> bool:
        return _event_of(self.tags.buffer[0]) <= max(newest_event, self._progress.events.seq)

    def _next_batch(self) -> _Work:
        """Keeps the two streams in step during a replay, so that neither piles up in the store."""
        tags_lag = len(self.tags.buffer) >= _BATCH_MESSAGES and self._tag_is_due(0)
        events, ahead = ([], []) if tags_lag else self._next_events()
        tags: list[StreamMessage] = []
        newest = max(self._overtaken, default=events[-1].seq if events else 0)
        while self.tags.buffer and (self.events.drained or self._tag_is_due(newest)):
            tags.append(self.tags.take())
        if tags:
            self._early_tag = _event_of(tags[-1])
        return _Work(events, ahead, tags)

    def _next_events(self) -> tuple[list[StreamMessage], list[StreamMessage]]:
        """Those whose turn it is and, if huge ones have filled the batch, those that may overtake."""
        events: list[StreamMessage] = []
        size = huge = 0
        while self.events.buffer and len(events) < _BATCH_MESSAGES and size < _BATCH_BYTES and huge < BULK_BYTES:
            events.append(event := self.events.take())
            self._overtaken.discard(event.seq)
            size, huge = size + len(event.body), huge + bulk(event)
        if huge < BULK_BYTES:
            return events, []
        new = (event for event in overtakers(self.events.buffer) if event.seq not in self._overtaken)
        ahead = list(islice(new, _BATCH_MESSAGES))
        self._overtaken.update(event.seq for event in ahead)
        return events, ahead

    async def _commit(self, work: _Work) -> None:
        batch = await self._write(work)
        sessions = " ".join(map(str, batch.touched)).encode()
        # An empty wake-up means "any session". A lost one only delays requests until they look for themselves.
        await self._tell_assemblers(sessions if len(sessions) <= _WAKE_UP_BYTES and not batch.forgotten else b"")
        if self._spans:
            for event in (*work.events, *work.ahead):
                self._spans.pop(event.seq, tracing.NO_SPAN).end()
        if self._pointers:
            self._pointers.wake()
        self._eraser.note(batch.touched.values())
        self._count.inc(len(batch.admitted))
        for scope, item in batch.admitted:
            if item.rejected:
                metrics.REJECTED.inc()
                logger.warning("rejected ref %d of %s", item.position, scope)

    async def _write(self, work: _Work) -> Batch:
        """A full store is tried again until there is room. The log keeps what comes meanwhile."""
        # A thread costs a turn more than a small commit does. Beside a huge event it lets the readers go on.
        is_large = any(map(bulk, work.events)) or sum(len(record.body) for record in work.events) > _INLINE_BYTES
        while True:
            try:
                batch = await anyio.to_thread.run_sync(self._apply, work) if is_large else self._apply(work)
            except KeeplineError as error:
                if error.code != "full":
                    raise
                self.writing.report(error)
                await self._tell_assemblers(b"", {TROUBLE_HEADER: "the store or its disk is full"})
                await anyio.sleep(_FULL_SECONDS)
            else:
                self.writing.clear()
                return batch

    def _apply(self, work: _Work) -> Batch:
        probe, tags_start_over = self._probe_due, self._tags_start_over
        emitted = self._pointers.emitted if self._pointers else 0

        def change(batch: Batch) -> None:
            if probe:
                batch.progress.probe, batch.progress.probe_tag = probe
            if tags_start_over:
                batch.progress.tags = Position()
            batch.add_events(work.events)
            batch.add_ahead(work.ahead)
            batch.add_tags(work.tags)
            batch.progress.emitted = max(batch.progress.emitted, emitted)

        views = shelf_folder(self._files.path)
        with commit(self._files, self._packer) as batch:
            change(batch)
            # Before the commit, so that no crash can leave them behind.
            clear_shelves(views, batch.forgotten)
        # And after it, since an assembler may have saved one in between.
        clear_shelves(views, batch.forgotten)
        self.scrubber.note(change, sum(len(record.body) for records in work for record in records), batch)
        self._progress, self._tags_start_over = batch.progress, False
        if self._probe_due is probe:
            self._probe_due = None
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
            await anyio.sleep(0.25)
        raise KeeplineError("unavailable", f"the store in {self._files.path} was deleted or replaced")

"""A stream in order and without gaps, from a position that the caller keeps.

The server numbers its deliveries, so a message that is lost on the way shows as a hole in those numbers. The reader
then makes a new consumer that starts behind the last message that it received.

A gap in the stream's own sequences is normal after `forget`. But in a cluster, a server with damaged files can lack
messages that the others have, and skips them as if they had been deleted. So two servers must agree on a gap: the one
that delivers, and the stream's leader. Each new consumer is placed on a server at random, which is how the reader gets
away from a damaged one, or from the leader.
"""

import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from nats.aio.msg import Msg

from keepline.bus.requester import NoAnswer
from keepline.schemas.errors import KeeplineError
from keepline.schemas.limits import MAX_EVENT_BYTES
from keepline.schemas.stream_messages import Position, StreamMessage
from keepline.workers.jetstream.pull import Delivery, Puller, TemporaryConsumer, temporary_consumer
from keepline.workers.jetstream.streams import Streams, is_no_stream
from keepline.workers.jetstream.wakeup import Wakeup

_PULL_MESSAGES = 1024
_BUFFER_MESSAGES = 2048
# Only a message that has been read can overtake the huge events before it.
_BUFFER_BYTES = 2 * MAX_EVENT_BYTES
_PATIENCE_SECONDS = 60
_IF_AGAIN = "If it does so again, it is damaged: stop it, delete its data folder and start it again"

logger = logging.getLogger("keepline")


class OrderedReader:
    """Fills `buffer`. Its consumer is ephemeral and takes no acks; at any doubt it is replaced by a new one."""

    def __init__(
        self,
        streams: Streams,
        stream: str,
        start: Position,
        on_change: Callable[[], None],
        may_read: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        """`may_read` is asked for each new consumer, once that exists: the stream cannot be replaced under it."""
        self._may_read = may_read
        # Probes are shown to this in place of the buffer. They will be deleted, so `position` never rests on one.
        self.on_probe: Callable[[StreamMessage], None] = lambda probe: None
        # Shown each message that enters the buffer, with all its headers.
        self.on_message: Callable[[Msg, Delivery], None] = lambda message, delivery: None
        self.buffer: deque[StreamMessage] = deque()
        # Messages that the stream holds beyond the buffer; None until the server has said.
        self.pending: int | None = None
        self.stream = stream
        self._streams = streams
        self._start = start
        self._last: StreamMessage | None = None
        self._on_change = on_change
        self._consumer = ""
        # The server that the consumer is on; empty outside a cluster.
        self._server = ""
        self._said = ""
        self._seq = self._consumer_seq = 0
        self._held_back_at: int | None = None
        self._buffered_bytes = 0
        self._taken = Wakeup()

    @property
    def position(self) -> Position:
        """The last message that reached the buffer."""
        return self._last.position if self._last else self._start

    @property
    def drained(self) -> bool:
        return self.pending == 0 and not self.buffer

    def start_over(self) -> None:
        """Only from `may_read`."""
        self._start, self._last = Position(), None

    def take(self) -> StreamMessage:
        record = self.buffer.popleft()
        self._buffered_bytes -= len(record.body)
        self._taken.notify()
        return record

    async def run(self) -> None:
        while True:
            self._seq, pause = self.position.seq, 0.1
            try:
                async with temporary_consumer(self._streams, self.stream, self._seq) as consumer:
                    if self._may_read is None or await self._may_read():
                        await self._read(consumer)
                pause = 1
            except NoAnswer as silence:
                if self._said != (said := str(silence)):
                    self._said = said
                    logger.info("reading %s again from sequence %d: %s", self.stream, self.position.seq + 1, said)
                if is_no_stream(silence):
                    await self._streams.ensure()
            await anyio.sleep(pause)

    async def _read(self, consumer: TemporaryConsumer) -> None:
        self._consumer, self._server, self.pending = consumer.name, consumer.server, consumer.pending
        self._consumer_seq, self._held_back_at, self._said = 0, None, ""
        self._on_change()
        try:
            # Only in a cluster does a gap make `_receive` ask the server.
            puller = Puller(self._streams, self.stream, consumer.name, self._receive, may_wait=bool(consumer.server))
            await puller.run(self._room, self._check_idle)
        finally:
            self.pending, self._consumer = None, ""

    async def _room(self) -> int:
        await self._taken.until(lambda: len(self.buffer) < _BUFFER_MESSAGES and self._buffered_bytes < _BUFFER_BYTES)
        return _PULL_MESSAGES

    async def _receive(self, message: Msg) -> None:
        delivery, consumer = Delivery.of(message), self._consumer
        if delivery.consumer_seq != self._consumer_seq + 1:
            raise NoAnswer("a message was lost on the way")
        if delivery.seq != self._seq + 1:
            await self._check_gap(delivery.seq)
        if consumer != self._consumer:
            raise NoAnswer("the consumer was replaced")
        self._consumer_seq, self.pending = delivery.consumer_seq, delivery.pending
        self._seq, record = delivery.seq, delivery.record(message)
        if message.subject in self._streams.probe_subjects:
            self.on_probe(record)
        else:
            self._last = record
            self.on_message(message, delivery)
            self.buffer.append(record)
            self._buffered_bytes += len(message.data)
        self._on_change()

    async def _check_gap(self, before: int) -> None:
        if not (server := self._server):
            return
        leader = await self._streams.leader(self.stream)
        passed = await self._streams.get(self.stream, seq=self._seq + 1, next_by_subj=">")
        # The answer does not say who gave it, so the leader must be the same before and after.
        if leader and (leader == server or leader != await self._streams.leader(self.stream)):
            raise NoAnswer("one server alone cannot vouch for a gap")
        if passed and self._seq < passed.seq < before:
            logger.warning("%s skipped message %d of %s. %s", server, passed.seq, self.stream, _IF_AGAIN)
            raise NoAnswer("the consumer skipped messages")

    async def _check_idle(self, info: dict[str, Any]) -> None:
        if info["delivered"]["consumer_seq"] != self._consumer_seq:
            raise NoAnswer("the last message was lost on the way")
        if info["delivered"]["stream_seq"] > self._seq:
            await self._check_gap(info["delivered"]["stream_seq"] + 1)
        if info["delivered"]["consumer_seq"] != self._consumer_seq:
            return
        # Once may be a message that came just after the pull had ended.
        if info["num_pending"] and self._held_back_at == self._consumer_seq:
            raise NoAnswer("the consumer holds messages back")
        self._held_back_at = self._consumer_seq if info["num_pending"] else None
        self.pending = info["num_pending"]
        self._on_change()


async def each_message(streams: Streams, stream: str, end: int, visit: Callable[[StreamMessage], None]) -> None:
    """Show `visit` the stream's messages up to the sequence `end`."""
    changed = Wakeup()
    reader = OrderedReader(streams, stream, Position(), changed.notify)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(reader.run)
        seq = 0
        while seq < end and not reader.drained:
            if not reader.buffer:
                if not await changed.until(lambda: reader.buffer or reader.drained, _PATIENCE_SECONDS):
                    raise KeeplineError("unavailable", f"{stream} sent nothing for {_PATIENCE_SECONDS} s")
            elif (seq := (record := reader.take()).seq) <= end:
                visit(record)
        tasks.cancel_scope.cancel()

"""A stream in order and without gaps, from a position that the caller keeps."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from nats.aio.msg import Msg

from keepline.client.requester import NoAnswer
from keepline.pipeline.store.layout import Position
from keepline.pipeline.store.writer import Record
from keepline.schemas.errors import KeeplineError
from keepline.workers.pull import Delivery, Puller
from keepline.workers.streams import NO_STREAM, JetStreamRefusal, Streams

_PULL_MESSAGES = 1024
_BUFFER_MESSAGES = 2048
_BUFFER_BYTES = 16 * 1024 * 1024
_PATIENCE_SECONDS = 60

log = logging.getLogger("keepline")


class OrderedReader:
    """Fills `buffer`. Its consumer is ephemeral and takes no acks; at any doubt it is replaced by a new one."""

    def __init__(
        self,
        streams: Streams,
        stream: str,
        start: Position,
        on_change: Callable[[], None],
        subject: str = "",
        may_read: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        """`may_read` is asked for each new consumer, once that exists: the stream cannot be replaced under it."""
        self._may_read = may_read
        self.buffer: deque[Record] = deque()
        # Messages that the stream holds beyond the buffer; None until the server has said.
        self.pending: int | None = None
        self.stream = stream
        self._streams = streams
        self._subject = subject
        self._start = start
        self._last: Record | None = None
        self._on_change = on_change
        self._consumer = ""
        self._consumer_seq = 0
        self._held_back_at: int | None = None
        self._buffered_bytes = 0
        self._taken = asyncio.Event()

    @property
    def position(self) -> Position:
        """The last message that reached the buffer."""
        return self._last.position if self._last else self._start

    @property
    def _seq(self) -> int:
        return self._last.seq if self._last else self._start.seq

    @property
    def drained(self) -> bool:
        return self.pending == 0 and not self.buffer

    def start_over(self) -> None:
        """Only from `may_read`."""
        self._start, self._last = Position(), None

    def take(self) -> Record:
        record = self.buffer.popleft()
        self._buffered_bytes -= len(record.body)
        self._taken.set()
        return record

    async def run(self) -> None:
        said = ""
        while True:
            name = self._consumer = f"reader-{secrets.token_hex(8)}"
            pause = 0.1
            try:
                pending = await self._create_consumer(name)
                if self._may_read is None or await self._may_read():
                    self._consumer_seq, self._held_back_at, self.pending, said = 0, None, pending, ""
                    self._on_change()
                    await Puller(self._streams, self.stream, name, self._receive).run(self._room, self._check_idle)
                pause = 1
            except NoAnswer as silence:
                if said != str(silence):
                    said = str(silence)
                    log.info("reading %s again from sequence %d: %s", self.stream, self.position.seq + 1, said)
                if isinstance(silence, JetStreamRefusal) and silence.err_code == NO_STREAM:
                    await self._streams.ensure()
            finally:
                self.pending, self._consumer = None, ""
                with suppress(NoAnswer, KeeplineError):
                    await self._streams.api(f"CONSUMER.DELETE.{self.stream}.{name}", seconds=0.2)
            await asyncio.sleep(pause)

    async def _create_consumer(self, name: str) -> int:
        config = {
            "name": name,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self.position.seq + 1,
            "ack_policy": "none",
            "filter_subject": self._subject,
            "inactive_threshold": 30 * 10**9,
            "mem_storage": True,
            "num_replicas": 1,
        }
        endpoint = f"CONSUMER.CREATE.{self.stream}.{name}" + (f".{self._subject}" if self._subject else "")
        info = await self._streams.api(endpoint, {"stream_name": self.stream, "config": config})
        return int(info["num_pending"])

    async def _room(self) -> int:
        while len(self.buffer) >= _BUFFER_MESSAGES or self._buffered_bytes >= _BUFFER_BYTES:
            self._taken.clear()
            await self._taken.wait()
        return _PULL_MESSAGES

    async def _receive(self, message: Msg) -> None:
        delivery = Delivery.of(message)
        if delivery.consumer_seq != self._consumer_seq + 1:
            raise NoAnswer("a message was lost on the way")
        # If the count of pending messages fell by just this one, the gap was there when the last was delivered.
        if delivery.seq != self._seq + 1 and delivery.pending + 1 != self.pending:
            await self._check_gap(delivery.seq)
        self._consumer_seq, self.pending = delivery.consumer_seq, delivery.pending
        self._last = delivery.record(message)
        self.buffer.append(self._last)
        self._buffered_bytes += len(message.data)
        self._on_change()

    async def _check_gap(self, before: int) -> None:
        """On nats-server 2.9.10, purging one subject moves consumers past the messages of the others."""
        consumer = self._consumer
        passed = await self._streams.get(self.stream, seq=self._seq + 1, next_by_subj=self._subject or ">")
        if consumer != self._consumer or (passed and self._seq < passed.seq < before):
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


async def each_message(streams: Streams, stream: str, end: int, visit: Callable[[Record], None]) -> None:
    """Show `visit` the stream's messages up to the sequence `end`."""
    changed = asyncio.Event()
    reader = OrderedReader(streams, stream, Position(), changed.set)
    async with asyncio.TaskGroup() as tasks:
        reading = tasks.create_task(reader.run())
        seq = 0
        while seq < end and not reader.drained:
            if reader.buffer:
                if (seq := (record := reader.take()).seq) <= end:
                    visit(record)
                continue
            changed.clear()
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await changed.wait()
            except TimeoutError:
                raise KeeplineError("unavailable", f"{stream} sent nothing for {_PATIENCE_SECONDS} s") from None
        reading.cancel()

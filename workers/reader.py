"""A stream in order and without gaps, from a position that the caller keeps."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nats.aio.msg import Msg

from keepline.client.requester import NoAnswer
from keepline.pipeline.store.layout import Position
from keepline.pipeline.store.writer import Record
from keepline.schemas.headers import own_headers
from keepline.workers.pull import Delivery, Puller
from keepline.workers.streams import Streams

_PULL_MESSAGES = 1024
_BUFFER_MESSAGES = 2048
_BUFFER_BYTES = 16 * 1024 * 1024

log = logging.getLogger("keepline")


class OrderedReader:
    """Fills `buffer`. Its consumer is ephemeral and takes no acks; at any doubt it is replaced by a new one."""

    def __init__(
        self, streams: Streams, stream: str, start: Position, on_change: Callable[[], None], subject: str = ""
    ) -> None:
        self.buffer: deque[Record] = deque()
        # Messages that the stream holds beyond the buffer; None until the server has said.
        self.pending: int | None = None
        self.stream = stream
        self._streams = streams
        self._subject = subject
        self._start = start
        self._last: Record | None = None
        self._on_change = on_change
        self._consumer_seq = 0
        self._buffered_bytes = 0
        self._taken = asyncio.Event()

    @property
    def position(self) -> Position:
        """The last message that reached the buffer."""
        return self._last.position if self._last else self._start

    @property
    def drained(self) -> bool:
        return self.pending == 0 and not self.buffer

    def take(self) -> Record:
        record = self.buffer.popleft()
        self._buffered_bytes -= len(record.body)
        self._taken.set()
        return record

    async def run(self) -> None:
        while True:
            name = f"reader-{secrets.token_hex(8)}"
            try:
                await self._create_consumer(name)
                await Puller(self._streams, self.stream, name, self._receive).run(self._room, self._check_idle)
            except NoAnswer as silence:
                log.info("reading %s again from sequence %d: %s", self.stream, self.position.seq + 1, silence)
                with suppress(NoAnswer):
                    await self._streams.api(f"CONSUMER.DELETE.{self.stream}.{name}", seconds=0.2)
                await asyncio.sleep(0.1)

    async def _create_consumer(self, name: str) -> None:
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
        self._consumer_seq, self.pending = 0, info["num_pending"]
        self._on_change()

    async def _room(self) -> int:
        while len(self.buffer) >= _BUFFER_MESSAGES or self._buffered_bytes >= _BUFFER_BYTES:
            self._taken.clear()
            await self._taken.wait()
        return _PULL_MESSAGES

    def _receive(self, message: Msg) -> None:
        delivery = Delivery.of(message)
        if delivery.consumer_seq != self._consumer_seq + 1:
            raise NoAnswer("a message was lost on the way")
        self._consumer_seq, self.pending = delivery.consumer_seq, delivery.pending
        self._last = Record(delivery.seq, delivery.time_ns, message.subject, own_headers(message.headers), message.data)
        self.buffer.append(self._last)
        self._buffered_bytes += len(message.data)
        self._on_change()

    def _check_idle(self, info: dict[str, Any]) -> None:
        if info["delivered"]["consumer_seq"] != self._consumer_seq:
            raise NoAnswer("the last message was lost on the way")
        if info["num_pending"]:
            raise NoAnswer("the consumer holds messages back")
        self.pending = 0
        self._on_change()

"""A second server's account of a replicated stream, for clusters in which one server's cannot be trusted.

A leader that is cut off goes on writing messages that the others never get. When it is back, nats-server 2.9.10 keeps
them, at sequences where the others have since stored acknowledged ones. Its copy then looks whole, and only another
copy shows the difference. So a reader of such a cluster takes a message only once two servers have delivered it.
"""

import logging
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from nats.aio.msg import Msg

from keepline.bus.requester import NoAnswer
from keepline.workers.jetstream.pull import Delivery, Puller, TemporaryConsumer, temporary_consumer
from keepline.workers.jetstream.streams import REPLACE_SERVER, Streams
from keepline.workers.jetstream.wakeup import Wakeup

_TRUSTED_FROM = (2, 11)
_PULL_MESSAGES = 2048
_WAIT_SECONDS = 2
_PLACEMENTS = 8

log = logging.getLogger("keepline")


class Witness:
    """One for each reader. It compares sequences and times, so the second server sends no payloads."""

    def __init__(self, streams: Streams, stream: str) -> None:
        self._streams = streams
        self._stream = stream
        # The two servers that are being compared; empty while one is enough.
        self._pair: set[str] = set()
        # What the second has delivered, and whether each is a probe.
        self._seen: deque[tuple[Delivery, bool]] = deque()
        self._changed = Wakeup()
        # The last sequence at which two servers had different messages, and those two.
        self._dispute: tuple[int, set[str]] = (0, set())

    @asynccontextmanager
    async def beside(self, first: TemporaryConsumer) -> AsyncIterator[None]:
        """Follow the stream from where `first` starts, on another server, if the cluster calls for it."""
        version, self._pair = self._streams.connection.connected_server_version, set()
        is_suspect = first.server and (version.major, version.minor) < _TRUSTED_FROM
        if not is_suspect or not await self._streams.leader(self._stream):
            yield
            return
        for _ in range(_PLACEMENTS):
            async with temporary_consumer(self._streams, self._stream, first.after, headers_only=True) as second:
                if second.server == first.server:
                    continue
                self._pair, self._seen = {first.server, second.server}, deque()
                puller = Puller(self._streams, self._stream, second.name, self._receive)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(puller.run, self._room, self._idle)
                    yield
                    tasks.cancel_scope.cancel()
                return
        raise NoAnswer("no second server takes a consumer")

    async def confirm(self, delivery: Delivery, is_probe: bool) -> None:
        """To be shown each message of the first server. A probe may be deleted before both have delivered it."""
        if not self._pair:
            return
        while True:
            if not await self._changed.until(lambda: self._seen, _WAIT_SECONDS):
                raise NoAnswer("the second server holds messages back")
            other, other_is_probe = self._seen[0]
            if is_probe and other.seq > delivery.seq:
                return
            self._seen.popleft()
            self._changed.notify()
            if not other_is_probe or other.seq >= delivery.seq:
                break
        if other.seq != delivery.seq:
            raise NoAnswer("one of two servers skipped a message")
        if other.time_ns != delivery.time_ns:
            self._dispute = delivery.seq, self._pair
            raise NoAnswer(f"{' and '.join(sorted(self._pair))} differ on message {delivery.seq}")
        if delivery.seq == self._dispute[0]:
            for outvoted in self._dispute[1] - self._pair:
                log.warning("%s has a wrong message %d in %s: %s", outvoted, delivery.seq, self._stream, REPLACE_SERVER)

    async def _receive(self, message: Msg) -> None:
        self._seen.append((Delivery.of(message), message.subject in self._streams.probe_subjects))
        self._changed.notify()

    async def _room(self) -> int:
        await self._changed.until(lambda: len(self._seen) < _PULL_MESSAGES)
        return _PULL_MESSAGES

    async def _idle(self, info: dict[str, Any]) -> None:
        pass

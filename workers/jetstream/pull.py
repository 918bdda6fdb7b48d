"""Pulling from a consumer without pause.

nats-py's `fetch` loop, its ordered consumer and FastStream's pull subscriber each wait, reorder or skip messages.
"""

import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import anyio
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy

from keepline.bus.connection import skip_the_queue
from keepline.bus.requester import NoAnswer
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.schemas.headers import own_headers
from keepline.schemas.stream_messages import StreamMessage
from keepline.workers.jetstream.streams import Streams

_EXPIRES_SECONDS = 2.0
_GRACE_SECONDS = 0.005
_MOST_UNANSWERED = 2
_WATCH_SECONDS = 0.25
_PULL_BYTES = 16 * 1024 * 1024


class Delivery(NamedTuple):
    """What the server says of a message in its ack subject."""

    attempts: int
    seq: int
    consumer_seq: int
    time_ns: int
    pending: int

    @classmethod
    def of(cls, message: Msg) -> "Delivery":
        tokens = message.reply.split(".")
        # Newer servers put a domain and an account hash first.
        start = 4 if len(tokens) == 9 else 6
        return cls(*map(int, tokens[start : start + 5]))

    def record(self, message: Msg) -> StreamMessage:
        return StreamMessage(self.seq, self.time_ns, message.subject, own_headers(message.headers), message.data)


class TemporaryConsumer(NamedTuple):
    name: str
    # The messages that it has to deliver at its start.
    pending: int
    # A cluster places it on one of the stream's servers at random. Empty outside a cluster.
    server: str


@asynccontextmanager
async def temporary_consumer(streams: Streams, stream: str, after: int) -> AsyncIterator[TemporaryConsumer]:
    """It takes no acks, and is deleted afterwards."""
    name = f"reader-{secrets.token_hex(8)}"
    config = ConsumerConfig(
        name=name,
        deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
        opt_start_seq=after + 1,
        ack_policy=AckPolicy.NONE,
        inactive_threshold=30,
        mem_storage=True,
        num_replicas=1,
    )
    try:
        info = await streams.manager.add_consumer(stream, config)
        yield TemporaryConsumer(name, info.num_pending or 0, (info.cluster and info.cluster.leader) or "")
    finally:
        with suppress(KeeplineError), anyio.move_on_after(0.2, shield=True):
            await streams.manager.delete_consumer(stream, name)


class Puller:
    """Keeps one pull request open. `run` ends only by `NoAnswer`, when the consumer needs looking at."""

    def __init__(
        self,
        streams: Streams,
        stream: str,
        consumer: str,
        receive: Callable[[Msg], Awaitable[None]],
        *,
        may_wait: bool = True,
    ) -> None:
        """`may_wait` says that `receive` may wait for the server. One that never does is called sooner."""
        self._may_wait = may_wait
        self._streams = streams
        self._consumer = f"{stream}.{consumer}"
        self._receive = receive
        self._inbox = f"_INBOX.{secrets.token_hex(12)}."
        self._request = self._reconnects = self._unanswered = 0
        self._messages_left = self._bytes_left = 0
        self._done = anyio.Event()
        self._failure: NoAnswer | None = None
        self._subscription: Subscription | None = None
        self.received = 0

    async def finish(self) -> None:
        """Take what is on its way and no more, so that nothing waits for redelivery."""
        if self._subscription and not self._failure:
            with suppress(nats.errors.Error):
                await self._subscription.drain()  # type: ignore[no-untyped-call]

    def stop(self, reason: str) -> None:
        self._failure = self._failure or NoAnswer(reason)
        self._done.set()

    async def run(self, room: Callable[[], Awaitable[int]], idle: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
        """`room` waits until messages are wanted and says how many. `idle` is shown the consumer when none came."""
        connection = self._streams.connection
        subscription = await connection.subscribe(self._inbox + "*", cb=self._on_message, pending_bytes_limit=1 << 30)
        if not self._may_wait:
            skip_the_queue(connection, subscription)
        self._subscription, self._reconnects = subscription, connection.stats["reconnects"]
        try:
            while True:
                wanted, before = await room(), self.received
                await self._pull(wanted)
                if self.received == before:
                    info = await self._streams.api(f"CONSUMER.INFO.{self._consumer}")
                    if self.received == before:
                        await idle(info)
        except nats.errors.Error as error:
            raise NoAnswer(str(error)) from None
        finally:
            self._failure = self._failure or NoAnswer("stopped")
            with suppress(nats.errors.Error), anyio.move_on_after(1, shield=True):
                await subscription.unsubscribe()

    async def _pull(self, wanted: int) -> None:
        connection = self._streams.connection
        if self._failure:
            raise self._failure
        max_bytes = max(_PULL_BYTES, 2 * connection.max_payload)
        # A request whose bytes run out exactly ends without a status, so it counts as done a little early.
        self._messages_left, self._bytes_left = wanted, max_bytes * 3 // 4
        self._request += 1
        self._done = anyio.Event()
        request = {"batch": wanted, "max_bytes": max_bytes, "expires": int(_EXPIRES_SECONDS * 1e9)}
        reply = f"{self._inbox}{self._request}"
        await connection.publish(f"$JS.API.CONSUMER.MSG.NEXT.{self._consumer}", jsontext.dumps(request), reply)
        # A request that expires just as a message arrives is dropped without a status too, so the clock ends it.
        before, expiry = self.received, time.monotonic() + _EXPIRES_SECONDS + _GRACE_SECONDS
        while not self._done.is_set() and (left := expiry - time.monotonic()) > 0:
            with anyio.move_on_after(min(left, _WATCH_SECONDS)):
                await self._done.wait()
            if connection.stats["reconnects"] != self._reconnects:
                raise NoAnswer("the connection was lost")
        # A slow receiver is still at work on this request's messages, and more would only pile up behind them.
        while not self._done.is_set() and self._subscription and self._subscription.pending_msgs:
            await anyio.sleep(_GRACE_SECONDS)
        if self._failure:
            raise self._failure
        self._unanswered = 0 if self._done.is_set() or self.received != before else self._unanswered + 1
        if self._unanswered == _MOST_UNANSWERED:
            raise NoAnswer("the consumer went silent")

    async def _on_message(self, message: Msg) -> None:
        if self._failure:
            return
        if not message.reply:
            self._on_status(message)
            return
        try:
            await self._receive(message)
        except NoAnswer as failure:
            self._failure = failure
        self.received += 1
        self._messages_left -= 1
        self._bytes_left -= len(message.data) + 256
        if self._failure or self._messages_left <= 0 or self._bytes_left <= 0:
            self._done.set()

    def _on_status(self, message: Msg) -> None:
        self._unanswered = 0
        if message.subject != f"{self._inbox}{self._request}":
            return
        headers = message.headers or {}
        status, description = headers.get("Status"), headers.get("Description", "").partition("\r")[0]
        if status not in ("404", "408") and "MaxBytes" not in description and "Batch Completed" not in description:
            self._failure = NoAnswer(f"the consumer answered {status} {description}")
        self._done.set()

"""The classifier worker. Any number share one durable consumer; each acks an event once its tag is stored."""

import asyncio
import hashlib
import logging
from contextlib import suppress
from typing import Any

import anyio
import nats.errors
from nats.aio.msg import Msg

from keepline.client.requester import NoAnswer, read_ack
from keepline.pipeline import intake, tokens
from keepline.schemas.errors import KeeplineError
from keepline.schemas.headers import own_headers
from keepline.schemas.records import Reading
from keepline.schemas.subjects import Scope
from keepline.workers import tagging
from keepline.workers.pull import Delivery, Puller
from keepline.workers.settings import Settings
from keepline.workers.streams import Streams

CONSUMER = "classifier"

_ACK_WAIT_SECONDS = 5
_PULL_MESSAGES = 256
_MAX_IN_HAND = 512
_INLINE_BYTES = 64 * 1024
_LARGE_AT_ONCE = 2
_ATTEMPTS_BEFORE_ISOLATION = 5

log = logging.getLogger("keepline")


class Classifier:
    def __init__(self, streams: Streams, settings: Settings) -> None:
        self._streams = streams
        self._settings = settings
        self._rules = settings.rules()
        self._in_hand: dict[asyncio.Task[None], Msg] = {}
        self._freed = asyncio.Event()
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)
        self._draining = False
        tokens.encoding()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._hold_on)
            while True:
                try:
                    await self._ensure_consumer()
                    await Puller(self._streams, self._streams.events, CONSUMER, self._take).run(self._room, self._idle)
                except NoAnswer as silence:
                    log.info("pulling events again: %s", silence)
                    await asyncio.sleep(0.2)

    async def drain(self) -> None:
        self._draining = True
        while self._in_hand:
            await asyncio.wait(list(self._in_hand))

    async def _ensure_consumer(self) -> None:
        config = {
            "durable_name": CONSUMER,
            "ack_policy": "explicit",
            "ack_wait": _ACK_WAIT_SECONDS * 10**9,
            "max_ack_pending": 16_384,
        }
        stream = self._streams.events
        await self._streams.api(
            f"CONSUMER.DURABLE.CREATE.{stream}.{CONSUMER}", {"stream_name": stream, "config": config}
        )

    async def _room(self) -> int:
        while self._draining or len(self._in_hand) > _MAX_IN_HAND - _PULL_MESSAGES:
            self._freed.clear()
            await self._freed.wait()
        return _PULL_MESSAGES

    def _idle(self, info: dict[str, Any]) -> None:
        pass

    def _take(self, message: Msg) -> None:
        task = asyncio.create_task(self._handle(message))
        self._in_hand[task] = message
        task.add_done_callback(self._release)

    def _release(self, task: asyncio.Task[None]) -> None:
        del self._in_hand[task]
        self._freed.set()
        if not task.cancelled() and task.exception():
            log.warning("an event is left for redelivery: %r", task.exception())

    async def _hold_on(self) -> None:
        """Tell the server that slow events are still in hand, so that it does not hand them out again."""
        seen: set[asyncio.Task[None]] = set()
        while True:
            await asyncio.sleep(_ACK_WAIT_SECONDS / 4)
            for message in [message for task, message in self._in_hand.items() if task in seen]:
                with suppress(nats.errors.Error):
                    await self._streams.connection.publish(message.reply, b"+WPI")
            seen = set(self._in_hand)

    async def _handle(self, message: Msg) -> None:
        delivery, scope, headers = Delivery.of(message), Scope.of(message.subject), own_headers(message.headers)
        arrival = intake.identify(scope, headers, message.data)
        if isinstance(arrival, intake.Whole | intake.Closer):
            sha256, reading = await self._read(message, delivery, headers, arrival)
            tag = tagging.encode_tag(delivery.seq, sha256, reading, self._rules, self._streams.connection.max_payload)
            await self._store(scope.subject("tags", self._streams.shard), tag)
        await self._streams.connection.publish(message.reply)

    async def _read(
        self, message: Msg, delivery: Delivery, headers: dict[str, str], arrival: intake.Whole | intake.Closer
    ) -> tuple[bytes, Reading]:
        body, suspect = message.data, delivery.attempts > _ATTEMPTS_BEFORE_ISOLATION
        if isinstance(arrival, intake.Whole) and len(body) <= _INLINE_BYTES and not suspect:
            return hashlib.sha256(body).digest(), tagging.read_event(headers, body, self._rules)
        async with self._large:
            if isinstance(arrival, intake.Closer):
                try:
                    body = await tagging.gather_pieces(self._streams, message.subject, delivery.seq, arrival)
                except KeeplineError as error:
                    return bytes.fromhex(arrival.closing.sha256), Reading(rejected=error.message)
            if suspect:
                return await tagging.read_isolated(headers, body, self._settings)
            return await tagging.read_apart(headers, body, self._rules)

    async def _store(self, subject: str, tag: bytes) -> None:
        while True:
            try:
                read_ack(await self._streams.requester.ask(subject, tag, tagging.TAG_HEADERS, 2))
                return
            except (NoAnswer, KeeplineError) as failure:
                if self._streams.connection.is_closed:
                    raise
                log.warning("cannot store a tag yet: %s", failure)
                await asyncio.sleep(0.5)

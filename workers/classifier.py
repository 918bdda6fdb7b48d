"""The classifier worker. Any number share one durable consumer; each acks an event once its tag is stored."""

import asyncio
import hashlib
import logging
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import anyio
import msgspec
import nats.errors
from nats.aio.msg import Msg

from keepline.client.requester import NoAnswer, read_ack
from keepline.pipeline import intake, tokens
from keepline.pipeline.store.writer import Record
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Reading
from keepline.schemas.subjects import Scope, verb_of
from keepline.workers import metrics, tagging
from keepline.workers.consumer import ACK_WAIT_SECONDS, SharedConsumer
from keepline.workers.pull import Delivery, Puller
from keepline.workers.retagging import Retag, retag_subject
from keepline.workers.settings import Settings
from keepline.workers.streams import Streams
from keepline.workers.trouble import Trouble

_WATCH_SECONDS = 1.0
# No prompt waits for an ack, so acks let the turn go first, and leave together.
_GATHER_SECONDS = 0.025
_PULL_MESSAGES = 256
_MAX_IN_HAND = 512
_INLINE_BYTES = 64 * 1024
_LARGE_AT_ONCE = 3
_ATTEMPTS_BEFORE_ISOLATION = 5

log = logging.getLogger("keepline")


class Classifier:
    def __init__(self, streams: Streams, settings: Settings) -> None:
        self._streams = streams
        self._settings = settings
        self._rules = settings.rules()
        self._in_hand: dict[asyncio.Task[None], Msg] = {}
        self._freed = asyncio.Event()
        self._acks: list[str] = []
        self._acks_due = asyncio.Event()
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._draining = False
        self._consumer = SharedConsumer(streams)
        self._puller: Puller | None = None
        self._trouble = Trouble("tags")
        self._count = metrics.EVENTS.labels("classifier")
        tokens.encoding()

    async def run(self) -> None:
        await self._streams.connection.subscribe(retag_subject(self._streams), "classifiers", cb=self._on_retag)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._hold_on)
            tasks.start_soon(self._watch)
            tasks.start_soon(self._send_acks)
            said = ""
            while True:
                try:
                    await self._consumer.join()
                    said = ""
                    self._puller = Puller(self._streams, self._streams.events, self._consumer.name, self._take)
                    await self._puller.run(self._room, self._idle)
                except NoAnswer as silence:
                    if said != str(silence):
                        said = str(silence)
                        log.info("pulling events again: %s", said)
                    await asyncio.sleep(0.2)

    async def drain(self) -> None:
        self._draining = True
        if self._puller:
            await self._puller.finish()
        while self._in_hand:
            await asyncio.wait(list(self._in_hand))
        await self._flush_acks()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            name = self._consumer.name
            with suppress(NoAnswer):
                await self._consumer.watch(busy=bool(self._in_hand) or self._draining)
            if self._puller and name != self._consumer.name:
                self._puller.stop("the consumer was replaced")

    async def _on_retag(self, message: Msg) -> None:
        asked = msgspec.json.decode(message.data, type=Retag)
        with suppress(NoAnswer):
            info = await self._consumer.info()
            delivered = info["delivered"]["stream_seq"]
            acked = info["ack_floor"]["stream_seq"] if info["num_ack_pending"] else delivered
            # Later events are still the consumer's to deliver.
            passed = delivered if self._consumer.is_owed_an_ack else min(acked, self._consumer.acked_long_ago)
            made = 0
            for seq in asked.seqs:
                if seq <= passed and (record := await self._streams.get(self._streams.events, seq=seq)):
                    await self._tag(record, seq > acked or asked.attempts > _ATTEMPTS_BEFORE_ISOLATION)
                    made += 1
            await self._streams.connection.publish(message.reply, b"%d" % made)

    async def _room(self) -> int:
        while self._draining or len(self._in_hand) > _MAX_IN_HAND - _PULL_MESSAGES:
            self._freed.clear()
            await self._freed.wait()
        return _PULL_MESSAGES

    async def _idle(self, info: dict[str, Any]) -> None:
        pass

    async def _take(self, message: Msg) -> None:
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
            await asyncio.sleep(ACK_WAIT_SECONDS / 4)
            for message in [message for task, message in self._in_hand.items() if task in seen]:
                with suppress(nats.errors.Error):
                    await self._streams.connection.publish(message.reply, b"+WPI")
            seen = set(self._in_hand)

    async def _handle(self, message: Msg) -> None:
        delivery = Delivery.of(message)
        if verb_of(message.subject) == "events":
            await self._tag(delivery.record(message), delivery.attempts > _ATTEMPTS_BEFORE_ISOLATION)
        self._acks.append(message.reply)
        self._acks_due.set()

    async def _send_acks(self) -> None:
        while True:
            await self._acks_due.wait()
            await asyncio.sleep(_GATHER_SECONDS)
            await self._flush_acks()

    async def _flush_acks(self) -> None:
        self._acks_due.clear()
        acks, self._acks = self._acks, []
        # An event whose ack is lost comes again, and its second tag changes nothing.
        with suppress(nats.errors.Error):
            for subject in acks:
                await self._streams.connection.publish(subject)

    async def _tag(self, record: Record, suspect: bool) -> None:
        scope = Scope.of(record.subject)
        arrival = intake.identify(scope, record.headers, record.body)
        if isinstance(arrival, intake.Whole | intake.Closer):
            sha256, reading = await self._read(record, arrival, suspect)
            tag = tagging.encode_tag(record.seq, sha256, reading, self._rules, self._streams.connection.max_payload)
            await self._store(scope.subject("tags", self._streams.shard), tag)
            self._count.inc()

    async def _read(
        self, record: Record, arrival: intake.Whole | intake.Closer, suspect: bool
    ) -> tuple[bytes, Reading]:
        headers, body = record.headers, record.body
        if isinstance(arrival, intake.Whole) and len(body) <= _INLINE_BYTES and not suspect:
            return hashlib.sha256(body).digest(), tagging.read_event(headers, body, self._rules)
        if suspect and isinstance(arrival, intake.Whole):
            # Without waiting for a turn, which this very event may be holding.
            return await tagging.read_isolated(headers, body, self._settings)
        # One large event of a session at a time, so that a burst of them leaves room for other sessions.
        async with self._turns.setdefault(record.subject, asyncio.Lock()), self._large:
            if isinstance(arrival, intake.Closer):
                try:
                    body = await tagging.gather_pieces(self._streams, record.subject, record.seq, arrival)
                except KeeplineError as error:
                    if error.code == "unavailable":
                        raise
                    return bytes.fromhex(arrival.closing.sha256), Reading(rejected=error.message)
            if suspect:
                return await tagging.read_isolated(headers, body, self._settings)
            return await tagging.read_apart(headers, body, self._rules)

    async def _store(self, subject: str, tag: bytes) -> None:
        while True:
            try:
                read_ack(await self._streams.requester.ask(subject, tag, tagging.TAG_HEADERS, 2))
                self._trouble.clear()
                return
            except (NoAnswer, KeeplineError) as failure:
                if self._streams.connection.is_closed:
                    raise
                code = failure.code if isinstance(failure, KeeplineError) else "unavailable"
                self._trouble.report(KeeplineError(code, f"cannot store tags in {self._streams.tags} yet ({failure})"))
                await asyncio.sleep(0.5)

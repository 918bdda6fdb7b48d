"""The classifier worker. Any number share one durable consumer; each acks an event once its tag is stored."""

import asyncio
import logging
import math
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import msgspec
import nats.errors
from nats.aio.msg import Msg

from keepline.bus.requester import NoAnswer
from keepline.bus.retry import retry
from keepline.pipeline.session import intake
from keepline.pipeline.text import tokens
from keepline.schemas.errors import KeeplineError
from keepline.schemas.stream_messages import StreamMessage
from keepline.schemas.subjects import Scope, verb_of
from keepline.workers.classifier import tagging
from keepline.workers.classifier.consumer import ACK_WAIT_SECONDS, SharedConsumer
from keepline.workers.classifier.lanes import Lanes
from keepline.workers.classifier.retag import Retag
from keepline.workers.jetstream.probe import PROBE_BODY, PROBE_SHA256, replace_probe
from keepline.workers.jetstream.pull import Delivery, Puller
from keepline.workers.jetstream.streams import MOST_UNACKED, Streams
from keepline.workers.jetstream.traced import event_span
from keepline.workers.jetstream.wakeup import Wakeup
from keepline.workers.runtime import metrics
from keepline.workers.runtime.health import Fault
from keepline.workers.settings import Settings

_WATCH_SECONDS = 1.0
# No prompt waits for an ack, so acks let the turn go first, and leave together.
_GATHER_SECONDS = 0.1
_PULL_MESSAGES = 256
_MAX_IN_HAND = 512
_ATTEMPTS_BEFORE_ISOLATION = 5

logger = logging.getLogger("keepline")


class Classifier:
    def __init__(self, streams: Streams, settings: Settings) -> None:
        self._streams = streams
        self._rules = settings.rules()
        # The ack subjects of the events that are being tagged.
        self._in_hand: set[str] = set()
        self._freed = Wakeup()
        self._storing = asyncio.Semaphore(MOST_UNACKED)
        self._acks: list[str] = []
        self._acks_due = Wakeup()
        self._lanes = Lanes(streams, settings)
        self._draining = False
        self._consumer = SharedConsumer(streams)
        self._puller: Puller | None = None
        self._fault = Fault("tags")
        self._count = metrics.EVENTS.labels("classifier")
        tokens.load()

    async def run(self) -> None:
        # nats-py's callback starts a task for each event, and one of anyio's costs several times one of asyncio's.
        async with anyio.create_task_group() as tasks, asyncio.TaskGroup() as self._tagging:
            for work in (self._hold_on, self._watch, self._lanes.side.end_when_idle, self._send_acks):
                tasks.start_soon(work)
            said = ""
            while True:
                try:
                    await self._consumer.join()
                    said = ""
                    self._puller = Puller(
                        self._streams, self._streams.events, self._consumer.name, self._take, may_wait=False
                    )
                    await self._puller.run(self._room, self._idle)
                except NoAnswer as silence:
                    if said != str(silence):
                        said = str(silence)
                        logger.info("pulling events again: %s", said)
                    await anyio.sleep(0.2)

    async def drain(self) -> None:
        self._draining = True
        if self._puller:
            await self._puller.finish()
        while self._in_hand:
            await anyio.sleep(0.01)
        await self._flush_acks()

    async def _watch(self) -> None:
        while True:
            await anyio.sleep(_WATCH_SECONDS)
            name = self._consumer.name
            with suppress(NoAnswer):
                await self._consumer.watch(busy=bool(self._in_hand) or self._draining)
            if self._puller and name != self._consumer.name:
                self._puller.stop("the consumer was replaced")

    async def retag(self, request: Msg) -> bytes:
        """Tag again the events that a store still waits for. The answer is their number."""
        asked, info = msgspec.json.decode(request.data, type=Retag), await self._consumer.info()
        delivered = info["delivered"]["stream_seq"]
        acked = info["ack_floor"]["stream_seq"] if info["num_ack_pending"] else delivered
        # Later events are still the consumer's to deliver.
        passed = delivered if self._consumer.is_owed_an_ack else min(acked, self._consumer.acked_long_ago)
        made = 0
        for seq in asked.seqs:
            if seq <= passed and (record := await self._streams.get(self._streams.events, seq=seq)):
                await self._tag(record, seq > acked or asked.attempts > _ATTEMPTS_BEFORE_ISOLATION)
                made += 1
        return b"%d" % made

    async def _room(self) -> int:
        while self._draining or len(self._in_hand) > _MAX_IN_HAND - _PULL_MESSAGES:
            await self._freed.wait()
        return _PULL_MESSAGES

    async def _idle(self, info: dict[str, Any]) -> None:
        pass

    async def _take(self, message: Msg) -> None:
        self._in_hand.add(message.reply)
        self._tagging.create_task(self._handle(message))

    async def _hold_on(self) -> None:
        """Tell the server that slow events are still in hand, so that it does not hand them out again."""
        seen: set[str] = set()
        while True:
            await anyio.sleep(ACK_WAIT_SECONDS / 4)
            for subject in self._in_hand & seen:
                with suppress(nats.errors.Error):
                    await self._streams.connection.publish(subject, b"+WPI")
            seen = set(self._in_hand)

    async def _handle(self, message: Msg) -> None:
        try:
            delivery = Delivery.of(message)
            if verb_of(message.subject) == "events":
                with event_span("classify event", message, delivery):
                    await self._tag(delivery.record(message), delivery.attempts > _ATTEMPTS_BEFORE_ISOLATION)
            elif message.subject == self._streams.events_probe:
                await self._tag_probe(delivery.seq)
            self._acks.append(message.reply)
            self._acks_due.notify()
        except Exception as error:
            # Another exception's text may quote the payload.
            cause = error if isinstance(error, KeeplineError) else type(error).__name__
            logger.warning("an event is left for redelivery: %s", cause)
        finally:
            self._in_hand.discard(message.reply)
            self._freed.notify()

    async def _send_acks(self) -> None:
        while True:
            await self._acks_due.until(lambda: self._acks)
            await anyio.sleep(_GATHER_SECONDS)
            await self._flush_acks()

    async def _flush_acks(self) -> None:
        acks, self._acks = self._acks, []
        # An event whose ack is lost comes again, and its second tag changes nothing.
        with suppress(nats.errors.Error):
            for subject in acks:
                await self._streams.connection.publish(subject)

    async def _tag(self, record: StreamMessage, suspect: bool) -> None:
        scope = Scope.of(record.subject)
        arrival = intake.identify(scope, record.headers, record.body)
        if isinstance(arrival, intake.Whole | intake.Closer):
            sha256, reading = await self._lanes.read(record, arrival, suspect)
            tag = tagging.encode_tag(record.seq, sha256, reading, self._rules, self._streams.connection.max_payload)
            await self._store(scope.subject("tags", self._streams.shard), tag)
            self._count.inc()

    async def _tag_probe(self, seq: int) -> None:
        streams, reading = self._streams, tagging.read_event({}, PROBE_BODY, self._rules)
        tag = tagging.encode_tag(seq, PROBE_SHA256, reading, self._rules, streams.connection.max_payload)
        # A probe that gets no tag has found what it was looking for.
        with suppress(KeeplineError):
            await replace_probe(streams, streams.tags, streams.probe_tags, tag, tagging.TAG_HEADERS)

    async def _store(self, subject: str, tag: bytes) -> None:
        def report(error: KeeplineError) -> None:
            self._fault.report(KeeplineError(error.code, f"cannot store tags in {self._streams.tags} yet ({error})"))

        attempt = partial(self._streams.publish, subject, tag, tagging.TAG_HEADERS)
        async with self._storing:
            await retry(attempt, math.inf, lambda _: not self._streams.connection.is_closed, report)
        self._fault.clear()

"""The durable consumer that classifiers share, and its watchdog.

After a change of leader a consumer can stop delivering for good. Only one with a new name recovers, so the names
count up, and every classifier uses the highest.
"""

import logging
import re
import time
from collections import deque
from contextlib import suppress
from typing import Any

from nats.js.api import ConsumerConfig, DeliverPolicy

from keepline.bus.requester import NoAnswer
from keepline.workers.jetstream.marks import read_mark
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime import metrics

ACK_WAIT_SECONDS = 5
# Longer than an election, and than the wait for an ack that will never come.
WEDGED_SECONDS = 15.0
# Looks are about a second apart. They are counted, so that a classifier that was itself held up blames no consumer.
_WEDGED_LOOKS = 15

_NAME = re.compile(r"classifier(?:-([0-9]+))?")
_MAX_ACK_PENDING = 16_384
_LOOKS_FOR_A_TAG = 3

logger = logging.getLogger("keepline")


def _name(generation: int) -> str:
    return f"classifier-{generation}" if generation else "classifier"


async def _generations(streams: Streams) -> list[int]:
    names = (await streams.api(f"CONSUMER.NAMES.{streams.events}"))["consumers"] or []
    return sorted(int(match[1] or 0) for name in names if (match := _NAME.fullmatch(name)))


async def current_name(streams: Streams) -> str:
    return _name(max(await _generations(streams), default=0))


class SharedConsumer:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._generation = 0
        self._mark: object = None
        self._looks_at_a_standstill = 0
        self._floor_moved_at = time.monotonic()
        self._floor = 0
        self._acked: deque[int] = deque([0] * _LOOKS_FOR_A_TAG, maxlen=_LOOKS_FOR_A_TAG)

    @property
    def acked_long_ago(self) -> int:
        """A sequence up to which every tag has had time to reach the stores."""
        return min(self._acked)

    @property
    def is_owed_an_ack(self) -> bool:
        """Some event has been out for long: a classifier hangs on it, or the server will not deliver it again."""
        return time.monotonic() - self._floor_moved_at > WEDGED_SECONDS

    @property
    def name(self) -> str:
        return _name(self._generation)

    async def join(self) -> None:
        generations = await _generations(self._streams)
        if not generations:
            await self._create(self._generation)
        elif generations[-1] != self._generation:
            self._generation, self._looks_at_a_standstill = generations[-1], 0
        for older in generations[:-1]:
            with suppress(NoAnswer):
                await self._streams.api(f"CONSUMER.DELETE.{self._streams.events}.{_name(older)}", seconds=0.5)

    async def info(self) -> dict[str, Any]:
        return await self._streams.api(f"CONSUMER.INFO.{self._streams.events}.{self.name}")

    async def watch(self, busy: bool) -> None:
        """One look at the consumer. `busy` says that this classifier has work in hand, which explains a standstill."""
        try:
            info = await self.info()
        except NoAnswer:
            info = None
        try:
            last = await self._streams.end(self._streams.events)
        except NoAnswer:
            self._looks_at_a_standstill = 0
            raise
        self._looks_at_a_standstill += 1
        if info:
            metrics.LAG.labels("classifier").set(info["num_pending"] + info["num_ack_pending"])
            if info["delivered"]["stream_seq"] > last:
                await self._replace("is ahead of the log, which has lost events")
                return
            self._acked.append(info["ack_floor" if info["num_ack_pending"] else "delivered"]["stream_seq"])
            if not info["num_ack_pending"] or info["ack_floor"]["stream_seq"] != self._floor:
                self._floor, self._floor_moved_at = info["ack_floor"]["stream_seq"], time.monotonic()
            mark = (info["delivered"]["consumer_seq"], info["ack_floor"]["stream_seq"])
            if busy or mark != self._mark or not await self._holds_back(info, last):
                self._mark, self._looks_at_a_standstill = mark, 0
        if self._looks_at_a_standstill > _WEDGED_LOOKS:
            await self._replace("has stopped delivering")

    async def _holds_back(self, info: dict[str, Any], last: int) -> bool:
        # A wedged consumer's own count of pending messages can be wrong, so the stream is asked.
        delivered = info["delivered"]["stream_seq"]
        if delivered < last and await self._streams.get(self._streams.events, seq=delivered + 1, next_by_subj=">"):
            return True
        return bool(info["num_pending"])

    async def _replace(self, reason: str) -> None:
        self._looks_at_a_standstill = 0
        if await current_name(self._streams) == self.name:
            logger.warning("the consumer %s %s; replacing it", self.name, reason)
            await self._create(self._generation + 1)
        await self.join()

    async def _create(self, generation: int) -> None:
        config = ConsumerConfig(
            durable_name=_name(generation),
            # Every event up to the mark has its tag. A second tag for a later one changes nothing.
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=await read_mark(self._streams) + 1,
            ack_wait=ACK_WAIT_SECONDS,
            max_ack_pending=_MAX_ACK_PENDING,
        )
        await self._streams.manager.add_consumer(self._streams.events, config)

"""How much one request may read. It lets a worker find out early that a request is long work, whatever its verb."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keepline.pipeline.session.log import Edit, SessionLog
from keepline.schemas.records import Item


class LongWork(Exception):
    """The request was not answered, because it needs more than its allowance. Asking again is safe."""


class Allowance(NamedTuple):
    # The events that the record may be behind, and the time for which it may then catch up before others get a turn.
    events_behind: float = math.inf
    seconds: float = math.inf
    items: float = math.inf
    largest_payload: float = math.inf
    payload_bytes: float = math.inf


UNLIMITED = Allowance()


class Meter(threading.local):
    """What this thread's request may still read."""

    def __init__(self) -> None:
        self.start(UNLIMITED)

    def start(self, allowance: Allowance) -> None:
        self.allowance, self._items, self._bytes = allowance, allowance.items, allowance.payload_bytes
        self._deadline = time.monotonic() + allowance.seconds

    def check_behind(self, events: int) -> None:
        if events > self.allowance.events_behind:
            raise LongWork

    def check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise LongWork

    def count_item(self) -> None:
        self._items -= 1
        if self._items < 0:
            raise LongWork

    def count_payload(self, size: int) -> None:
        self._bytes -= size
        if self._bytes < 0 or size > self.allowance.largest_payload:
            raise LongWork


class MeteredLog:
    def __init__(self, log: SessionLog, meter: Meter) -> None:
        self._log, self._meter = log, meter

    def item(self, position: int) -> Item:
        self._meter.count_item()
        return self._log.item(position)

    def items(self, first: int, last: int) -> Iterator[Item]:
        for item in self._log.items(first, last):
            self._meter.count_item()
            yield item

    def payload(self, item: Item) -> bytes:
        self._meter.count_payload(item.bytes)
        return self._log.payload(item)

    def edits(self) -> Sequence[Edit]:
        return self._log.edits()

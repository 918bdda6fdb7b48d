"""Timing calls: one at a time, on a schedule, or as fast as they are answered."""

import asyncio
import gc
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from random import Random
from time import perf_counter
from typing import TypeVar

from hdrh.histogram import HdrHistogram

from keepline.loadtest.speed.failures import FAILURES, describe

Value = TypeVar("Value")

TIMEOUT_SECONDS = 20.0
# Long enough for the work that trails a call (acks, pointers) to end, so that the next call does not pay for it.
_PAUSE_SECONDS = 0.002
_TIMER_SECONDS = 0.001
_LONGEST_MICROSECONDS = 3600 * 10**6
_FAILURES_TO_GIVE_UP = 5
_MAX_OUTSTANDING = 10_000


class Series:
    """The latencies of one kind of call. A call that fails is counted, and its time is kept with the others."""

    def __init__(self, name: str, timeout: float = TIMEOUT_SECONDS) -> None:
        self.name = name
        self.failures: Counter[str] = Counter()
        self._timeout = timeout
        self._histogram = HdrHistogram(1, _LONGEST_MICROSECONDS, 3)

    @property
    def count(self) -> int:
        return int(self._histogram.get_total_count())

    @property
    def p50(self) -> float:
        return self.percentile(50)

    def percentile(self, percent: float) -> float:
        """In milliseconds."""
        return float(self._histogram.get_value_at_percentile(percent)) / 1000

    def encoded(self) -> str:
        return str(self._histogram.encode().decode())

    def record(self, seconds: float) -> None:
        self._histogram.record_value(min(max(round(seconds * 1e6), 1), _LONGEST_MICROSECONDS))

    async def time(
        self, call: Callable[[], Awaitable[Value]], check: Callable[[Value], object], intended: float | None = None
    ) -> None:
        """Time `call` from `intended` or from now, then check its answer off the clock."""
        try:
            async with asyncio.timeout(self._timeout):
                start = perf_counter() if intended is None else intended
                try:
                    answer = await call()
                finally:
                    self.record(perf_counter() - start)
            check(answer)
        except FAILURES as failure:
            self.failures[describe(failure)] += 1

    async def time_idle(self, call: Callable[[], Awaitable[Value]], check: Callable[[Value], object]) -> None:
        await pause()
        await self.time(call, check)


async def pause() -> None:
    await asyncio.sleep(_PAUSE_SECONDS)


def rounds(count: int, series: Iterable[Series]) -> Iterator[int]:
    """Ends early once calls keep failing: each may take a whole time-out."""
    watched = list(series)
    set_heap_aside()
    for number in range(count):
        if sum(one.failures.total() for one in watched) >= _FAILURES_TO_GIVE_UP:
            return
        yield number


def shuffled(items: list[Value], seed: int) -> list[Value]:
    """The order for one round, so that no call always follows the same other."""
    return Random(seed).sample(items, len(items))


def set_heap_aside() -> None:
    """Collecting the workload's millions of objects would stall this process, and count against whoever was timed."""
    gc.collect()
    gc.freeze()


def poisson(rate: float, seconds: float, random: Random) -> list[float]:
    """Arrivals as offsets in seconds. There is always one."""
    offsets = [0.0]
    while (offset := offsets[-1] + random.expovariate(rate)) < seconds:
        offsets.append(offset)
    return offsets


async def open_loop(offsets: Iterable[float], call: Callable[[float], Awaitable[None]], lateness: Series) -> None:
    """Start `call(intended)` at each offset, whether or not earlier calls have ended."""
    room = asyncio.Semaphore(_MAX_OUTSTANDING)

    async def arrive(intended: float) -> None:
        lateness.record(perf_counter() - intended)
        try:
            await call(intended)
        finally:
            room.release()

    begin = perf_counter()
    # This one process holds every agent's prompt, so a collection would stall all of them at once.
    gc.disable()
    try:
        async with asyncio.TaskGroup() as tasks:
            for offset in offsets:
                while (early := begin + offset - perf_counter()) > 0:
                    # A shorter sleep would spin, on a core that the workers need.
                    await asyncio.sleep(max(early, _TIMER_SECONDS))
                await room.acquire()
                tasks.create_task(arrive(begin + offset))
    finally:
        gc.enable()


async def saturate(call: Callable[[], Awaitable[None]], in_flight: int, seconds: float) -> float:
    """Calls a second, with `in_flight` always outstanding."""
    begin, done = perf_counter(), 0

    async def keep_calling() -> None:
        nonlocal done
        while perf_counter() - begin < seconds:
            await call()
            done += 1

    async with asyncio.TaskGroup() as tasks:
        for _ in range(in_flight):
            tasks.create_task(keep_calling())
    return done / (perf_counter() - begin)


async def for_each(items: Iterable[Value], work: Callable[[Value], Awaitable[object]], in_flight: int) -> None:
    remaining = iter(items)

    async def keep_working() -> None:
        for item in remaining:
            await work(item)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(in_flight):
            tasks.create_task(keep_working())

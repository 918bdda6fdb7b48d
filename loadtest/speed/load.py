"""`load`: turns of many sessions, arriving on a schedule that does not wait for answers."""

import asyncio
from functools import partial
from itertools import cycle
from random import Random

from keepline.loadtest.speed import timing
from keepline.loadtest.speed.agent import Agent
from keepline.loadtest.speed.bench import Bench
from keepline.loadtest.speed.failures import FAILURES, describe
from keepline.loadtest.speed.results import PERCENTILES, ratio
from keepline.loadtest.speed.timing import Series
from keepline.pipeline.transcripts.model import Json

# In budgets. Sessions start spread over one cycle of growth and eviction, so evictions come at their steady rate.
_SHORTEST_HISTORY, _LONGEST_HISTORY = 0.6, 1.0
_SATURATING = 64
_TARGET_LOAD = 0.5
_OTHER_LOADS = (0.25, 0.75, 0.9)
_AUDITED = 20


class _Seat:
    """An agent that waits for a tool's result, and takes one turn at a time."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self._result: Json = {}
        self._busy = asyncio.Lock()

    async def get_ready(self) -> None:
        await self.agent.warm()
        self._result = await self.agent.call_tool()
        await self.agent.settle()

    async def take_turn(self, series: Series, intended: float | None = None) -> None:
        async with self._busy:
            await series.time(partial(self.agent.turn, self._result), self.agent.check, intended)
            # The model's next call is part of the load, but not of the turn.
            try:
                self._result = await self.agent.call_tool()
            except FAILURES as failure:
                series.failures[describe(failure)] += 1

    async def audit(self) -> None:
        await self.agent.publish([self._result])
        await self.agent.audit()


class _Crowd:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._random = Random(bench.workload.seed)
        self.seats = [_Seat(bench.agent(f"load-{at}", bench.sizes.budget)) for at in range(bench.sizes.load_sessions)]
        self._in_turn = cycle(self.seats)

    @property
    def evictions(self) -> int:
        return sum(seat.agent.evictions for seat in self.seats)

    async def begin(self) -> None:
        shares = [self._random.uniform(_SHORTEST_HISTORY, _LONGEST_HISTORY) for _ in self.seats]
        pairs = [(seat.agent, share) for seat, share in zip(self.seats, shares, strict=True)]
        await timing.for_each(pairs, lambda pair: pair[0].begin(pair[0].script.tokens(pair[1] * pair[0].budget)), 64)
        await timing.for_each(self.seats, _Seat.get_ready, 8)
        timing.set_heap_aside()

    async def idle(self, series: Series) -> None:
        for _ in timing.rounds(max(self._bench.sizes.rounds // 2, 1), [series]):
            seat = next(self._in_turn)
            await timing.pause()
            await seat.take_turn(series)
            await seat.agent.settle()

    async def take_turn(self, series: Series, intended: float | None = None) -> None:
        await next(self._in_turn).take_turn(series, intended)

    async def arrive(self, name: str, rate: float, seconds: float, lateness: Series) -> Series:
        self._bench.say(f"timing {name}")
        series = self._bench.result.new_series(name)
        timing.set_heap_aside()
        await timing.open_loop(timing.poisson(rate, seconds, self._random), partial(self.take_turn, series), lateness)
        return series


async def load(bench: Bench) -> None:
    result, seconds, crowd = bench.result, bench.sizes.load_seconds, _Crowd(bench)
    bench.say(f"publishing {len(crowd.seats):,} sessions")
    await crowd.begin()

    bench.say("timing idle turns, then saturation")
    idle, saturated = result.new_series("idle"), result.new_series("saturated (closed loop)")
    await crowd.idle(idle)
    with bench.cpu_for_each("turn", lambda: saturated.count):
        in_flight = min(_SATURATING, len(crowd.seats))
        saturation = await timing.saturate(partial(crowd.take_turn, saturated), in_flight, seconds / 2)

    lateness, evictions = Series("how late the client started turns, at 50%"), crowd.evictions
    judged = await crowd.arrive("50% of saturation", saturation * _TARGET_LOAD, seconds, lateness)
    evictions = crowd.evictions - evictions
    loads = {_TARGET_LOAD: judged}
    for share in _OTHER_LOADS:
        loads[share] = await crowd.arrive(f"{share:.0%} of saturation", saturation * share, seconds / 4, Series(""))

    await timing.for_each(crowd.seats[:_AUDITED], _Seat.audit, 1)

    result.series.append(lateness)
    result.add("p99 at 50% of saturation / idle p50", ratio(judged.percentile(99), idle.p50), at_most=8)
    result.add("saturation", saturation, "turns/s")
    result.add("evictions at 50%", evictions, "")
    for name, percent in PERCENTILES.items():
        for share, series in sorted(loads.items()):
            result.add_point(name, saturation * share, series.percentile(percent))

import asyncio
import time
from itertools import pairwise
from random import Random

import pytest
from hdrh.histogram import HdrHistogram

from keepline.loadtest.speed import timing
from keepline.loadtest.speed.failures import expect
from keepline.loadtest.speed.timing import Series
from keepline.schemas.errors import KeeplineError

pytestmark = pytest.mark.anyio


async def answer():
    return 1


def accept(_):
    pass


def test_percentiles_are_milliseconds_and_survive_encoding():
    series = Series("")
    for milliseconds in range(1, 1001):
        series.record(milliseconds / 1000)
    assert [series.percentile(at) for at in (50, 99, 99.9)] == pytest.approx([500, 990, 999], rel=0.002)
    assert HdrHistogram.decode(series.encoded()).get_total_count() == 1000


def test_no_time_is_too_short_or_too_long_to_count():
    series = Series("")
    series.record(0)
    series.record(1e9)
    assert series.count == 2


async def test_errors_time_outs_and_wrong_replies_are_counted_and_timed():
    async def refuse():
        raise KeeplineError("overloaded", "too many")

    series = Series("", timeout=0.05)
    await series.time(answer, accept)
    await series.time(refuse, accept)
    await series.time(asyncio.Event().wait, accept)
    await series.time(answer, lambda value: expect(value == 2, "not two"))
    assert series.count == 4
    assert sorted(what.partition(":")[0] for what in series.failures.elements()) == ["error", "time-out", "wrong reply"]
    assert series.percentile(100) >= 45


async def test_calls_start_while_earlier_ones_are_unanswered():
    started, all_started = [], asyncio.Event()

    async def call(intended):
        started.append((intended, time.perf_counter()))
        if len(started) == 4:
            all_started.set()
        await all_started.wait()

    async with asyncio.timeout(60):
        await timing.open_loop([0, 0.01, 0.02, 0.05], call, Series(""))
    assert [intended - started[0][0] for intended, _ in started] == pytest.approx([0, 0.01, 0.02, 0.05], abs=1e-6)
    assert all(actual >= intended for intended, actual in started)


async def test_a_stall_counts_against_every_call_that_it_delays():
    series, lateness = Series(""), Series("")

    async def stall_once():
        if not series.count:
            time.sleep(0.3)

    await timing.open_loop([at / 100 for at in range(10)], lambda at: series.time(stall_once, accept, at), lateness)
    # Timed from their actual start, nine of the ten would take no time at all.
    assert series.count == 10
    assert series.percentile(1) >= 200
    assert lateness.count == 10


def test_arrivals_are_seeded_and_exponential():
    offsets = timing.poisson(1000, 10, Random(1))
    gaps = [later - earlier for earlier, later in pairwise(offsets)]
    assert offsets == timing.poisson(1000, 10, Random(1))
    assert len(offsets) == pytest.approx(10_000, rel=0.05)
    assert offsets[-1] < 10
    assert sum(gap > 0.001 for gap in gaps) / len(gaps) == pytest.approx(0.368, abs=0.02)


async def test_saturation_keeps_a_fixed_number_in_flight():
    flying, most, done = 0, 0, 0

    async def call():
        nonlocal flying, most, done
        flying += 1
        most = max(most, flying)
        await asyncio.sleep(0.01)
        flying, done = flying - 1, done + 1

    start = time.perf_counter()
    rate = await timing.saturate(call, 7, 1)
    assert most == 7
    assert done / (time.perf_counter() - start) <= rate <= done


def test_rounds_stop_once_calls_keep_failing(monkeypatch):
    monkeypatch.setattr(timing, "set_heap_aside", lambda: None)
    series = Series("")
    assert len(list(timing.rounds(100, [series]))) == 100
    for _ in timing.rounds(100, [series]):
        series.failures["time-out"] += 1
    assert series.failures.total() == 5

from types import SimpleNamespace

import anyio
import pytest

from keepline.dashboard import jobs
from keepline.schemas.errors import KeeplineError

pytestmark = pytest.mark.anyio


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(jobs, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("runs", "rest"),
    [
        pytest.param([(6, "whole"), (6, "whole")], 24, id="work that is slow"),
        pytest.param([(0, "whole"), (60, "whole")], 2, id="work that waited for a worker"),
        pytest.param([(15, "a part"), (15, "a part")], 1, id="work that timed out"),
    ],
)
async def test_only_what_work_costs_lengthens_its_rest(clock, runs, rest):
    async with anyio.create_task_group() as tasks:
        listing = jobs.Jobs(tasks, 1, 2.0, is_whole=lambda value: value == "whole")
        for seconds, value in runs:

            async def work(seconds=seconds, value=value):
                clock.now += seconds
                return value

            clock.now += 1000
            job = await listing.get("key", work)
    assert job.fresh_until - clock.now == rest
    assert not job.is_overdue
    clock.now += 1200
    assert (job.is_overdue, job.age) == (True, 1200)


async def test_a_failure_within_a_task_group_keeps_its_cause():
    error = KeeplineError("unavailable", "not connected to NATS")

    async def work():
        async with anyio.create_task_group():
            raise error

    assert await jobs.outcome(work) is error

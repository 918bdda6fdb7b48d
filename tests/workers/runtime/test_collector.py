import gc
import weakref

import anyio
import pytest

from keepline.workers.runtime import collector

pytestmark = pytest.mark.anyio


class Cycle:
    def __init__(self):
        self.me = self


@pytest.mark.parametrize("is_old", [False, True])
async def test_cycles_are_freed_though_nothing_is_allocated(monkeypatch, request, is_old):
    request.addfinalizer(gc.unfreeze)
    monkeypatch.setattr(collector, "_EVERY_SECONDS", 0.001)
    if is_old:
        monkeypatch.setattr(collector, "_FULL_EVERY", 5)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(collector.collect_by_the_clock)
        await anyio.sleep(0.01)
        cycle = Cycle()
        alive = weakref.ref(cycle)
        if is_old:
            gc.collect()
        del cycle
        with anyio.fail_after(60):
            while alive():
                await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()
    assert gc.isenabled()

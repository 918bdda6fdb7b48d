"""Running a scenario, on a stack of its own or against a URL."""

import asyncio
import gc
import secrets
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from keepline.bus.connection import connect
from keepline.client import Client
from keepline.loadtest.speed import (
    bystander,
    erase,
    eviction,
    gateway,
    history,
    idle,
    intake,
    load,
    memory,
    search,
    space,
    store,
)
from keepline.loadtest.speed.bench import NEEDS_OWN_STACK, Bench
from keepline.loadtest.speed.failures import FAILURES, describe
from keepline.loadtest.speed.floor import running_floor
from keepline.loadtest.speed.results import Result
from keepline.loadtest.speed.sizes import Sizes
from keepline.loadtest.speed.workload import Workload
from keepline.ops.server import SERVER
from keepline.ops.stack import Stack
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.workers.runtime.loop import run_loop

_FIRST_ANSWER_SECONDS = 15
_WATCH_SECONDS = 0.5


class Scenario(NamedTuple):
    measure: Callable[[Bench], Awaitable[None]]
    needs_own_stack: bool = False


SCENARIOS = {
    "assemble": Scenario(idle.assemble),
    "since": Scenario(idle.since),
    "turn": Scenario(idle.turn),
    "eviction": Scenario(eviction.eviction),
    "load": Scenario(load.load),
    "history": Scenario(history.history),
    "search": Scenario(search.search),
    "space": Scenario(space.space),
    "bystander": Scenario(bystander.bystander),
    "gateway": Scenario(gateway.gateway),
    "ingest": Scenario(intake.ingest),
    "replay": Scenario(intake.replay, needs_own_stack=True),
    "memory": Scenario(memory.memory, needs_own_stack=True),
    "store": Scenario(store.store, needs_own_stack=True),
    "erase": Scenario(erase.erase, needs_own_stack=True),
}


def chosen(names: list[str]) -> list[str]:
    for name in names:
        if name not in SCENARIOS:
            raise bad_request(f"there is no scenario {quoted(name)}; the scenarios are {', '.join(SCENARIOS)}")
    return list(dict.fromkeys(names or SCENARIOS))


@dataclass(frozen=True)
class Runner:
    sizes: Sizes
    workload: Workload
    say: Callable[[str], None]
    url: str | None = None
    # Where stacks keep their files while they run.
    folder: Path | None = None
    max_seconds: float = 900

    def run(self, name: str) -> Result:
        result, start = Result(name), perf_counter()
        if self.url and SCENARIOS[name].needs_own_stack:
            result.skipped = NEEDS_OWN_STACK
            return result
        with ExitStack() as cleanup:
            cleanup.callback(gc.unfreeze)
            stack = None
            if not self.url:
                data = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="keepline-", dir=self.folder))
                cache = {"KEEPLINE_ASSEMBLER_CACHE_MB": str(self.sizes.memory_cache_mb)} if name == "memory" else {}
                stack = cleanup.enter_context(Stack(Path(data), environment=cache))
            run_loop(lambda: self._measure(result, stack))
        result.seconds = perf_counter() - start
        return result

    async def _measure(self, result: Result, stack: Stack | None) -> None:
        url, run = stack.url if stack else str(self.url), f"loadtest-{secrets.token_hex(4)}"
        async with Client.connect(url, retry_for=_FIRST_ANSWER_SECONDS) as client:
            await client.session(run, "probe").state()

        def say(text: str) -> None:
            self.say(f"{result.scenario}: {text}")

        connection = await connect(url, inbox_prefix=f"_INBOX.{run}")
        try:
            # Setting up waits as long as it must. A timed call has a time-out of its own.
            async with (
                Client.connect(url, retry_for=self.max_seconds) as client,
                running_floor(connection, url, run) as floor,
            ):
                bench = Bench(run, self.sizes, self.workload, client, connection, floor, stack, result, say)
                pids = " ".join(f"{name}={pid}" for name, pid in {**bench.pids(), "floor": floor.pid}.items())
                say(f"agent {run}, processes {pids}")
                async with asyncio.timeout(self.max_seconds), asyncio.TaskGroup() as tasks:
                    watching = tasks.create_task(_watch(stack))
                    await SCENARIOS[result.scenario].measure(bench)
                    watching.cancel()
        except* FAILURES as failures:
            result.stopped_by = describe(failures)
        finally:
            await connection.close()


async def _watch(stack: Stack | None) -> None:
    """The supervisor restarts a process that dies, and the client's retries would hide that it had."""
    while stack:
        await asyncio.sleep(_WATCH_SECONDS)
        for name in (SERVER, *stack.workers):
            # A scenario may have stopped it on purpose.
            with suppress(KeyError):
                if stack.supervisor.has_died(name):
                    last_words = stack.log_path(name).read_text(errors="replace").splitlines()[-1:]
                    raise KeeplineError("unavailable", ": ".join([f"the {name} died", *last_words]))

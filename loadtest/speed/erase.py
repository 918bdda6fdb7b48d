"""`erase`: how long a value takes to leave the log and the store's file, and what that costs another session."""

import secrets
from collections.abc import Callable
from time import perf_counter

import anyio

from keepline.loadtest.speed import bystander, intake
from keepline.loadtest.speed.bench import Bench
from keepline.loadtest.speed.failures import expect
from keepline.ops.erase import erase_value
from keepline.pipeline.store.files import DATA, StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import Progress
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import Settings

_POLL_SECONDS = 0.02


async def erase(bench: Bench) -> None:
    stack, sizes, result, value = bench.stack, bench.sizes, bench.result, secrets.token_hex(16)
    assert stack
    agent, leaky = await bench.warm_up(), bench.agent("leaky", sizes.budget)
    await intake.Sessions(bench).ingest()
    await leaky.begin([{"role": "user", "content": f"The key is {value}."}, *leaky.script.events(sizes.history_events)])
    await leaky.settle()
    idle = await bystander.time_idle(bench, agent)
    # A short value may be compressed out of sight, so the old file is known by its number instead.
    old_file = (stack.store / DATA).stat().st_ino

    async def from_the_log() -> None:
        start = perf_counter()
        await erase_value(Streams(bench.connection, Settings(url=stack.url)), Scope.named(bench.run, "leaky"), value)
        result.add(f"erasing from {leaky.events:,} events in the log", perf_counter() - start, "s")

    async def from_the_store() -> None:
        with StoreFiles(stack.store, write=False) as files:
            await _until(files, lambda progress: progress.forgotten > 0)
            start = perf_counter()
            await _until(files, lambda progress: progress.scrubbed > 0)
            result.add("copying the store, meanwhile", perf_counter() - start, "s")
            result.add("the store", files.bytes_used() / 1e6, "MB")

    await bystander.time_beside(bench, agent, idle, "beside an erase", [from_the_log, from_the_store])
    expect((stack.store / DATA).stat().st_ino != old_file, "the store's file is the old one")
    expect(value.encode() not in await leaky.session.read_raw("2"), "the value is still there")


async def _until(files: StoreFiles, holds: Callable[[Progress], bool]) -> None:
    while not holds(Store(files).progress()):
        await anyio.sleep(_POLL_SECONDS)
        files.follow()

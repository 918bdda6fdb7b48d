"""Taking events in as fast as they come: `ingest` and `replay`."""

import asyncio
import hashlib
import shutil
from itertools import chain, islice
from pathlib import Path
from time import perf_counter

import msgspec
from nats.aio.msg import Msg

from keepline.client.events import encode
from keepline.loadtest.speed import timing
from keepline.loadtest.speed.bench import Bench
from keepline.loadtest.speed.failures import expect
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.schemas import requests
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope

# One publish is in flight for each session, which keeps its events in order.
_IN_FLIGHT = 256
_READ_BACK = 32
_STALL_SECONDS = 60
_POLL_SECONDS = 0.005


class Sessions:
    """Sessions with their bodies encoded beforehand, so that keepline and the floor send the same bytes."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        each, extra = divmod(bench.sizes.ingest_events, _IN_FLIGHT)
        self.bodies: list[list[bytes]] = []
        for lane in range(min(_IN_FLIGHT, bench.sizes.ingest_events)):
            script, count = bench.workload.script(f"ingest-{lane}"), each + 1 if lane < extra else each
            self.bodies.append(list(map(encode, islice(chain(script.opening, script.events(count)), count))))
        self.lanes = range(len(self.bodies))
        self.handles = [bench.client.session(bench.run, str(lane)) for lane in self.lanes]
        self.count = sum(map(len, self.bodies))
        self.bytes = sum(len(body) for bodies in self.bodies for body in bodies)

    async def publish_bare(self) -> float:
        """Seconds until JetStream has acknowledged them all."""

        async def send(lane: int) -> None:
            for body in self.bodies[lane]:
                await self._bench.floor.publish(body, lane)

        timing.set_heap_aside()
        start = perf_counter()
        await timing.for_each(self.lanes, send, _IN_FLIGHT)
        return perf_counter() - start

    async def ingest(self) -> float:
        """Seconds from the first publish until every event has its pointer."""

        async def send(lane: int) -> None:
            for body in self.bodies[lane]:
                await self.handles[lane].publish(body)

        bench, pointers = self._bench, _Pointers()
        bench.say(f"timing the ingest of {self.count:,} events")
        subscription = await bench.connection.subscribe(Scope(bench.run, "*").subject("pointers"), cb=pointers.take)
        await bench.connection.flush()
        timing.set_heap_aside()
        start = perf_counter()
        await timing.for_each(self.lanes, send, _IN_FLIGHT)
        await pointers.wait_for(self.count)
        await subscription.unsubscribe()
        check_pointers(pointers.seen, self.bodies)
        return pointers.last_at - start

    async def read_back(self) -> None:
        for lane in self.lanes[:: max(len(self.lanes) // _READ_BACK, 1)]:
            bodies = self.bodies[lane]
            for position in {lane % len(bodies) + 1, len(bodies)}:
                stored = await self.handles[lane].read_raw(str(position))
                expect(stored == bodies[position - 1], "an event read back differs from what was published")


class _Pointers:
    def __init__(self) -> None:
        # By session and ref, since a pointer may come twice.
        self.seen: dict[tuple[str, str], requests.Pointer] = {}
        self.last_at = 0.0
        self._decode = msgspec.json.Decoder(requests.Pointer).decode

    async def take(self, message: Msg) -> None:
        pointer = self._decode(message.data)
        if self.seen.setdefault((Scope.of(message.subject).session, pointer.ref), pointer) is pointer:
            self.last_at = perf_counter()

    async def wait_for(self, count: int) -> None:
        since = perf_counter()
        while len(self.seen) < count:
            stalled = perf_counter() - max(self.last_at, since) > _STALL_SECONDS
            expect(not stalled, f"{count - len(self.seen):,} of {count:,} events got no pointer")
            await asyncio.sleep(0.05)


def check_pointers(seen: dict[tuple[str, str], requests.Pointer], sessions: list[list[bytes]]) -> None:
    for lane, bodies in enumerate(sessions):
        for position, body in enumerate(bodies, 1):
            pointer = seen.get((str(lane), str(position)))
            expect(pointer and pointer.sha256 == hashlib.sha256(body).hexdigest(), "a pointer names other bytes")
            expect(pointer and not pointer.rejected, "an event was rejected")


async def ingest(bench: Bench) -> None:
    sessions = Sessions(bench)
    await bench.warm_up()
    # The floor runs before and after, so that drift cancels.
    bare = await sessions.publish_bare()
    with bench.cpu_for_each("event", lambda: sessions.count):
        ours = await sessions.ingest()
    await sessions.read_back()
    bare = (bare + await sessions.publish_bare()) / 2
    bench.result.add("ingest / bare JetStream publish", 100 * bare / ours, "%", at_least=15)
    bench.result.add("ingest", sessions.count / ours, "events/s")
    bench.result.add("bare JetStream publish", sessions.count / bare, "events/s")
    bench.result.add("mean event", sessions.bytes / sessions.count, "bytes")


async def replay(bench: Bench) -> None:
    stack, sessions = bench.stack, Sessions(bench)
    assert stack
    bystander = await bench.warm_up()
    ingested = await sessions.ingest()
    await asyncio.to_thread(stack.stop, "assembler", "externalizer")
    shutil.rmtree(stack.store)
    stack.start("externalizer")
    bench.say(f"timing the replay: externalizer={stack.supervisor.pid('externalizer')}")
    replayed = await _rebuilt(stack.store, bystander.events + sessions.count)
    stack.start("assembler")
    await sessions.read_back()
    bench.result.add("replay / ingest", ingested / replayed, at_least=3)
    bench.result.add("replay", sessions.count / replayed, "events/s")
    bench.result.add("ingest", sessions.count / ingested, "events/s")


async def _rebuilt(path: Path, items: int) -> float:
    """Seconds from the store's folder appearing, which leaves out the start of Python, until it holds every item."""
    async with asyncio.timeout(_STALL_SECONDS):
        while not path.exists():
            await asyncio.sleep(_POLL_SECONDS)
        start = perf_counter()
        files = await _opened(path)
    try:
        store = Store(files)
        while store.progress().items < items:
            await asyncio.sleep(_POLL_SECONDS)
        return perf_counter() - start
    finally:
        files.close()


async def _opened(path: Path) -> StoreFiles:
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        try:
            return StoreFiles(path, write=False)
        except KeeplineError as error:
            if error.code not in ("not_found", "corrupt"):
                raise

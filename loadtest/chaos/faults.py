"""The seeded plan of faults, and carrying it out."""

import os
import random
import shutil
import signal
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import anyio
import anyio.to_thread

from keepline.loadtest.chaos.cluster import NODES
from keepline.loadtest.chaos.deployment import Deployment, WorkerName
from keepline.loadtest.chaos.disk import damage_tail
from keepline.schemas.subjects import stream_name

_KILLS = ("classifier", "externalizer", "assembler", "leader")
_OF_A_SERVER = ("frozen-leader", "zeroed-tail", "cut-tail", "full-disk", "partition")
_LONG = ("frozen-classifier", "frozen-externalizer", "frozen-assembler", *_OF_A_SERVER)
KINDS = (*_KILLS, "wipe", *_LONG)

_ROUNDS_A_LONG_FAULT = 4


class PlannedFault(NamedTuple):
    after_events: int
    kind: str
    shard: int | None
    replica: int


def plan(
    seed: int, events: int, rounds: int, shards: list[int | None], replicas: int, wanted: Sequence[str] = KINDS
) -> list[PlannedFault]:
    """Each round kills one process of each kind. Each long fault comes once in four rounds, and one store is wiped."""
    source = random.Random(seed)
    kinds = [*_KILLS * rounds, *_LONG * -(-rounds // _ROUNDS_A_LONG_FAULT)]
    source.shuffle(kinds)
    kinds.insert(source.randint(len(kinds) // 3, 2 * len(kinds) // 3), "wipe")
    kinds = [kind for kind in kinds if kind in wanted]
    return [
        PlannedFault(events * number // (len(kinds) + 1), kind, source.choice(shards), source.randrange(replicas))
        for number, kind in enumerate(kinds, 1)
    ]


class Saboteur:
    """Inflicts one fault at a time. A freeze, a full disk and a partition each last for `seconds`."""

    def __init__(self, deployment: Deployment, faults: list[PlannedFault], seconds: float) -> None:
        self.faults = faults
        self.begun = 0
        self.done = Counter[str]()
        self._deployment = deployment
        self._cluster = deployment.cluster
        self._seconds = seconds

    @property
    def left(self) -> list[PlannedFault]:
        return self.faults[self.done.total() :]

    async def run(self, acked: Callable[[], int], tell: Callable[[str], None]) -> None:
        last = 0
        for fault in self.faults:
            # Something is acknowledged between any two faults, so that each meets traffic.
            while acked() < max(fault.after_events, last + 1):
                await anyio.sleep(0.02)
            tell(f"fault {self.begun + 1} of {len(self.faults)}, after {acked():,} events: {fault.kind}")
            await self._inflict(fault)
            self.done[fault.kind] += 1
            last = acked()

    async def _inflict(self, fault: PlannedFault) -> None:
        if fault.kind in _OF_A_SERVER:
            # The promise is for one server at a time.
            await self._cluster.until_whole()
        self.begun += 1
        match fault.kind:
            case "wipe":
                await self._wipe(fault)
            case "zeroed-tail" | "cut-tail":
                await self._cut_power(fault)
            case "full-disk":
                await self._fill_disk()
            case "partition":
                assert self._cluster.network
                self._cluster.network.cut_off(await self._victim("leader", fault))
                await anyio.sleep(self._seconds)
                self._cluster.network.heal()
            case kind if kind in _KILLS:
                await self._signal(kind, fault, signal.SIGKILL)
            case kind:
                name = await self._signal(kind.removeprefix("frozen-"), fault, signal.SIGSTOP)
                try:
                    await anyio.sleep(self._seconds)
                finally:
                    self._send(name, signal.SIGCONT)

    async def _wipe(self, fault: PlannedFault) -> None:
        store = self._cluster.from_outside(
            self._deployment.store(WorkerName("externalizer", fault.shard, fault.replica))
        )
        while not (store / "data.mdb").exists():
            await anyio.sleep(0.1)
        # In one step, since its workers would make the folder anew while it is being emptied.
        shutil.rmtree(store.rename(store.with_name("wiped")), ignore_errors=True)

    async def _cut_power(self, fault: PlannedFault) -> None:
        # Stopped first, so that it cannot shut down in good order.
        node = await self._signal("leader", fault, signal.SIGSTOP)
        self._cluster.supervisor.stop(node, seconds=0)
        for stream in ("EVENTS", "TAGS"):
            folder = self._cluster.from_outside(self._cluster.folder(node))
            damage_tail(folder, stream_name(stream, fault.shard), zeroed=fault.kind == "zeroed-tail")
        self._cluster.start(node)
        await self._cluster.until_whole()

    async def _fill_disk(self) -> None:
        """The disk of the first node, and of each shard's first store. The server is then restarted, as it must be."""
        assert self._cluster.disk
        await anyio.to_thread.run_sync(self._cluster.disk.fill)
        await anyio.sleep(self._seconds)
        await anyio.to_thread.run_sync(self._cluster.disk.make_room)
        await anyio.to_thread.run_sync(self._cluster.start, NODES[0])
        await self._cluster.until_whole()

    async def _victim(self, role: str, fault: PlannedFault) -> str:
        if role != "leader":
            return str(WorkerName(role, fault.shard, fault.replica))
        while not (leader := await self._cluster.leader(stream_name("EVENTS", fault.shard))):
            await anyio.sleep(0.1)
        return leader

    async def _signal(self, role: str, fault: PlannedFault, number: int) -> str:
        while not self._send(name := await self._victim(role, fault), number):
            await anyio.sleep(0.1)
        return name

    def _send(self, name: str, number: int) -> bool:
        with suppress(ProcessLookupError, ChildProcessError):
            pid = self._cluster.pid(name)
            # The id of a child that has ended may be another process's by now.
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                os.kill(pid, number)
                return True
        return False

"""The seeded plan of faults, and carrying it out."""

import asyncio
import os
import random
import shutil
import signal
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from keepline.loadtest.chaos.deployment import Deployment, Worker
from keepline.schemas.subjects import stream_name

_KILLED = ("classifier", "externalizer", "assembler", "leader")


class Fault(NamedTuple):
    after_events: int
    kind: str
    shard: int | None
    replica: int


def plan(seed: int, events: int, rounds: int, shards: list[int | None], replicas: int) -> list[Fault]:
    """Each round kills one process of each kind. One store is wiped along the way."""
    source = random.Random(seed)
    kinds = [kind for _ in range(rounds) for kind in source.sample(_KILLED, len(_KILLED))]
    kinds.insert(source.randint(len(kinds) // 3, 2 * len(kinds) // 3), "wipe")
    return [
        Fault(events * number // (len(kinds) + 1), kind, source.choice(shards), source.randrange(replicas))
        for number, kind in enumerate(kinds, 1)
    ]


async def inflict(deployment: Deployment, faults: list[Fault], acked: Callable[[], int], done: Counter[str]) -> None:
    last = 0
    for fault in faults:
        # Something is acknowledged between any two faults, so that each meets traffic.
        while acked() < max(fault.after_events, last + 1):
            await asyncio.sleep(0.02)
        if fault.kind == "wipe":
            store = deployment.store(Worker("externalizer", fault.shard, fault.replica))
            while not (store / "data.mdb").exists():
                await asyncio.sleep(0.1)
            # In one step, since its workers would make the folder anew while it is being emptied.
            shutil.rmtree(store.rename(store.with_name("wiped")), ignore_errors=True)
        else:
            while not await _kill(deployment, fault):
                await asyncio.sleep(0.1)
        done[fault.kind] += 1
        last = acked()


async def _kill(deployment: Deployment, fault: Fault) -> bool:
    name: str | None = str(Worker(fault.kind, fault.shard, fault.replica))
    if fault.kind == "leader":
        name = await deployment.cluster.leader(stream_name("EVENTS", fault.shard))
    if name:
        with suppress(ProcessLookupError, ChildProcessError):
            pid = deployment.cluster.pid(name)
            # The id of a child that has ended may be another process's by now.
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                os.kill(pid, signal.SIGKILL)
                return True
    return False

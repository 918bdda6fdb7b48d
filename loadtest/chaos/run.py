"""One chaos run, from an empty folder to its outcome."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import anyio.to_thread
import msgspec

from keepline.bus.connection import connect, server_version
from keepline.bus.transport import Transport
from keepline.client import Client
from keepline.loadtest.chaos import checker, faults
from keepline.loadtest.chaos.agents import BUDGET, ChaosAgent
from keepline.loadtest.chaos.checker import Harm
from keepline.loadtest.chaos.cluster import Cluster
from keepline.loadtest.chaos.deployment import Deployment
from keepline.loadtest.chaos.disk import PrivateDisk
from keepline.loadtest.chaos.network import Network
from keepline.loadtest.chaos.status_check import StatusRecord, watch_status
from keepline.ops.status import survey
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import AssembleRequest
from keepline.schemas.subjects import Scope, stream_name
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime.loop import run_loop
from keepline.workers.settings import Settings

Tell = Callable[[str], None]

_TELL_SECONDS = 10
_TURN_SECONDS = 5
_WATCHED_SESSIONS = 8


class ChaosSettings(msgspec.Struct, frozen=True):
    events: int = 100_000
    agents: int = 32
    rounds: int = 8
    replicas: int = 2
    shards: int | None = None
    seed: int = 1
    max_seconds: float = 3600
    kinds: tuple[str, ...] = faults.KINDS
    fault_seconds: float = 10


class ChaosOutcome(msgspec.Struct):
    plan: ChaosSettings
    ok: bool = False
    acknowledged: int = 0
    publishing_seconds: float = 0
    faults: dict[str, int] = {}
    prompts: int = 0
    stale_prompts: int = 0
    states: int = 0
    stale_states: int = 0
    sessions_with_unequal_prompts: int = 0
    # For the log, and for each replica.
    harm: dict[str, Harm] = {}
    server: str = ""
    status: StatusRecord = msgspec.field(default_factory=StatusRecord)
    # Kinds of fault that this machine cannot make, each with the reason.
    skipped: dict[str, str] = {}


def run(plan: ChaosSettings, data: Path, tell: Tell) -> ChaosOutcome:
    outcome, disk = ChaosOutcome(plan), None
    with ExitStack() as undo:
        try:
            disk = undo.enter_context(closing(PrivateDisk(data / "disk"))) if "full-disk" in plan.kinds else None
        except KeeplineError as error:
            outcome.skipped["full-disk"] = error.message
        network = undo.enter_context(closing(Network())) if "partition" in plan.kinds else None
        cluster = undo.enter_context(Cluster(data, shards=plan.shards, disk=disk, network=network))
        deployment = Deployment(cluster, plan.replicas)
        undo.callback(deployment.stop, *deployment.workers())
        deployment.start(*deployment.workers())
        run_loop(lambda: _bounded(deployment, outcome, tell))
    stale = outcome.stale_prompts or outcome.stale_states
    untrue = stale or outcome.sessions_with_unequal_prompts or outcome.status.passed_while_turns_failed
    outcome.ok = not (any(outcome.harm.values()) or untrue)
    return outcome


async def _bounded(deployment: Deployment, outcome: ChaosOutcome, tell: Tell) -> None:
    plan = outcome.plan
    with anyio.move_on_after(plan.max_seconds):
        async with Client.connect(deployment.cluster.url, retry_for=plan.max_seconds) as client:
            agents = [ChaosAgent(client, number, plan.seed) for number in range(plan.agents)]
            await _publish(deployment, agents, outcome, tell)
            await _check_log(deployment, agents, outcome, tell)
            await _check_replicas(deployment, agents, outcome, tell)
        return
    raise KeeplineError("unavailable", f"the run did not end within {plan.max_seconds:g} s")


async def _publish(deployment: Deployment, agents: list[ChaosAgent], outcome: ChaosOutcome, tell: Tell) -> None:
    plan, kinds = outcome.plan, [kind for kind in outcome.plan.kinds if kind not in outcome.skipped]
    await asyncio.gather(*(agent.session.state() for agent in agents))
    planned = faults.plan(plan.seed, plan.events, plan.rounds, deployment.shards, plan.replicas, kinds)
    saboteur, began = faults.Saboteur(deployment, planned, plan.fault_seconds), time.monotonic()

    def acked() -> int:
        return outcome.acknowledged

    def count_ack() -> None:
        outcome.acknowledged += 1

    async def goes_on() -> bool:
        # While a fault outlasts its part of the events, agents slow down, so that the run keeps to its size.
        left = saboteur.left
        if left and acked() >= (left[1].after_events if left[1:] else plan.events):
            await anyio.sleep(0.5)
        return bool(left) or acked() < plan.events

    async def tell_progress() -> None:
        while True:
            await anyio.sleep(_TELL_SECONDS)
            tell(f"{acked():,} events acknowledged, {saboteur.done.total()} of {len(planned)} faults")

    async with anyio.create_task_group() as watchers:
        watchers.start_soon(tell_progress)
        watchers.start_soon(_watch_status, deployment.cluster.url, saboteur, outcome)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(saboteur.run, acked, tell)
            for agent in agents:
                tasks.start_soon(agent.run, goes_on, count_ack)
        watchers.cancel_scope.cancel()
    outcome.faults = dict(sorted(saboteur.done.items()))
    outcome.publishing_seconds = round(time.monotonic() - began, 1)
    for agent in agents:
        if agent.takes_prompts:
            outcome.prompts += agent.asked
            outcome.stale_prompts += agent.stale
        else:
            outcome.states += agent.asked
            outcome.stale_states += agent.stale


async def _watch_status(url: str, saboteur: faults.Saboteur, outcome: ChaosOutcome) -> None:
    """Both use one connection, and so see the cluster from the same node."""
    connection = await connect(url, seconds=60)
    outcome.server = "{}.{}.{}".format(*server_version(connection))
    streams, transport = Streams(connection, Settings()), Transport(connection, _TURN_SECONDS)

    async def take_turn(number: int) -> None:
        scope = Scope("watcher", str(number % _WATCHED_SESSIONS))
        await transport.publish(scope, b'{"role": "user", "content": "Go on."}', {})
        await transport.ask(scope, "assemble", AssembleRequest(budget=BUDGET), dict)

    async def status_passes() -> bool:
        return not (await survey(streams, ("classifier", "externalizer", "assembler"), 1)).problems

    try:
        await watch_status(take_turn, status_passes, lambda: saboteur.begun, outcome.status)
    finally:
        with anyio.move_on_after(5, shield=True):
            await connection.close()


async def _check_log(deployment: Deployment, agents: list[ChaosAgent], outcome: ChaosOutcome, tell: Tell) -> None:
    tell("checking the log")
    connection = await connect(deployment.cluster.url, seconds=60)
    log = checker.Log(connection, [stream_name("EVENTS", shard) for shard in deployment.shards])
    try:
        await log.read({(agent.name, seq): digest for agent in agents for digest, seq in agent.acked})
    finally:
        await connection.close()
    outcome.harm["log"] = _harm(agents, [log.of(agent) for agent in agents])


async def _check_replicas(deployment: Deployment, agents: list[ChaosAgent], outcome: ChaosOutcome, tell: Tell) -> None:
    """Only one replica's assemblers run at a time, so it is known who answered."""
    assemblers, prompts = list(deployment.workers("assembler")), []
    await anyio.to_thread.run_sync(deployment.stop, *(one for one in assemblers if one.replica))
    for replica in range(deployment.replicas):
        tell(f"checking replica {replica + 1}")
        own = [one for one in assemblers if one.replica == replica]
        if replica:
            deployment.start(*own)
        # Then this replica has caught up, and has a store again if its own was wiped.
        await asyncio.gather(*(agent.session.state() for agent in agents))
        with ExitStack() as opened:
            paths = (deployment.cluster.from_outside(deployment.store(one)) for one in own)
            stores = [Store(opened.enter_context(StoreFiles(path, write=False))) for path in paths]
            found = await asyncio.gather(*(checker.served(agent, stores) for agent in agents))
        outcome.harm[f"replica {replica + 1}"] = _harm(agents, found)
        prompting = (agent for agent in agents if agent.takes_prompts and agent.acked)
        contexts = await asyncio.gather(*(agent.session.assemble(BUDGET) for agent in prompting))
        prompts.append([json.dumps(context.request) for context in contexts])
        await anyio.to_thread.run_sync(deployment.stop, *own)
    outcome.sessions_with_unequal_prompts = sum(len(set(each)) > 1 for each in zip(*prompts, strict=True))


def _harm(agents: list[ChaosAgent], found: list[list[bytes]]) -> Harm:
    harm = Harm()
    for agent, digests in zip(agents, found, strict=True):
        harm.add([digest for digest, _ in agent.acked], digests)
    return harm

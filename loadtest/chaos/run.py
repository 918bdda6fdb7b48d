"""One chaos run, from an empty folder to its outcome."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import anyio.to_thread
import msgspec

from keepline.client import Client
from keepline.client.connection import connect
from keepline.loadtest.chaos import checker, faults
from keepline.loadtest.chaos.agents import BUDGET, Agent
from keepline.loadtest.chaos.checker import Harm
from keepline.loadtest.chaos.deployment import Deployment
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import stream_name
from keepline.workers.cluster import Cluster
from keepline.workers.loop import run_loop

Tell = Callable[[str], None]

_TELL_SECONDS = 10


class Plan(msgspec.Struct, frozen=True):
    events: int = 100_000
    agents: int = 32
    rounds: int = 8
    replicas: int = 2
    shards: int | None = None
    seed: int = 1
    max_seconds: float = 3600


class Outcome(msgspec.Struct):
    plan: Plan
    ok: bool = False
    acknowledged: int = 0
    publishing_seconds: float = 0
    faults: dict[str, int] = {}
    prompts: int = 0
    stale_prompts: int = 0
    sessions_with_unequal_prompts: int = 0
    # For the log, and for each replica.
    harm: dict[str, Harm] = {}


def run(plan: Plan, data: Path, tell: Tell) -> Outcome:
    with Cluster(data, shards=plan.shards) as cluster:
        deployment = Deployment(cluster, plan.replicas)
        deployment.start(*deployment.workers())
        try:
            return run_loop(lambda: _bounded(plan, deployment, tell))
        finally:
            deployment.stop(*deployment.workers())


async def _bounded(plan: Plan, deployment: Deployment, tell: Tell) -> Outcome:
    outcome = Outcome(plan)
    with anyio.move_on_after(plan.max_seconds):
        async with Client.connect(deployment.cluster.url, retry_for=plan.max_seconds) as client:
            agents = [Agent(client, number, plan.seed) for number in range(plan.agents)]
            await _publish(deployment, agents, outcome, tell)
            await _check_log(deployment, agents, outcome, tell)
            await _check_replicas(deployment, agents, outcome, tell)
        outcome.ok = not (any(outcome.harm.values()) or outcome.stale_prompts or outcome.sessions_with_unequal_prompts)
        return outcome
    raise KeeplineError("unavailable", f"the run did not end within {plan.max_seconds:g} s")


async def _publish(deployment: Deployment, agents: list[Agent], outcome: Outcome, tell: Tell) -> None:
    plan, done = outcome.plan, Counter[str]()
    await asyncio.gather(*(agent.session.state() for agent in agents))
    planned, began = (
        faults.plan(plan.seed, plan.events, plan.rounds, deployment.shards, plan.replicas),
        time.monotonic(),
    )

    def acked() -> int:
        return sum(len(agent.acked) for agent in agents)

    async with asyncio.TaskGroup() as tasks:
        inflicting = tasks.create_task(faults.inflict(deployment, planned, acked, done))
        running = [tasks.create_task(one.run(lambda: not inflicting.done() or acked() < plan.events)) for one in agents]
        while (await asyncio.wait(running, timeout=_TELL_SECONDS))[1]:
            tell(f"{acked():,} events acknowledged, {done.total()} of {len(planned)} faults")
    outcome.acknowledged, outcome.faults = acked(), dict(sorted(done.items()))
    outcome.publishing_seconds = round(time.monotonic() - began, 1)
    outcome.prompts = sum(agent.prompts for agent in agents)
    outcome.stale_prompts = sum(agent.stale_prompts for agent in agents)


async def _check_log(deployment: Deployment, agents: list[Agent], outcome: Outcome, tell: Tell) -> None:
    tell("checking the log")
    connection = await connect(deployment.cluster.url, seconds=60)
    streams = [stream_name("EVENTS", shard) for shard in deployment.shards]
    try:
        found = await asyncio.gather(*(checker.logged(connection, streams, agent) for agent in agents))
    finally:
        await connection.close()
    outcome.harm["log"] = _harm(agents, found)


async def _check_replicas(deployment: Deployment, agents: list[Agent], outcome: Outcome, tell: Tell) -> None:
    """Only one replica's assemblers run at a time, so it is known who answered."""
    assemblers, prompts = list(deployment.workers("assembler")), []
    await anyio.to_thread.run_sync(deployment.stop, *(one for one in assemblers if one.replica))
    for replica in range(deployment.replicas):
        tell(f"checking replica {replica + 1}")
        own = [one for one in assemblers if one.replica == replica]
        if replica:
            deployment.start(*own)
        outcome.harm[f"replica {replica + 1}"] = _harm(agents, await asyncio.gather(*map(checker.served, agents)))
        contexts = await asyncio.gather(*(agent.session.assemble(BUDGET) for agent in agents if agent.acked))
        prompts.append([json.dumps(context.request) for context in contexts])
        await anyio.to_thread.run_sync(deployment.stop, *own)
    outcome.sessions_with_unequal_prompts = sum(len(set(each)) > 1 for each in zip(*prompts, strict=True))


def _harm(agents: list[Agent], found: list[list[bytes]]) -> Harm:
    harm = Harm()
    for agent, digests in zip(agents, found, strict=True):
        harm.add([digest for digest, _ in agent.acked], digests)
    return harm

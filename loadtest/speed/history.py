"""`history`: whether a long session costs more than a short one."""

import asyncio
from collections.abc import Iterable
from functools import partial
from itertools import accumulate, chain
from time import perf_counter

from keepline.loadtest.speed import peer, timing
from keepline.loadtest.speed.agent import Agent
from keepline.loadtest.speed.bench import NEEDS_OWN_STACK, Bench
from keepline.loadtest.speed.results import ratio
from keepline.loadtest.speed.timing import Series
from keepline.loadtest.speed.workload import Step, steps_of
from keepline.ops.stack import Stack
from keepline.pipeline.transcripts.model import Json

_TRIMS = 3
# In budgets: how far the head moves over all the first prompts. Their cost depends on where it lies, and the same
# costs come round again after about this many tokens.
_HEADS_SPREAD_OVER = 3
# From each new budget to the next: more than a step of the budgets' grid.
_BUDGET_GROWTH = 1.07
# They differ in vocabulary, window or the price of a token.
_MODELS = ("gpt-4o", "gpt-4-turbo", "gpt-5", "gpt-6")
# The shares of a history that rewinds keep.
_LEAST_KEPT, _MOST_KEPT = 0.3, 0.7
_RESTART = "first request after a restart"

# By the number of events in the session.
Agents = dict[int, Agent]


async def history(bench: Bench) -> None:
    lengths = [bench.sizes.history_events * times for times in (1, 10, 100)]
    agents = {length: bench.agent(f"history-{length}", bench.sizes.budget) for length in lengths}
    bystander = await bench.warm_up()
    bench.say(f"publishing {sum(lengths):,} events")
    await timing.for_each(lengths, lambda length: agents[length].begin(_history_of(bench, length)), len(lengths))
    for agent in agents.values():
        await agent.settle()
    bench.say("timing the first prompt ever")
    for length, agent in agents.items():
        start = perf_counter()
        agent.check(await agent.assemble())
        bench.result.add(f"{length:,} events: first prompt ever", perf_counter() - start, "s")

    bench.say("timing first prompts at new budgets and models, and after restarts")
    await _first_prompts(bench, agents, bystander)
    bench.say("timing warm requests")
    await _warm(bench, agents)
    bench.say("timing long rewinds")
    await _rewinds(bench, agents)
    for agent in agents.values():
        await agent.audit()
    if peer.is_installed():
        await _trimmed(bench, lengths)


def _history_of(bench: Bench, length: int) -> Iterable[Json]:
    """All histories end alike, so that their prompts differ only by what came before."""
    shortest, script = bench.sizes.history_events, bench.workload.script
    return chain(script(f"start-{length}").events(length - shortest), script("end").events(shortest))


async def _first_prompts(bench: Bench, agents: Agents, bystander: Agent) -> None:
    """Each round has a head, a budget, and a pair of budget and model that no other round has."""
    names = ["first prompt at a new budget", "first prompt for a new model"]
    if bench.stack:
        names.append(_RESTART)
    else:
        bench.result.skip(_RESTART, NEEDS_OWN_STACK)
    series = [_series(bench, name, agents) for name in names]
    rounds, script = bench.sizes.first_prompts, bench.workload.script("between first prompts")
    for number in timing.rounds(rounds, bench.result.series):
        steps = list(script.tokens(bench.sizes.budget * _HEADS_SPREAD_OVER / rounds))
        for agent in agents.values():
            await agent.publish(steps)
            await agent.warm()
        in_turn = timing.shuffled(list(agents.items()), number)
        budget = round(bench.sizes.budget * _BUDGET_GROWTH ** (number + 1))
        for first, model in zip(series, (None, _MODELS[number % len(_MODELS)]), strict=False):
            await bystander.assemble_in_full(budget, model)
            for length, agent in in_turn:
                ask = partial(agent.assemble_in_full, budget, model)
                await first[length].time_idle(ask, partial(agent.check_at, budget))
        if bench.stack:
            await _restart(bench, bench.stack)
            await bystander.warm()
            for length, agent in in_turn:
                await series[-1][length].time_idle(agent.assemble, agent.check)
    for name, first in zip(names, series, strict=True):
        _compare(bench, name, first, 3)


async def _restart(bench: Bench, stack: Stack) -> None:
    await asyncio.to_thread(stack.stop, "assembler")
    stack.start("assembler")
    bench.say(f"assembler={stack.supervisor.pid('assembler')}")


async def _warm(bench: Bench, agents: Agents) -> None:
    deltas, full = _series(bench, "warm, with since", agents), _series(bench, "warm, full reply", agents)
    script = bench.workload.script("added")
    for number in timing.rounds(bench.sizes.history_rounds, bench.result.series):
        step = script.step()
        for length, agent in timing.shuffled(list(agents.items()), number):
            await agent.publish(step)
            await agent.settle()
            await deltas[length].time_idle(agent.assemble, agent.check)
            await full[length].time_idle(partial(bench.floor.ask, *agent.plain_request()), agent.check_plain)
    _compare(bench, "warm, with since", deltas, 1.2)
    _compare(bench, "warm, full reply", full, 1.2)


async def _rewinds(bench: Bench, agents: Agents) -> None:
    """The clock starts before the rewind is published, since an assembler may set to work as soon as it sees one."""
    name, last_step = "a long rewind and its prompt", bench.workload.script("before rewinds").step()
    series = _series(bench, name, agents)
    targets = {length: _rewind_targets(bench, length, agent) for length, agent in agents.items()}
    ends = {}
    for length, agent in agents.items():
        await agent.publish(last_step)
        await agent.warm()
        ends[length] = agent.events
    for number in timing.rounds(bench.sizes.first_prompts, series.values()):
        for length, agent in timing.shuffled(list(agents.items()), number):
            await series[length].time_idle(partial(agent.rewind, *targets[length][number]), agent.check)
            agent.check(await agent.rewind(ends[length], last_step))
    _compare(bench, name, series, 3)


def _rewind_targets(bench: Bench, length: int, agent: Agent) -> list[tuple[int, Step]]:
    """Evenly spaced steps of the history, each with the ref of its last event."""
    steps = list(steps_of(_history_of(bench, length)))
    refs = list(accumulate(map(len, steps), initial=len(agent.script.opening)))[1:]
    count = bench.sizes.first_prompts
    shares = (_LEAST_KEPT + (_MOST_KEPT - _LEAST_KEPT) * number / count for number in range(count))
    return [(refs[at], steps[at]) for at in (int(share * len(steps)) for share in shares)]


async def _trimmed(bench: Bench, lengths: list[int]) -> None:
    bench.say("timing trim_messages")
    trims = _series(bench, "trim_messages, approximate counter", lengths)
    for length in lengths:
        trimmer = peer.Trimmer(bench.sizes.budget)
        trimmer.add(chain(bench.workload.script(f"history-{length}").opening, _history_of(bench, length)))
        for _ in timing.rounds(_TRIMS, [trims[length]]):
            await trims[length].time_idle(trimmer.approximately, trimmer.check)
    _compare(bench, "trim_messages, approximate counter", trims, None)


def _series(bench: Bench, name: str, lengths: Iterable[int]) -> dict[int, Series]:
    return {length: bench.result.new_series(f"{length:,} events: {name}") for length in lengths}


def _compare(bench: Bench, name: str, series: dict[int, Series], at_most: float | None) -> None:
    shortest, *longer = series.values()
    slowest = max(one.p50 for one in longer)
    bench.result.add(f"{name}: slower long history / shortest, p50", ratio(slowest, shortest.p50), at_most=at_most)
    for length, one in series.items():
        bench.result.add_point(name, length, one.p50)

"""`eviction`: a turn that evicts beside one that does not, on an idle system."""

from time import perf_counter

from keepline.loadtest.speed import timing
from keepline.loadtest.speed.bench import Bench
from keepline.loadtest.speed.failures import expect
from keepline.loadtest.speed.results import ratio

# In budgets, so that the prompt has been through evictions.
_HISTORY = 2
_MOST_TURNS_AN_EVICTION = 200


async def eviction(bench: Bench) -> None:
    """An eviction waits for its step's last result, so each one falls in a timed turn."""
    result, wanted, agent = bench.result, bench.sizes.evictions, bench.agent("timed", bench.sizes.budget)
    await agent.begin(agent.script.tokens(_HISTORY * agent.budget))
    await agent.warm()
    plain, evicting = result.new_series("a turn that does not evict"), result.new_series("a turn that evicts")

    bench.say("timing")
    for _ in timing.rounds(wanted * _MOST_TURNS_AN_EVICTION, result.series):
        *call, message = agent.script.step()
        await agent.publish(call)
        await agent.settle()
        evictions = agent.evictions
        await timing.pause()
        start = perf_counter()
        context = await agent.turn(message)
        seconds = perf_counter() - start
        agent.check(context)
        (plain if agent.evictions == evictions else evicting).record(seconds)
        if evicting.count == wanted:
            break
    expect(evicting.count == wanted, f"only {evicting.count:,} turns evicted")
    await agent.audit()
    result.add("a turn that evicts / one that does not, p50", ratio(evicting.p50, plain.p50), at_most=3)

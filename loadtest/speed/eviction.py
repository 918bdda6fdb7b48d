"""`eviction`: a turn that evicts beside one that does not, on an idle system."""

from time import perf_counter

from keepline.loadtest.speed import timing
from keepline.loadtest.speed.bench import Bench
from keepline.loadtest.speed.failures import expect
from keepline.loadtest.speed.results import ratio
from keepline.pipeline.transcripts.model import Json

# In budgets, so that the prompt has been through evictions.
_HISTORY = 2
_MOST_TURNS_AN_EVICTION = 200


async def eviction(bench: Bench) -> None:
    """A tool call can pass the budget too. Its eviction is then over before the turn begins, so that turn is left out.

    Asking the timed session which event it was would do part of its work off the clock, so a twin is asked afterwards.
    """
    result, wanted = bench.result, bench.sizes.evictions
    agent, twin = (bench.agent(name, bench.sizes.budget, script="twins") for name in ("timed", "twin"))
    twin_lacks: list[Json] = list(agent.script.tokens(_HISTORY * agent.budget))
    await agent.begin(twin_lacks)
    await agent.warm()
    await twin.begin([])
    plain, evicting = result.new_series("a turn that does not evict"), result.new_series("a turn that evicts")
    left_out = 0

    bench.say("timing")
    for _ in timing.rounds(wanted * _MOST_TURNS_AN_EVICTION, result.series):
        *call, message = agent.script.step()
        await agent.publish(call)
        await agent.settle()
        twin_lacks += call
        before, evictions = agent.shown, agent.evictions
        await timing.pause()
        start = perf_counter()
        context = await agent.turn(message)
        seconds = perf_counter() - start
        agent.check(context)
        if agent.evictions == evictions:
            plain.record(seconds)
        else:
            await twin.publish(twin_lacks)
            twin_lacks = []
            if (await twin.assemble()).request["messages"][: len(before)] == before:
                evicting.record(seconds)
            else:
                left_out += 1
        twin_lacks.append(message)
        if evicting.count == wanted:
            break
    expect(evicting.count == wanted, f"only {evicting.count:,} turns evicted")
    await agent.audit()
    result.add("a turn that evicts / one that does not, p50", ratio(evicting.p50, plain.p50), at_most=3)
    result.add("evictions at a call, left out", left_out, "")

"""One call at a time on an idle system: `assemble`, `since` and `turn`."""

from functools import partial

from keepline.client.events import encode
from keepline.loadtest.speed import peer
from keepline.loadtest.speed.agent import Agent
from keepline.loadtest.speed.bench import Bench
from keepline.loadtest.speed.failures import expect
from keepline.loadtest.speed.results import ratio
from keepline.loadtest.speed.timing import rounds, shuffled

# In budgets, so that the prompt has been through evictions.
_HISTORY = 2
# trim_messages takes about half a second with tiktoken.
_TIKTOKEN_EVERY = 10
_AUDIT_EVERY = 100
_CLIENTS = ("default client", "sole writer")


async def assemble(bench: Bench) -> None:
    for budget in dict.fromkeys((bench.sizes.budget, bench.sizes.large_budget)):
        await _assemble_at(bench, budget)


async def _assemble_at(bench: Bench, budget: int) -> None:
    result, agent = bench.result, bench.agent(f"assemble-{budget}", budget, deltas=False)
    await agent.begin(agent.script.tokens(_HISTORY * budget))
    await agent.warm()
    await agent.audit()
    subject, body = agent.plain_request()
    expected = await bench.floor.ask(subject, body)
    agent.check_plain(expected)

    floor, plain, decoded = (
        result.new_series(f"{budget:,}: {name}")
        for name in ("floor", "assemble, default client", "assemble, decoded, default client")
    )
    timings = [
        partial(
            floor.time_idle,
            lambda: bench.floor.request(len(expected)),
            lambda answer: expect(len(answer) == len(expected), "the floor's reply has another size"),
        ),
        partial(
            plain.time_idle,
            lambda: bench.floor.ask(subject, body),
            lambda answer: expect(answer == expected, "the same request got other bytes"),
        ),
        partial(decoded.time_idle, agent.assemble, agent.check),
    ]
    bench.say(f"timing full replies at a budget of {budget:,}")
    for number in rounds(bench.sizes.rounds, result.series):
        for timing in shuffled(timings, number):
            await timing()
    result.add(f"{budget:,}: assemble, default client / floor, p50", ratio(plain.p50, floor.p50), at_most=2)
    result.add(f"{budget:,}: the same, decoded, default client", ratio(decoded.p50, floor.p50))
    result.add(f"{budget:,}: reply", len(expected) / 1000, "kB")


async def since(bench: Bench) -> None:
    result, sizes = bench.result, bench.sizes
    twins = _twins(bench, sizes.large_budget)
    script = bench.workload.script("twins")
    history = list(script.events(sizes.since_messages))
    for agent in twins:
        await agent.begin(history)
        await agent.warm()
    default, sole = (result.new_series(f"assemble with since, {client}") for client in _CLIENTS)
    floor = result.new_series("floor: a stream's last message, then an empty request")
    await bench.floor.publish(b"{}")
    trimmer = peer.Trimmer(sizes.large_budget) if peer.is_installed() else None
    trims = []
    if trimmer:
        trimmer.add(script.opening + history)
        for name, trim, every, target in (
            ("approximate counter", trimmer.approximately, 1, 30),
            ("tiktoken", trimmer.with_tiktoken, _TIKTOKEN_EVERY, 500),
            ("tiktoken, counts remembered", trimmer.with_remembered_counts, 1, None),
        ):
            await trim()
            trims.append((result.new_series(f"trim_messages, {name}"), trim, every, target))

    bench.say("timing")
    first = twins[0].events
    for number in rounds(sizes.since_rounds, result.series):
        step = script.step()
        for agent, series in shuffled(list(zip(twins, (default, sole), strict=True)), number):
            await agent.publish(step)
            await agent.settle()
            await series.time_idle(agent.assemble, agent.check)
        await floor.time_idle(bench.floor.request_after_last_message, _check_empty)
        if trimmer:
            trimmer.add(step)
            for series, trim, every, _ in trims:
                if number % every == min(every, sizes.since_rounds) // 2:
                    await series.time_idle(trim, trimmer.check)
    for agent in twins:
        await agent.audit()

    if not trimmer:
        result.skip("trim_messages / keepline, p50", peer.MISSING)
    for series, _, _, target in trims:
        result.add(f"{series.name} / default client, p50", ratio(series.p50, default.p50), at_least=target)
        result.add(f"{series.name} / sole writer, p50", ratio(series.p50, sole.p50))
        result.add(f"{series.name} / floor, p50", ratio(series.p50, floor.p50))
    result.add("mean history", (first + twins[0].events) / 2, "messages")


async def turn(bench: Bench) -> None:
    result, twins = bench.result, _twins(bench, bench.sizes.budget)
    for agent in twins:
        await agent.begin(agent.script.tokens(_HISTORY * agent.budget))
        await agent.warm()
    floor = result.new_series("floor: JetStream publish, then an empty request")
    default, sole = (result.new_series(f"turn, {client}") for client in _CLIENTS)

    async def bare_turn(body: bytes) -> bytes:
        await bench.floor.publish(body)
        return await bench.floor.request()

    bench.say("timing")
    for number in rounds(bench.sizes.rounds, result.series):
        timings = []
        for agent, series in zip(twins, (default, sole), strict=True):
            message = await agent.call_tool()
            await agent.settle()
            timings.append(partial(series.time_idle, partial(agent.turn, message), agent.check))
        bare = partial(bare_turn, encode(message))
        for timing in shuffled([*timings, partial(floor.time_idle, bare, _check_empty)], number):
            await timing()
        if (bench.sizes.rounds - 1 - number) % _AUDIT_EVERY == 0:
            for agent in twins:
                await agent.audit()
    result.add("turn, default client / floor, p50", ratio(default.p50, floor.p50), at_most=3.5)
    result.add("turn, sole writer / floor, p50", ratio(sole.p50, floor.p50))
    result.add("evictions", twins[0].evictions, "")


def _check_empty(answer: bytes) -> None:
    expect(not answer, "the floor's reply is not empty")


def _twins(bench: Bench, budget: int) -> list[Agent]:
    """Two sessions with the same messages. Targets are judged on the first; the second sends `after`."""
    return [bench.agent(name, budget, script="twins", sole_writer=name == "sole writer") for name in _CLIENTS]

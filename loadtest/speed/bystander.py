"""`bystander`: whether a session's turns and pages stay quick beside other sessions' heavy work."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import cycle

import anyio

from keepline.client.events import encode
from keepline.loadtest.speed import timing
from keepline.loadtest.speed.agent import Agent
from keepline.loadtest.speed.bench import Bench
from keepline.loadtest.speed.failures import expect
from keepline.loadtest.speed.results import ratio
from keepline.loadtest.speed.timing import Series
from keepline.pipeline.transcripts.model import Json
from keepline.schemas import jsontext

_TARGET = 50
_COLD_SESSIONS, _LARGE_RESULTS = 4, 3
_TEXT_STEPS = 200

Load = Sequence[Callable[[], Awaitable[None]]]


async def bystander(bench: Bench) -> None:
    sizes, agent = bench.sizes, await bench.warm_up()
    cold = [bench.agent(f"cold-{number}", sizes.budget) for number in range(_COLD_SESSIONS)]
    bench.say(f"publishing {_COLD_SESSIONS * sizes.cold_events:,} events")
    await timing.for_each(cold, lambda one: one.begin(one.script.events(sizes.cold_events)), len(cold))
    for one in cold:
        await one.settle()
    large = [await _large_turn(bench, f"large-{number}") for number in range(_LARGE_RESULTS)]

    idle = await time_idle(bench, agent)
    loads: dict[str, Load] = {
        f"beside {_COLD_SESSIONS} cold sessions": [one.warm for one in cold],
        f"beside {_LARGE_RESULTS} results of {sizes.large_result_kb / 1000:g} MB": large,
    }
    for name, load in loads.items():
        await time_beside(bench, agent, idle, name, load)
    await agent.audit()


async def time_idle(bench: Bench, agent: Agent) -> list[Series]:
    idle = _series(bench, "idle")
    bench.say("timing idle calls")
    for _ in timing.rounds(bench.sizes.bystander_rounds, idle):
        await _call_each(agent, idle)
    return idle


async def time_beside(bench: Bench, agent: Agent, idle: list[Series], name: str, load: Load) -> None:
    bench.say(f"timing {name}")
    loaded, finished = _series(bench, name), anyio.Event()

    async def run_load() -> None:
        await timing.for_each(load, lambda work: work(), len(load))
        finished.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_load)
        while not finished.is_set():
            await _call_each(agent, loaded)
    for quiet, busy in zip(idle, loaded, strict=True):
        bench.result.add(f"{busy.name}: slowest / idle p50", ratio(busy.percentile(100), quiet.p50), at_most=_TARGET)


def _series(bench: Bench, name: str) -> list[Series]:
    return [bench.result.new_series(f"{call}, {name}") for call in ("turn", "expand")]


async def _call_each(agent: Agent, series: list[Series]) -> None:
    turns, pages = series
    result = await agent.call_tool()
    await turns.time_idle(partial(agent.turn, result), agent.check)
    await pages.time_idle(partial(agent.session.expand, "1"), lambda page: expect(page.text, "the page is empty"))


async def _large_turn(bench: Bench, name: str) -> Callable[[], Awaitable[None]]:
    """A turn that is ready to be taken. Its result is encoded now, so that the bystander's client does not wait."""
    agent = bench.agent(name, bench.sizes.budget)
    await agent.begin([])
    result: Json = {**await agent.call_tool(), "content": _text(bench, name)}
    body = jsontext.dumps(result)

    async def take() -> None:
        await agent.session.publish(body)
        context = await agent.assemble()
        expect(context.head == str(agent.events + 1), "the prompt does not reflect the large result")
        expect(context.tokens <= agent.budget, "the prompt is over its budget")

    return take


def _text(bench: Bench, name: str) -> str:
    """Lines of the workload, each with a number of its own, since text that repeats is counted only once."""
    script = bench.workload.script(f"text-{name}")
    sample = b"\n".join(encode(message) for _ in range(_TEXT_STEPS) for message in script.step()).decode()
    lines, left = [], bench.sizes.large_result_kb * 1000
    for number, line in enumerate(cycle(sample.replace("\\n", "\n").splitlines())):
        lines.append(f"{number} {line}")
        if (left := left - len(lines[-1]) - 1) <= 0:
            break
    return "\n".join(lines)

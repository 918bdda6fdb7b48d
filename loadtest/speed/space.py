"""`space`: a session in a large space, beside one like it that is in none."""

from functools import partial
from random import Random
from time import perf_counter

from keepline.client import Context, Session
from keepline.loadtest.speed import timing
from keepline.loadtest.speed.bench import Bench
from keepline.loadtest.speed.failures import expect
from keepline.loadtest.speed.results import ratio
from keepline.loadtest.speed.search import KINDS, queries_in
from keepline.loadtest.speed.workload import Script
from keepline.pipeline.transcripts.model import Json
from keepline.schemas.requests import SearchReply
from keepline.schemas.spaces import STILL_READING

_SPACE, _IN_FLIGHT = "project", 32


async def space(bench: Bench) -> None:
    sizes, result = bench.sizes, bench.result
    bench.say(f"publishing {sizes.space_sessions:,} sessions of {sizes.space_events:,} events")
    await timing.for_each(range(1, sizes.space_sessions), lambda n: _begun(bench, str(n), _SPACE), _IN_FLIGHT)
    await (await bench.warm_up()).session.search("the first search of this process")
    # Both have the same messages, so the same queries suit both.
    (alone, script, history), (member, _, _) = [await _begun(bench, "timed", where) for where in (None, _SPACE)]

    bench.say("waiting for the space to be read")
    start = perf_counter()
    while any(STILL_READING in warning for warning in (await member.assemble(sizes.budget)).warnings):
        pass
    while any(STILL_READING in warning for warning in (await member.search("index")).warnings):
        pass
    result.add("reading the whole space for the first time", perf_counter() - start, "s")

    bench.say("timing searches and prompts, each after a new step")
    queries = queries_in(history, len(script.opening) + 1, Random(bench.workload.seed))
    pair = {"one session": alone, "the space": member}
    searches = {name: result.new_series(f"a search of {name}") for name in pair}
    prompts = {name: result.new_series(f"a prompt in {name}") for name in pair}
    for number in timing.rounds(sizes.search_rounds * len(KINDS), searches.values()):
        step, (query, _) = script.step(), next(queries)[number % len(KINDS)]
        for name, session in timing.shuffled(list(pair.items()), number):
            for message in step:
                await session.publish(message)
            await session.state()
            await prompts[name].time_idle(partial(session.assemble, sizes.budget), _has_no_doubt)
            await searches[name].time_idle(partial(session.search, query, all_branches=False), _is_whole)
    for what, series, most in (("search", searches, 10), ("prompt", prompts, None)):
        factor = ratio(series["the space"].p50, series["one session"].p50)
        result.add(f"a {what}'s p50 in the space, against one session's", factor, at_most=most)

    first = result.new_series("a new session's first prompt, with its brief")
    for number in timing.rounds(sizes.search_rounds, [first]):
        new = bench.client.session(bench.run, f"new-{number}", space=_SPACE)
        await new.publish({"role": "user", "content": f"Begin task {number}."})
        await first.time_idle(partial(new.assemble, sizes.budget), _has_a_brief)


async def _begun(bench: Bench, name: str, space: str | None) -> tuple[Session, Script, list[Json]]:
    session, script = bench.client.session(bench.run, f"{name} {space}", space=space), bench.workload.script(name)
    history = list(script.events(bench.sizes.space_events))
    for message in (*script.opening, *history):
        await session.publish(message)
    await session.state()
    return session, script, history


def _is_whole(found: SearchReply) -> None:
    expect(found.hits and not found.warnings, "a search found nothing, or left some of the space out")


def _has_no_doubt(context: Context) -> None:
    expect(not any("brief" in warning for warning in context.warnings), "the brief could not be checked")


def _has_a_brief(context: Context) -> None:
    expect(context.request["messages"][-1]["role"] == "tool", "the first prompt has no brief")

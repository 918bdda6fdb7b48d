"""`search`: finding things in a long session that goes on growing."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from time import perf_counter

from keepline.loadtest.speed import timing
from keepline.loadtest.speed.agent import Agent
from keepline.loadtest.speed.bench import Bench
from keepline.loadtest.speed.failures import expect
from keepline.pipeline.text.ranking import terms
from keepline.pipeline.transcripts.model import Json
from keepline.schemas.errors import bad_request
from keepline.schemas.requests import SearchReply

EVERY_SEARCH = "a search of any kind"
KINDS = ("a part of an id", "a name", "a phrase", "a question")
_NAME = re.compile(r"\b[A-Za-z]{2,20}_\w{2,40}\b")
_PROSE = re.compile(r"\b[A-Za-z]{1,20}(?: [A-Za-z]{1,20}){7}\b")
_WORDS_OF_A_PHRASE = 4

_Query = tuple[str, Callable[[SearchReply], None]]


async def search(bench: Bench) -> None:
    agent = bench.agent("search", bench.sizes.budget)
    history = list(agent.script.events(bench.sizes.search_events))
    # Another session pays what a new process pays once.
    await (await bench.warm_up()).session.search("the first search of this process")
    bench.say(f"publishing {len(history):,} events")
    await agent.begin(history)
    await agent.settle()
    queries = queries_in(history, len(agent.script.opening) + 1, Random(bench.workload.seed))

    bench.say("timing the first search, and the one after it")
    for name in ("the first search", "the second search"):
        query, check = next(queries)[-1]
        start = perf_counter()
        found = await _ask(agent, query)
        bench.result.add(name, perf_counter() - start, "s")
        check(found)

    bench.say("timing searches, each after a new step")
    kinds, every = [bench.result.new_series(kind) for kind in KINDS], bench.result.new_series(EVERY_SEARCH)

    async def timed(query: str) -> SearchReply:
        start = perf_counter()
        try:
            return await _ask(agent, query)
        finally:
            every.record(perf_counter() - start)

    with bench.cpu_for_each("step and search", lambda: every.count):
        for number in timing.rounds(bench.sizes.search_rounds, kinds):
            for series, (query, check) in timing.shuffled(list(zip(kinds, next(queries), strict=True)), number):
                await agent.publish(agent.script.step())
                await agent.settle()
                await series.time_idle(partial(timed, query), check)


async def _ask(agent: Agent, query: str) -> SearchReply:
    return await agent.session.search(query, all_branches=False)


def queries_in(history: list[Json], first_ref: int, random: Random) -> Iterator[list[_Query]]:
    """One of each kind at a time, taken from the history."""
    texts = {
        ref: message["content"]
        for ref, message in enumerate(history, first_ref)
        if isinstance(message.get("content"), str) and "tool_calls" not in message
    }
    names = [found[0] for text in texts.values() if (found := _NAME.search(text))]
    prose = [found[0].split() for text in texts.values() if (found := _PROSE.search(text)) and terms(found[0])]
    if not names or not prose:
        raise bad_request("the workload has no identifiers or no sentences to search for")
    while True:
        ref, name = random.choice(list(texts)), random.choice(names)
        # Each of these texts ends with a number of its own.
        part = texts[ref].rpartition("\n")[2][1:]
        phrase = " ".join(random.choice(prose)[:_WORDS_OF_A_PHRASE])
        question = " ".join(reversed(random.choice(prose)))
        yield [
            (part, partial(_finds_ref, ref)),
            (name, partial(_shows, name)),
            (f'"{phrase}"', partial(_shows, phrase)),
            (question, partial(_shares_a_word, question)),
        ]


def _finds_ref(ref: int, found: SearchReply) -> None:
    expect(str(ref) in [hit.ref for hit in found.hits], "the event that has the id is not among the hits")


def _shows(text: str, found: SearchReply) -> None:
    expect(found.hits and text.lower() in found.hits[0].snippet.lower(), "the first hit does not show the query")


def _shares_a_word(question: str, found: SearchReply) -> None:
    expect(found.hits and set(terms(question)) & set(terms(found.hits[0].snippet)), "the first hit has no word of it")

"""The summarizer in a real stack, with a stand-in for its model."""

import asyncio
import itertools
import re
import subprocess
import sys
import threading

import pytest

from keepline.ops.stack import Stack, workers_for
from keepline.workers.settings import Settings
from keepline.workers.summarizer.worker import ATTEMPTS
from support.checker import count_tokens, violations
from support.messages import busy_steps, prose, user
from support.model_stand_in import ModelStandIn, completion
from support.prompts import text_in
from support.teams import settings_in

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

KEY = "sk-for-the-stand-in"
BUDGET = 4000


@pytest.fixture(scope="module")
def running_model():
    with ModelStandIn() as running:
        yield running


@pytest.fixture(scope="module")
def stack(tmp_path_factory, running_model):
    folder = tmp_path_factory.mktemp("summaries")
    settings = (
        f'[summarizer]\nurl = "{running_model.url}"\nmodel = "small"\napi_key = "{KEY}"\nagents = ["age*"]\n'
        "range_tokens = 1000\nmax_summary_tokens = 40\nfan_in = 2\ntimeout_seconds = 600\n"
    )
    with Stack(folder / "data", environment=settings_in(folder, settings)) as running:
        yield running


@pytest.fixture
def model(running_model):
    running_model.requests.clear()
    running_model.behave = lambda _: completion("The scripts were run.")
    return running_model


async def publish(session, *groups):
    for body, _ in itertools.chain(*groups):
        await session.publish(body)


async def eventually(look):
    async with asyncio.timeout(120):
        while not (found := await look()):
            await asyncio.sleep(0.05)
    return found


async def summaries(session, at_least):
    """The range and the ref of each, once there are that many."""

    async def look():
        listing = await session.read(f"1-{(await session.state()).head}")
        found = [(span, ref) for ref, span in re.findall(r"^(\d+) .* summary of (\S+)$", listing, re.MULTILINE)]
        return len(found) >= at_least and found

    return await eventually(look)


async def requests(model, at_least):
    async def look():
        return len(model.requests) >= at_least

    await eventually(look)


async def prompt(session):
    context = await session.assemble(BUDGET)
    assert violations("openai-chat", context.request) == context.warnings == []
    assert count_tokens("openai-chat", context.request) <= BUDGET
    return text_in(context.request)


def test_it_is_off_by_default():
    assert "summarizer" not in workers_for(Settings())


async def test_ranges_are_summarised_once_before_they_fold_and_shown_after(stack, client, session, model, name):
    await publish(client.session("someone-else", name), busy_steps(9, name="private"))
    await publish(session, user("Go."), busy_steps(9))
    assert len(await summaries(session, 3)) == 3
    assert "The scripts were run." not in await prompt(session)
    await asyncio.to_thread(stack.start, "summarizer")
    await publish(session, busy_steps(8, name="more"))
    made = await summaries(session, 7)
    assert len(dict(made)) == len(model.requests) == 7
    assert "The scripts were run." in await prompt(session)
    assert "private" not in text_in(model.requests)
    assert {request["key"] for request in model.requests} == {f"Bearer {KEY}"}


async def test_a_hung_model_holds_up_no_prompt(session, model):
    release = threading.Event()
    model.behave = lambda _: release.wait(600) and completion("At last.")
    try:
        await publish(session, user("Never push to main."), busy_steps(5))
        await requests(model, 1)
        for number in range(12):
            await publish(session, busy_steps(1, name=f"turn{number}"))
            assert "Never push to main." in await prompt(session)
        assert "work0 line 9" not in await prompt(session)
        assert (await session.read("3"), len(model.requests)) == (prose("work0", 300), 1)
    finally:
        release.set()
    await summaries(session, 7)


async def test_it_waits_out_refusals(stack, session, model):
    refusals = [(429, {"Retry-After": "1"}, b""), *[(503, {}, KEY.encode())] * ATTEMPTS]
    model.behave = lambda _: refusals.pop(0) if refusals else completion("After a while.")
    await publish(session, user("Go."), busy_steps(5))
    [(_, ref)] = await summaries(session, 1)
    assert (await session.read(ref)).startswith("After a while.\n")
    assert model.requests[1]["time"] - model.requests[0]["time"] >= 1
    log = stack.log_path("summarizer").read_text()
    assert "answered 503" in log
    assert KEY not in log


async def test_a_range_that_only_gets_bad_answers_is_passed_over(stack, session, model):
    wrong = [completion(""), (200, {}, b"<html>"), completion("x" * 2_000_000)]
    model.behave = lambda request: (
        wrong.pop() if "work0" in text_in(request) else completion(" ".join(f"w{n}" for n in range(5000)))
    )
    await publish(session, user("Go."), busy_steps(9))
    made = await summaries(session, 2)
    assert [span.startswith("1-") for span, _ in made] == [False, True]
    assert len(model.requests) == ATTEMPTS + 2
    assert len(await session.read(made[0][1])) < 300
    await prompt(session)
    assert not stack.supervisor.has_died("summarizer")


async def test_conditional_publishes_and_sync_go_on_beside_it(client, model, name):
    careful, syncing = client.session("agent", f"{name}-a"), client.session("agent", f"{name}-b")
    history, seq = [body for body, _ in user("Go.") + busy_steps(9)], 0
    for count, message in enumerate(history, 1):
        seq = await careful.publish(message, if_seq=seq)
        assert await syncing.sync(history[:count]) == 1
        if count == 12:
            await summaries(careful, 1)
            await summaries(syncing, 1)
    for session in (careful, syncing):
        await summaries(session, 3)
        assert (await session.assemble(20_000)).request["messages"] == history


async def test_a_session_forgotten_while_the_model_works_stays_forgotten(stack, client, session, model, name):
    release = threading.Event()
    model.behave = lambda _: release.wait(600) and completion("What was to be forgotten.")
    try:
        await publish(session, user("Go."), busy_steps(5))
        await requests(model, 1)
        command = [sys.executable, "-P", "-m", "keepline.cli", "forget", "agent", name, "--yes", "--url", stack.url]
        await asyncio.to_thread(subprocess.run, command, check=True)
        assert (await session.state()).head == "0"
    finally:
        release.set()
    later = client.session("agent", f"{name}-later")
    await publish(later, user("Go."), busy_steps(9))
    await summaries(later, 3)
    assert (await session.state()).head == "0"

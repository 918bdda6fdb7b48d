"""A `sync` takes several events, and a crash or another writer may come between any two."""

import itertools
import json
from contextlib import suppress
from functools import partial

import pytest

from support.messages import assistant, results, user

pytestmark = pytest.mark.anyio


def bodies(*groups):
    return [body for events in groups for body, _ in events]


async def sync_with_a_break(session, history, allowed, action, **options):
    """Runs `action` after so many events. Returns whether the `sync` had more than those."""
    store, stored = session._synchronizer._store_if, itertools.count()

    async def store_or_break(*event):
        if next(stored) == allowed:
            await action()
        return await store(*event)

    session._synchronizer._store_if = store_or_break
    with suppress(ConnectionError):
        await session.sync(history, **options)
    session._synchronizer._store_if = store
    return next(stored) > allowed


async def crash():
    raise ConnectionError


@pytest.mark.parametrize("start", [user("My card is [masked]."), []], ids=["masked", "trimmed"])
async def test_what_quotes_a_removed_message_goes_wherever_the_removal_is_interrupted(client, name, start):
    middle = [*assistant("Noted."), *user("Which card was it?")]
    recall = assistant(calls=[("k", "keepline_search", {"query": "card"})]) + results([("k", "My card is plumtree.")])
    later = [*assistant("The usual one."), *user("Are you sure?")]
    for allowed in itertools.count(1):
        session = client.session("agent", f"{name}-{allowed}")
        await session.sync(bodies(user("My card is plumtree."), middle))
        await session.sync_reply(bodies(recall, later[:1]))
        await session.sync(bodies(user("My card is plumtree."), middle, later))
        await session.sync_reply(bodies(assistant("Yes.", thinking="It was plumtree.")))
        history = bodies(start, middle, later, assistant("Yes."), user("Thanks."))
        if not await sync_with_a_break(session, history, allowed, crash):
            break
        again = client.session("agent", session.name)
        await again.sync(history)
        assert "plumtree" not in json.dumps((await again.assemble(8000)).request), allowed
    assert allowed > 3


async def pinned_texts(session):
    await session._synchronizer.catch_up()
    last = {ref: kind for kind, ref in session._synchronizer._reader.tree.now.pins}
    return [await session.read(ref) for ref, kind in last.items() if kind == "pin"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["a crash", "crashes", "a crash and a way back", "a publish", "a retract", "a sync"])
async def test_retracts_and_pins_carry_over_wherever_the_storing_again_is_interrupted(client, name, how):
    def anthropic(*groups):
        return bodies(*(group(format="anthropic") for group in groups))

    read = partial(assistant, calls=[("a", "read", {}), ("b", "read", {})])
    found = partial(results, [("a", "A pear."), ("b", "A plumtree.")])
    old = anthropic(partial(user, "Say plumstone."), read, found, partial(assistant, "Kept."), partial(user, "A fig."))
    new = [*anthropic(partial(user, "First this."), partial(assistant, "Yes.")), *old]
    for allowed in itertools.count(1):
        session, other = (client.session("agent", f"{name}-{allowed}", format="anthropic") for _ in range(2))
        await session.sync(old)
        for kind, ref in [("retract", "3.2"), ("pin", "4"), ("pin", "5"), ("unpin", "5")]:
            await session.publish({"ref": ref}, kind=kind)
        if how != "a retract":
            await session.retract("1")
        action = {
            "a publish": partial(other.publish, {"title": "Next"}, kind="task"),
            "a retract": partial(other.retract, "1"),
            "a sync": partial(other.sync, anthropic(partial(user, "Something else."))),
        }.get(how, crash)
        if not await sync_with_a_break(session, new, allowed, action):
            break
        if how == "crashes":
            assert not all([await sync_with_a_break(other, new, 1, crash) for _ in range(20)])
        elif how == "a crash and a way back":
            await other.sync(old)
        if action is crash:
            await other.sync(new)
        prompt = json.dumps((await other.assemble(8000)).request)
        assert "plum" not in prompt and "A pear." in prompt and "A fig." in prompt, allowed
        assert await pinned_texts(other) == ["Kept."], allowed
        head = (await other.state()).head
        await other.sync(new)
        assert (await other.state()).head == head
    assert allowed > 10


async def test_words_that_are_said_anew_after_an_interrupted_sync_are_not_hidden(client, name):
    session, start = client.session("agent", name), bodies(user("First this."), assistant("Yes."))
    await session.sync(old := bodies(user("Go on."), assistant("Done.")))
    await session.retract("1")
    assert await sync_with_a_break(session, [*start, *old], 1, crash)
    await session.sync(start)
    await session.sync([*start, *old[:1]])
    assert "Go on." in json.dumps((await session.assemble(8000)).request)


@pytest.mark.slow
async def test_a_recall_that_was_hidden_stays_so_wherever_the_storing_again_is_interrupted(client, name):
    recall = assistant(calls=[("k", "keepline_expand", {"ref": "1"})]) + results([("k", "My card is plumtree.")])
    masked = bodies(user("My card is [masked]."), recall, assistant("Noted."), user("Go on."))
    new = [*bodies(user("First this."), assistant("Yes.")), *masked]
    for allowed in itertools.count(1):
        session = client.session("agent", f"{name}-{allowed}")
        for history in ([*bodies(user("My card is plumtree.")), *masked[1:]], masked):
            await session.sync(history)
        if not await sync_with_a_break(session, new, allowed, crash):
            break
        await session.sync(new)
        assert "plumtree" not in json.dumps((await session.assemble(8000)).request), allowed
    assert allowed > 7

"""A `sync` takes several events, and a crash or another writer may come between any two."""

import itertools
import json

import pytest

from keepline.client import KeeplineError
from support.messages import assistant, results, user

pytestmark = pytest.mark.anyio


def bodies(*groups):
    return [body for events in groups for body, _ in events]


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
        store, stored = session._synchronizer._store_if, itertools.count()

        async def store_a_few(*event, store=store, stored=stored, allowed=allowed):
            if next(stored) == allowed:
                raise KeeplineError("unavailable", "the server is gone")
            return await store(*event)

        session._synchronizer._store_if = store_a_few
        try:
            await session.sync(history)
            break
        except KeeplineError:
            again = client.session("agent", session.name)
            await again.sync(history)
            assert "plumtree" not in json.dumps((await again.assemble(8000)).request), allowed
    assert allowed > 3

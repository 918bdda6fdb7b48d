import asyncio
import json

import anyio
import pytest

from keepline.client import KeeplineError
from keepline.pipeline.queries.team_rules import PREFACE
from support.operating import PATIENCE, keepline, said

pytestmark = pytest.mark.anyio

RULE = "Never deploy to production on a Friday."
LIFT = "You may deploy to production after all."
OTHER = "Always write times as UTC."
TASK = "Update the changelog."


@pytest.fixture
async def planner(client, name):
    session = client.session("planner", name)
    await session.publish({"role": "system", "content": "You plan releases."})
    await session.publish(said("Get the release out."))
    return session


@pytest.fixture
async def worker(planner):
    return await planner.child(TASK, agent="worker-1", follow=True)


async def heard(session):
    with anyio.fail_after(PATIENCE):
        # On a slow machine, a prompt may give up waiting for the parent.
        while (context := await session.assemble(4000)).warnings:
            assert "unavailable" in context.warnings[0]
    return [
        message["content"].removeprefix(PREFACE)
        for message in context.request["messages"]
        if message["role"] == "user" and message["content"].startswith(PREFACE)
    ]


async def test_a_rule_and_its_lifting_are_in_the_next_prompt_once_and_in_order(planner, worker):
    assert await heard(worker) == []
    await planner.publish(said(f"Have a look at the logs. {RULE}"))
    assert await heard(worker) == [RULE]
    await planner.publish(said("What is the weather like?"))
    await planner.publish(said(LIFT))
    assert await heard(worker) == await heard(worker) == [RULE, LIFT]
    await planner.publish(said(RULE))
    assert await heard(worker) == [RULE, LIFT, RULE]


async def test_a_child_inherits_earlier_rules_and_is_sent_only_their_lifting(planner):
    await planner.publish(said(RULE))
    worker = await planner.child(TASK, agent="worker-1", follow=True)
    await planner.publish(said(LIFT))
    again = await planner.child(TASK, agent="worker-1", follow=True)
    assert await heard(again) == [LIFT]
    assert json.dumps((await worker.assemble(4000)).request).count(RULE) == 1


async def test_an_existing_session_follows_and_stops(client, planner, name):
    session = client.session("worker-2", name, sole_writer=True)
    await session.publish(said(TASK))
    await planner.publish(said(RULE))
    await session.follow(("planner", name))
    head = (await client.session("worker-2", name).state()).head
    await session.follow(planner)
    assert await heard(session) == [RULE]
    assert (await client.session("worker-2", name).state()).head == head
    await session.follow(None)
    await planner.publish(said(OTHER))
    assert await heard(session) == [RULE]


async def test_nothing_that_a_tool_or_a_model_wrote_travels(client, planner, worker):
    call = {"id": "c", "type": "function", "function": {"name": "read_page", "arguments": "{}"}}
    await planner.publish({"role": "assistant", "content": RULE, "tool_calls": [call]})
    await planner.publish({"role": "tool", "tool_call_id": "c", "content": RULE})
    result = {"type": "tool_result", "tool_use_id": "c", "content": RULE}
    await planner.publish({"role": "user", "content": [result]}, format="anthropic")
    await planner.publish(said(RULE), origin="agent")
    await planner.publish(said(RULE), origin="host")
    await worker.publish(said(OTHER))
    await worker.share(to=planner, note=RULE)
    assert await heard(worker) == []

    delegate = await planner.child(RULE, agent="worker-2")
    follower = client.session("worker-3", planner.name)
    await follower.publish(said(TASK))
    await follower.follow(delegate)
    assert await heard(follower) == []


async def test_the_teams_must_allow_it(client, planner, name):
    await planner.publish(said(RULE))
    outsider = client.session("helpdesk", name)
    await outsider.publish(said(TASK))
    with pytest.raises(KeeplineError, match="forbidden: no team"):
        await outsider.follow(planner)
    assert await heard(outsider) == []

    await outsider.publish({"agent": "planner", "session": name}, kind="follow")
    context = await outsider.assemble(4000)
    assert RULE not in json.dumps(context.request)
    assert "no team" in context.warnings[0]
    with pytest.raises(KeeplineError, match="itself"):
        await planner.follow(planner)


async def test_prompts_asked_for_at_once_get_one_copy(client, planner, worker):
    for text in (RULE, LIFT):
        await planner.publish(said(text))
    handles = [client.session(worker.agent, worker.name) for _ in range(6)]
    assert await asyncio.gather(*map(heard, handles)) == [[RULE, LIFT]] * 6


async def test_rules_pass_down_a_chain_and_do_not_go_round_a_circle(planner, worker):
    grandchild = await worker.child("Check the links.", agent="worker-2", follow=True)
    await planner.follow(grandchild)
    await planner.publish(said(RULE))
    await worker.publish(said(OTHER))
    for _ in range(2):
        assert sorted(await heard(grandchild)) == [OTHER, RULE]
        assert (await heard(worker), await heard(planner)) == ([RULE], [OTHER])


async def test_a_followers_rewind_brings_the_rules_again_but_its_retract_does_not(planner, worker):
    start = (await worker.state()).head
    await planner.publish(said(RULE))
    assert await heard(worker) == [RULE]
    await worker.rewind(start)
    assert await heard(worker) == [RULE]
    await worker.retract((await worker.state()).head)
    assert await heard(worker) == []


async def test_a_parent_whose_history_is_stored_again_or_cut_back(client, name):
    parent, follower = client.session("planner", name), client.session("worker-1", name)
    await follower.publish(said(TASK))
    await follower.follow(parent)
    history = [said(RULE), {"role": "assistant", "content": "Noted."}, said(LIFT)]
    for system in ("One.", "Two."):
        await parent.sync([{"role": "system", "content": system}, *history])
        assert await heard(follower) == [RULE, LIFT]
    await parent.sync([{"role": "system", "content": "Two."}, said(RULE)])
    assert await heard(follower) == [RULE]


async def test_a_rule_that_the_parent_takes_back_leaves_every_follower_down_the_chain(planner, worker):
    grandchild = await worker.child("Check the links.", agent="worker-2", follow=True)
    await planner.publish(said(RULE))
    ref = (await planner.state()).head
    await planner.publish(said(OTHER))
    assert await heard(grandchild) == [RULE, OTHER]
    own_head = (await worker.state()).own_head
    await planner.retract(ref)
    assert await heard(grandchild) == await heard(worker) == await heard(grandchild) == [OTHER]
    assert (await worker.search("Friday", all_branches=False)).hits == []
    assert (await worker.state()).own_head == own_head
    await planner.publish(said(RULE))
    assert await heard(grandchild) == [OTHER, RULE]


async def test_a_follower_keeps_the_rules_of_an_earlier_parent(client, planner, worker, name):
    await planner.publish(said(RULE))
    assert await heard(worker) == [RULE]
    await (other := client.session("planner", f"{name}-other")).publish(said(OTHER))
    await worker.follow(other)
    assert await heard(worker) == [RULE, OTHER]


async def test_a_delivery_disturbs_neither_sync_nor_a_conditional_publish(client, planner, name):
    session, history = client.session("worker-1", name), [said(TASK)]
    await session.sync(history)
    seq = (await session.state()).seq
    await session.follow(planner)
    await planner.publish(said(RULE))
    assert await heard(session) == [RULE]
    history += [{"role": "assistant", "content": "Done."}, said(RULE)]
    await session.publish(history[1], if_seq=seq)
    assert [await session.sync(history), await session.sync(history)] == [1, 0]


async def test_a_delivered_rule_outlasts_evictions(planner, worker):
    await planner.publish(said(RULE))
    await heard(worker)
    for step in range(30):
        await worker.publish({"role": "assistant", "content": f"Step {step}. " + "more words " * 200})
        await worker.publish(said("Go on."))
    assert RULE in json.dumps((await worker.assemble(3000)).request)


async def remove(stack, session, *command, input=None):
    arguments = (*command, session.agent, session.name, "--yes", "--url", stack.url)
    done = await anyio.to_thread.run_sync(lambda: keepline(*arguments, input=input))
    assert done.status == 0, done.error


@pytest.mark.slow
async def test_a_new_session_under_a_forgotten_parents_name_takes_back_only_its_own_rules(
    stack, client, planner, worker
):
    kind = "Always be kind."
    grandchild = await worker.child("Check the links.", agent="worker-2", follow=True)
    for text in (RULE, kind):
        await planner.publish(said(text))
    assert await heard(grandchild) == [RULE, kind]
    await remove(stack, planner, "forget")
    assert await heard(grandchild) == [RULE, kind]
    again = client.session("planner", planner.name)
    await again.publish({"role": "system", "content": "You plan releases."})
    assert await heard(grandchild) == [RULE, kind]
    # Its ref is one of those that the child had inherited from the old session.
    await again.publish(said(OTHER))
    assert await heard(grandchild) == [RULE, kind, OTHER]
    await again.publish(said(kind))
    assert await heard(worker) == await heard(worker) == [RULE, OTHER, kind]
    await again.retract("2-3")
    assert await heard(grandchild) == await heard(worker) == [RULE]


@pytest.mark.slow
async def test_a_parent_that_was_written_anew_is_the_same_parent(stack, planner):
    await planner.publish(said(f"{OTHER} The key is plumtree-key."))
    worker = await planner.child(TASK, agent="worker-1", follow=True)
    await planner.publish(said(RULE))
    ref = (await planner.state()).head
    assert await heard(worker) == [RULE]
    await remove(stack, planner, "erase", input="plumtree-key")
    assert await heard(worker) == [RULE]
    await planner.retract(ref)
    assert await heard(worker) == []

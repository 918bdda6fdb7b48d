"""Shares through a real server and a real courier."""

import asyncio
import json

import pytest

from keepline.client import BlockingClient, KeeplineError
from support.prompts import text_in
from support.teams import png

pytestmark = pytest.mark.anyio


def said(text, role="assistant"):
    return {"role": role, "content": text}


@pytest.fixture
def worker(client, name):
    return client.session("worker-1", name)


@pytest.fixture
def planner(client, name):
    return client.session("planner", name)


async def test_the_receiver_reads_that_item_and_no_other(worker, planner):
    for text in ("a private draft", "the finding", "a private afterthought"):
        await worker.publish(said(text))
    await planner.publish(said("Collect.", "user"))
    await worker.share("2", to=planner, note="for the plan")
    assert await planner.received() == ["2"]
    assert await planner.read("2") == "the finding"
    assert "note: for the plan" in text_in((await planner.assemble(2000)).request)
    assert (await planner.search("private")).hits == []
    assert b"private" not in await planner.read_raw("2")
    with pytest.raises(KeeplineError, match="not_found"):
        await planner.expand("3")
    context = await worker.assemble(2000)
    assert (len(context.request["messages"]), context.warnings) == (3, [])


@pytest.mark.parametrize("outsider", ["stranger", "helpdesk", "WORKER-1"])
async def test_a_share_outside_the_team_is_refused_and_reported(client, planner, name, outsider):
    await planner.publish(said("the plan"))
    with pytest.raises(KeeplineError, match="no team") as refusal:
        await planner.share(to=(outsider, name))
    assert refusal.value.code == "forbidden"
    assert (await client.session(outsider, name).state()).head == "0"
    assert "the share at ref 2 was not delivered: forbidden" in (await planner.assemble(2000)).warnings[0]


async def test_a_body_that_claims_a_sender_goes_nowhere(client, worker, planner, name):
    stranger = client.session("stranger", name)
    claimed = {"agent": "worker-1", "session": name, "ref": "1"}
    await stranger.publish(
        {"from": claimed, "to": {"agent": "planner", "session": name}, "ref": "1", "text": "x"}, kind="share"
    )
    await worker.publish(said("the finding"))
    await worker.share(to=planner)
    assert [await planner.read(ref) for ref in await planner.received()] == ["the finding"]


@pytest.mark.parametrize(
    ("ref", "to", "cause"),
    [
        ("9", ("planner", "s"), "ref 9 does not exist"),
        ("1-2", ("planner", "s"), "not the range"),
        ("one", ("planner", "s"), "is not a ref"),
        ("1", ("planner", "s" * 600), "length"),
        ("1", ("planner", "." * 500), "once escaped"),
        ("1", "planner", "a teammate must be"),
        ("1", None, "with itself"),
    ],
)
async def test_a_bad_share_names_its_cause(worker, ref, to, cause):
    await worker.publish(said("one"))
    await worker.publish(said("two"))
    with pytest.raises(KeeplineError, match=cause):
        await worker.share(ref, to=to or worker)


async def test_any_names_will_do(client, name):
    sender, receiver = client.session("worker-é.*", f"{name} >"), client.session("worker-%2E", f"{name}.%")
    await sender.publish(said("数据 🙂"))
    await sender.share(to=receiver)
    assert json.loads(await receiver.read_raw("1")) == {
        "from": {"agent": "worker-é.*", "session": f"{name} >", "ref": "1"},
        "text": "数据 🙂",
    }


async def test_a_share_with_an_id_is_safe_to_repeat(worker, planner):
    await worker.publish(said("the finding"))
    for _ in range(2):
        await worker.share(to=planner, id="result 1")
        await worker.publish(said("later"))
    assert len(await planner.received()) == 1
    with pytest.raises(KeeplineError, match="already used"):
        await worker.share("1", to=planner, id="result 1")


@pytest.mark.slow
async def test_items_above_the_servers_payload_arrive_whole(worker, planner):
    text, image = "".join(f"row {n}\n" for n in range(250_000)), png(700)
    content = [
        {"type": "text", "text": text},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}},
    ]
    await worker.publish(said(content, "user"))
    await worker.share(to=planner)
    copy = json.loads(await planner.read_raw("1"))
    assert copy["text"] == text
    assert copy["media"] == [{"kind": "image", "media_type": "image/png", "base64": image}]
    assert (await planner.assemble(1000)).tokens < 600


async def test_shares_keep_their_order(worker, planner):
    for number in range(20):
        await worker.publish(said(f"finding {number}"))
        await worker.share(to=planner, wait=30 if number == 19 else 0)
    assert [await planner.read(ref) for ref in await planner.received()] == [f"finding {n}" for n in range(20)]
    assert await planner.received("18") == ["19", "20"]
    assert await planner.received("head") == []


async def test_a_receiver_can_wait(worker, planner):
    waiting = asyncio.create_task(planner.received(wait=60))
    await worker.publish(said("the finding"))
    await worker.share(to=planner, wait=0)
    assert await waiting == ["1"]


async def test_only_another_writer_fails_a_conditional_publish(client, worker, planner, name):
    await worker.publish(said("the finding"))
    await worker.share(to=planner)
    seq = await planner.publish(said("first", "user"), if_seq=0)
    await worker.share(to=planner)
    await planner.publish({"ref": "1-2", "text": "It began."}, kind="summary")
    seq = await planner.publish(said("second"), if_seq=seq)
    await client.session("planner", name).publish(said("a rival's", "user"))
    await worker.share(to=planner)
    with pytest.raises(KeeplineError, match="conflict"):
        await planner.publish(said("third"), if_seq=seq)
    assert (await planner.search("third")).hits == []


async def test_of_rival_conditional_publishes_one_wins_while_shares_arrive(client, worker, planner, name):
    await worker.publish(said("the finding"))
    seq = await planner.publish(said("first", "user"))
    for _ in range(10):
        await worker.share(to=planner, wait=0)
        rivals = [client.session("planner", name).publish(said(f"rival {n}"), if_seq=seq) for n in range(4)]
        outcomes = await asyncio.gather(*rivals, return_exceptions=True)
        [seq] = [one for one in outcomes if isinstance(one, int)]
        assert [one.code for one in outcomes if one is not seq] == ["conflict"] * 3


async def test_sync_publishes_nothing_again_for_a_delivery(client, worker, planner, name):
    history = [said("Collect.", "user"), said("Waiting.")]
    await planner.sync(history)
    await worker.publish(said("the finding"))
    await worker.share(to=planner)
    restarted = client.session("planner", name)
    assert await restarted.sync([*history, said("And now?", "user")]) == 1
    assert "the finding" in text_in((await restarted.assemble(2000)).request)


async def test_a_delivery_outlives_an_edit_of_the_history(worker, planner):
    await planner.sync([said("Collect.", "user"), said("Waiting.")])
    await worker.publish(said("the finding"))
    await worker.share(to=planner)
    await planner.sync([said("Collect.", "user"), said("Still waiting.")])
    text = text_in((await planner.assemble(2000)).request)
    assert (text.count("it starts: the finding"), text.count("Waiting.")) == (1, 0)


def test_the_blocking_client_does_the_same(stack, name):
    with BlockingClient.connect(stack.url) as client:
        planner = client.session("planner", name)
        planner.publish(said("You plan releases.", "system"))
        worker = planner.child(task="Check the changelog.", agent="worker-2")
        assert [one["content"] for one in worker.assemble(2000).request["messages"]] == [
            "You plan releases.",
            "Check the changelog.",
        ]
        worker.publish(said("It is complete."))
        worker.share(to=planner)
        assert planner.read(planner.received()[0]) == "It is complete."

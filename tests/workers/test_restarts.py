import asyncio
import json
import sys

import pytest

from keepline.ops.stack import Stack
from keepline.workers.classifier import consumer
from support.operating import (
    api,
    connected,
    contents,
    error_of,
    eventually,
    on_streams,
    operate,
    said,
    says,
)

pytestmark = pytest.mark.slow


def ask_at_once(stack, requests):
    """Each reply's error code, or its head, with no client to try again."""

    async def work(streams):
        sent = [
            await streams.requester.send(subject, json.dumps(body).encode(), None, 60) for subject, body in requests
        ]
        await asyncio.wait(sent)
        return [json.loads(reply.result()) for reply in sent]

    return [reply["error"]["code"] if "error" in reply else reply["head"] for reply in on_streams(stack, work)]


def reconfigure(stack, **changes):
    name = on_streams(stack, consumer.current_name)
    config = {**api(stack, f"CONSUMER.INFO.EVENTS.{name}")["config"], **changes}
    api(stack, f"CONSUMER.DURABLE.CREATE.EVENTS.{name}", {"stream_name": "EVENTS", "config": config})
    return name


def take_one(stack, is_acked):
    """In a classifier's place, but with no tag written."""

    async def take(streams):
        pull = f"$JS.API.CONSUMER.MSG.NEXT.EVENTS.{await consumer.current_name(streams)}"
        inbox = await streams.connection.subscribe("_INBOX.test")
        while True:
            await streams.connection.publish(pull, b"1", "_INBOX.test")
            message = await inbox.next_msg(60)
            if message.subject != streams.events_probe:
                break
            await message.ack_sync(60)
        if is_acked:
            await message.ack_sync(60)

    on_streams(stack, take)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    environment = {"KEEPLINE_ASSEMBLER_MAX_REQUESTS": "40", "KEEPLINE_ASSEMBLER_WAIT_SECONDS": "2"}
    with Stack(tmp_path_factory.mktemp("data"), environment=environment) as stack:
        yield stack


def test_one_session_cannot_take_all_places_and_the_queue_is_bounded(shared, agents, name):
    agents.session("coder", name).publish(said("hello"))
    agents.session("coder", name).state()
    stuck = [("keepline.state.coder.stuck", {"after": 10**9})] * 30
    assert ask_at_once(shared, [*stuck, (f"keepline.state.coder.{name}", {})]) == [
        *["behind"] * 20,
        *["overloaded"] * 10,
        "1",
    ]
    many = [(f"keepline.state.coder.s{number}", {"after": 10**9}) for number in range(45)]
    assert ask_at_once(shared, many) == ["behind"] * 40 + ["overloaded"] * 5


def test_a_request_with_a_wildcard_is_refused(shared):
    assert ask_at_once(shared, [("keepline.state.coder.*", {})]) == ["bad_request"]


def test_a_node_that_is_behind_yields_to_a_ready_one_and_alone_says_so(shared, agents, name, tmp_path):
    session, replica = agents.session("coder", name), tmp_path / "replica"
    session.publish(said("one"))
    session.state()
    operate(shared, "replay", store=replica)
    session.publish(said("two"))
    session.state()
    requests = [(f"keepline.assemble.coder.{name}", {"budget": 4000})] * 15

    command = [sys.executable, "-m", "keepline.cli", "worker", "assembler", "--url", shared.url, "--store", replica]
    shared.supervisor.start("lagging", command, output=shared.log_path("lagging"))
    try:
        shared.stop("assembler")
        eventually(lambda: not error_of(lambda: ask_at_once(shared, requests[:1])))
        assert set(ask_at_once(shared, requests)) == {"behind"}

        shared.start("assembler")
        eventually(lambda: set(ask_at_once(shared, requests)) == {"2"})
        assert set(ask_at_once(shared, requests) + ask_at_once(shared, requests)) == {"2"}

        operate(shared, "replay", store=replica)
        says(shared, "lagging", "up to date")
        shared.stop("assembler")
        assert set(ask_at_once(shared, requests)) == {"2"}
    finally:
        shared.stop("lagging", "assembler")
        shared.start("assembler")
        shared.wait_until_serving()


def test_a_wedged_consumer_is_replaced(shared, agents, name):
    """Here it is stuck because its one place is taken by a message that is never acknowledged."""
    shared.stop("classifier")
    old = reconfigure(shared, max_ack_pending=1, ack_wait=3600 * 10**9)
    session = agents.session("coder", name)
    session.publish(said("one"))
    session.publish(said("two"))
    take_one(shared, is_acked=False)
    assert ask_at_once(shared, [(f"keepline.state.coder.{name}", {})]) == ["behind"]

    shared.start("classifier")
    assert contents(session) == ["one", "two"]
    says(shared, "classifier", "replacing it")
    eventually(lambda: old not in api(shared, "CONSUMER.NAMES.EVENTS")["consumers"])


@pytest.mark.parametrize("is_acked", [True, False])
def test_an_event_that_will_not_be_delivered_again_gets_its_tag(shared, agents, name, is_acked):
    shared.stop("classifier")
    reconfigure(shared, ack_wait=3600 * 10**9)
    session = agents.session("coder", name)
    session.publish(said("skipped"))
    take_one(shared, is_acked)
    shared.start("classifier")
    assert contents(session) == ["skipped"]


def test_a_store_is_not_fed_from_another_shards_stream(shared):
    assert "copies EVENTS, not EVENTS_3" in operate(shared, "restore", "--shard", 3).error.message


def test_a_prompt_that_is_ready_is_not_served_while_the_store_lacks_an_event(own_stack):
    request = [("keepline.assemble.agent.ready", {"budget": 4000})]
    with connected(own_stack) as client:
        session = client.session("agent", "ready")
        session.publish(said("Count the herons."))
        assert ask_at_once(own_stack, request) == ["1"]
        own_stack.stop("externalizer")
        session.publish(said("No, the ducks."))
        assert ask_at_once(own_stack, request) == ["behind"]
        own_stack.start("externalizer")
        assert "No, the ducks." in str(session.assemble(4000).request)

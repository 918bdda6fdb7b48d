"""`forget` and `erase` reach what other sessions have got by recall, by a share or from a parent."""

import time

import pytest

from keepline.client.recall import RecallCall, result_message
from keepline.pipeline.session.copies import REMOVED_RECALL, REMOVED_SHARE
from keepline.schemas.erasure import describe
from keepline.workers.jetstream import erase as erasing
from keepline.workers.jetstream.expiry import Expiry, expire
from support.gateway import ChatHost, gateway
from support.messages import assistant, user
from support.operating import eventually, history, keepline, on_streams, operate, said
from support.remains import holders
from support.spaces import ask_as_the_model, begun, prompt_of, publish, refs_found
from support.streaming_stand_in import streaming_stand_in

pytestmark = pytest.mark.slow


@pytest.fixture
def secret(name):
    return f"plumtree-{name}-x"


def has(session, text):
    return text.encode() in b"".join(history(session))


def recalled(session, tool, **arguments):
    """In the session's own format."""
    call = RecallCall(f"call{session.state().head}", tool, arguments, session.format)
    publish(session, assistant(calls=[(call.id, tool, arguments)], format=session.format))
    session.publish(result_message(call, text := session.run_tool(tool, arguments)))
    return text


@pytest.mark.parametrize("command", ["forget", "erase"])
def test_a_removal_reaches_what_was_recalled_shared_and_shared_onwards(stack, agents, name, secret, command):
    def session(agent, own, **options):
        return begun(agents.session(agent, f"{name}-{own}", **options))

    space = f"shared-{name}"
    source = publish(session("planner", "source", space=space), assistant(f"The vault opens with {secret} today."))
    source_ref = source.state().own_head
    formats = ("openai-chat", "anthropic", "openai-responses")
    readers = [session("worker-1", format, space=space, format=format) for format in formats]
    bystander = publish(session("worker-1", "bystander", space=space), assistant("Walnuts are in aisle four."))
    assert "aisle four" in recalled(bystander, "keepline_search", query="walnuts")
    (ref,) = refs_found(readers[0], "vault")
    assert secret in recalled(readers[0], "keepline_search", query="vault")
    for reader in readers[1:]:
        assert secret in recalled(reader, "keepline_expand", ref=ref)
    # This result names no other session, and is a copy all the same.
    assert secret in recalled(readers[0], "keepline_expand", ref=readers[0].state().own_head)
    receiver, second, third = (session("worker-2", own) for own in ("receiver", "second", "third"))
    source.share(source_ref, to=receiver)
    assert secret in ask_as_the_model(receiver, "keepline_expand", ref=receiver.received()[0])
    receiver.share(receiver.received()[0], to=second)
    readers[1].share(to=third)
    bystander.share(to=third, note="the walnuts")
    others, untouched = [*readers, receiver, second, third], history(bystander)
    assert all(has(one, secret) for one in others)
    heads = [int(one.state().head) for one in others]

    done = keepline(command, "planner", source.name, "--yes", "--url", stack.url, input=secret)
    assert done.status == 0, done.error
    assert [one.name in done.out for one in [*others, bystander]] == [True] * 6 + [False]
    assert holders(stack.data, secret) == []
    for one, head in zip(others, heads, strict=True):
        assert not has(one, secret) and not one.assemble(8000).warnings and "gift note" in prompt_of(one)
        assert int(one.state().head) > head and one.state().rejected == []
    assert has(third, "aisle four") and history(bystander) == untouched
    assert has(receiver, "The vault opens with [erased]" if command == "erase" else REMOVED_SHARE)
    assert operate(stack, "verify").json["problems"] == []


def test_erase_reaches_children_and_followers_and_forget_names_them(stack, agents, name, secret):
    parent = publish(agents.session("planner", name), user(f"Never mention {secret} to anyone."))
    child, follower = parent.child("Check the links.", agent="worker-1"), begun(agents.session("worker-2", name))
    follower.follow(parent)
    unrelated = publish(agents.session("planner", f"{name}-unrelated"), user(f"Mine is {secret} too."))
    assert secret in prompt_of(child) and secret in prompt_of(follower)

    assert keepline("erase", "planner", name, "--yes", "--url", stack.url, input=secret).status == 0
    assert [has(one, secret) for one in (parent, child, follower, unrelated)] == [False, False, False, True]
    done = keepline("forget", "planner", name, "--yes", "--url", stack.url)
    assert child.name in done.out and "worker-2" in done.out
    assert "Never mention [erased]" in prompt_of(follower)


def test_erase_names_the_unnamed_conversations_that_hold_the_value(stack, agents, name, secret):
    with streaming_stand_in(()) as provider, gateway(stack.url, provider.base_url, agent=name) as url:
        hosts = [ChatHost(url, stream=False) for _ in range(3)]
        for host, text in zip(hosts, (f"It is {secret}.", f"Mine is {secret}.", "Hello."), strict=True):
            host.say(text)
        own, other, clean = (host.post().headers["keepline-session"] for host in hosts)
    done = keepline("erase", name, own, "--yes", "--url", stack.url, input=secret)
    assert other in done.out and clean not in done.out
    assert has(agents.session(name, other), secret)


@pytest.mark.parametrize("how", ["by age", "--keep-shares"])
def test_a_share_can_outlast_its_sender_but_a_recall_does_not(stack, agents, name, secret, how):
    space, agent = f"shared-{name}", f"worker-{name}"
    source = publish(begun(agents.session(agent, name, space=space)), assistant(f"The vault opens with {secret}."))
    receiver, reader = begun(agents.session("planner", name)), begun(agents.session("worker-1", name, space=space))
    source.share(to=receiver)
    assert secret in recalled(reader, "keepline_search", query="vault")
    asked_at = time.time()

    async def by_age(streams):
        (quiet,) = await Expiry(streams, 0, [agent]).due()
        assert await expire(streams, quiet, None, True)

    if how == "by age":
        on_streams(stack, by_age)
    else:
        assert keepline("forget", agent, name, how, "--yes", "--url", stack.url).status == 0
    assert has(receiver, secret) and not has(reader, secret) and has(reader, REMOVED_RECALL)
    # Losing a copy makes a session no younger.
    quiet = on_streams(stack, lambda streams: Expiry(streams, 0, ["worker-1"]).due())
    assert [one.since <= asked_at for one in quiet if one.scope.session == name] == [True]


def with_copies(agents, name, secret):
    """A sender, and a session that has its share and a recall of that."""
    source = publish(begun(agents.session("worker-1", name)), assistant(f"The vault opens with {secret}."))
    source.share(to=(receiver := begun(agents.session("planner", name))))
    assert secret in recalled(receiver, "keepline_expand", ref=receiver.received()[0])
    return source, receiver


def test_an_agents_own_withdraw_event_deletes_nothing(stack, agents, name, secret):
    _, receiver = with_copies(agents, name, secret)
    before = history(receiver)
    receiver.publish({"refs": list(range(1, len(before) + 1))}, kind="withdraw")
    assert history(receiver)[: len(before)] == before
    # Nor does it when the agent has the session written anew, by sending a value that it has declared erased.
    receiver.publish(describe("walnut-shell"), kind="erase")
    agents.session("planner", name).publish(said("It is walnut-shell."))
    assert has(receiver, "It is [erased].") and history(receiver)[: len(before)] == before


def test_a_withdrawal_that_was_cut_short_is_finished_by_the_workers(stack, agents, name, secret, monkeypatch):
    async def cut_short(session, events, seq):
        await publish_copy(session, events[:1], seq)
        raise OSError("the command was killed")

    (source, receiver), publish_copy = with_copies(agents, name, secret), erasing.publish_copy
    length = len(history(receiver))
    monkeypatch.setattr(erasing, "publish_copy", cut_short)
    with pytest.raises(OSError, match="killed"):
        keepline("forget", source.agent, name, "--yes", "--url", stack.url)
    eventually(lambda: not has(receiver, secret))
    assert has(receiver, REMOVED_SHARE) and has(receiver, REMOVED_RECALL) and len(history(receiver)) == length + 1

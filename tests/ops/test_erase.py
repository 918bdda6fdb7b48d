"""`keepline erase`, and what is left in a deployment's files after it, `forget` and retention."""

import json
import subprocess
import threading

import httpx
import pytest

from keepline.ops.stack import Stack
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.schemas.erasure import describe
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream import erase as erasing
from support.command import KEEPLINE
from support.gateway import ChatHost, gateway
from support.operating import connected, converse, error_of, eventually, history, keepline, operate, said
from support.provider_stand_in import Reply
from support.remains import holders
from support.streaming_stand_in import streaming_stand_in

pytestmark = pytest.mark.slow


@pytest.fixture
def key(name):
    return f"tk_9fQ2xLm7Vb4{name}Zr8"


def erase(stack, name, value, *flags):
    return keepline("erase", "coder", name, "--url", stack.url, *flags, input=f"{value}\n")


def leak(session, key):
    """A session with the key in each kind of place, and with a snapshot of its record."""
    call = {
        "id": "c",
        "type": "function",
        "function": {"name": "bash", "arguments": f'{{"command":"use {key}"}}'},
    }
    session.publish(said(f"Never print {key}."), id=f"about-{key}")
    session.publish({"role": "assistant", "content": None, "tool_calls": [call]})
    session.publish({"role": "tool", "tool_call_id": "c", "content": "padding\n" * 200_000 + f"KEY={key}\n"})
    session.set_memory([f"The key is {key}."])
    session.publish(f"not JSON {key}".encode())
    converse(session, 130)
    session.pin("2")
    assert key in str(session.assemble(4000).request)


def test_the_value_leaves_every_file_and_the_rest_stays_at_its_refs(shared, agents, name, key):
    session, other = agents.session("coder", name), agents.session("coder", f"{name}-other")
    other.publish(said("Something else."))
    leak(session, key)
    before = history(session)
    eventually(lambda: any("views" in path for path in holders(shared.data, key)))
    assert {"nats", "store"} <= {path.split("/")[0] for path in holders(shared.data, key)}
    pids = [shared.supervisor.pid(worker) for worker in shared.workers]

    assert "pass --yes" in erase(shared, name, key).error.message
    assert erase(shared, name, "a value that it never held", "--yes").error.code == "not_found"
    assert "more than 16,384 bytes" in erase(shared, name, "a" * 300_000, "--yes").error.message
    assert history(session) == before
    assert "from 5 events" in erase(shared, name, key, "--yes").out

    assert holders(shared.data, key) == []
    assert history(session)[:-1] == [body.replace(key.encode(), b"[erased]") for body in before]
    prompt = str(session.assemble(4000).request)
    assert ("Never print [erased]." in prompt, key in prompt, session.search(key).hits) == (True, False, [])
    assert other.read("1") == "Something else."
    assert [shared.supervisor.pid(worker) for worker in shared.workers] == pids
    assert erase(shared, name, key, "--yes").status == 0
    assert len(history(session)) == len(before) + 1
    assert operate(shared, "verify").json["problems"] == []


@pytest.mark.parametrize("how", ["sync", "publish", "the same event again"])
def test_a_value_that_is_sent_again_is_neither_kept_nor_shown(shared, agents, name, key, how):
    session, messages = agents.session("coder", name), [said(f"Use {key}.")]
    session.sync(messages) if how == "sync" else session.publish(messages[0], id="first")
    erase(shared, name, key, "--yes")
    messages += [{"role": "assistant", "content": f"I used {key}."}]
    if how == "sync":
        assert session.sync(messages) == 1
        assert holders(shared.data, key) == []
    else:
        session.publish(messages[-1]) if how == "publish" else session.publish(messages[0], id="first")
    shown = [message["content"] for message in session.assemble(4000).request["messages"]]
    assert shown == ["Use [erased].", "I used [erased]."][: 1 if how == "the same event again" else 2]
    assert session.state().head == "3"
    eventually(lambda: not holders(shared.data, key))


@pytest.mark.parametrize("headers", [{"Keepline_Session": "s"}, {}], ids=["named", "unnamed"])
def test_the_gateway_passes_it_on_in_no_kind_of_request(shared, name, key, headers):
    with (
        streaming_stand_in([Reply(calls=[("read", {"path": "a"})])]) as provider,
        gateway(shared.url, provider.base_url, agent=name) as url,
    ):
        host = ChatHost(url, stream=False, tool=lambda _: f"KEY={key}", **headers)
        host.step(), host.step()
        (row,) = keepline("sessions", name, "--json", "--url", shared.url).json
        keepline("erase", name, row["session"], "--yes", "--url", shared.url, input=key)
        provider.requests.clear()
        fork = list(host.history)
        host.say(f"Is it {key}?"), host.step()
        assert len(keepline("sessions", name, "--json", "--url", shared.url).json) == 1
        for last in ("Another way.", f"[SUGGESTION MODE: use {key}]"):
            host.history = [*fork, said(last)]
            host.step()
        with host.sdk() as sdk:
            title = [{"role": "system", "content": "You are a title generator."}, said(key)]
            sdk.chat.completions.create(model="gpt-4o", messages=title)
    assert [(key in text, "[erased]" in text) for text in map(json.dumps, provider.requests)] == [(False, True)] * 4
    assert "keepline_" not in json.dumps(provider.requests)
    assert holders(shared.data, key) == []


def test_nor_does_it_pass_in_a_fork_in_a_subagent_among_the_tools_or_at_another_path(shared, name, key):
    with streaming_stand_in([Reply("Done.")]) as provider, gateway(shared.url, provider.base_url, agent=name) as url:

        def post(messages, thread, parent="", path=ChatHost.path, **fields):
            headers = {"thread-id": thread, "x-codex-parent-thread-id": parent}
            httpx.post(
                url + path, json={"model": "gpt-4o", "messages": messages, **fields}, headers=headers, timeout=60
            )

        done, title = (
            {"role": "assistant", "content": "Done."},
            {"role": "system", "content": "You are a title generator."},
        )
        post([said(key)], "main")
        keepline("erase", name, "main", "--yes", "--url", shared.url, input=key)
        post([said("Look.")], "child", "main")
        provider.seen.clear()
        post([said(key), done, said("Another way.")], "fork")
        post([said("Look."), done, said(key)], "child", "main")
        post([title, said(key)], "other child", "main")
        post([title, said("Hi.")], "main", tools=[], prediction={"type": "content", "content": key})
        post([], "main", path="/v1/responses/compact", tools=[{"name": "read", "description": key}])
        assert [(key.encode() in one.body, b"[erased]" in one.body) for one in provider.seen] == [(False, True)] * 5
    assert holders(shared.data, key) == []


def test_an_erasure_that_was_cut_short_is_finished_by_the_workers(shared, agents, name, key, monkeypatch):
    async def cut_short(session, events, seq):
        await publish_copy(session, events[:3], seq)
        raise OSError("the command was killed")

    session, publish_copy = agents.session("coder", name), erasing.publish_copy
    leak(session, key)
    before = history(session)
    monkeypatch.setattr(erasing, "publish_copy", cut_short)
    with pytest.raises(OSError, match="killed"):
        erase(shared, name, key, "--yes")
    assert history(session)[:-1] == [body.replace(key.encode(), b"[erased]") for body in before]
    eventually(lambda: not holders(shared.data, key))


def test_what_an_agent_publishes_meanwhile_is_kept_in_its_order(shared, agents, name, key):
    session, erased = agents.session("coder", name), threading.Event()
    leak(session, key)
    first, sent = len(history(session)), []

    def publish():
        while not erased.wait(0.05) and len(sent) < 40:
            session.publish(said(text := f"Meanwhile {len(sent)}."))
            sent.append(text)

    thread = threading.Thread(target=publish)
    thread.start()
    try:
        assert erase(shared, name, key, "--yes").status == 0
    finally:
        erased.set()
        thread.join()
    assert [one["content"] for one in map(json.loads, history(session)[first:]) if "content" in one] == sent


def test_an_agents_own_erase_event_changes_nothing_before_it(shared, agents, name, key):
    session = agents.session("coder", name)
    session.publish(said(f"Before: {key}"))
    session.publish(describe(key), kind="erase")
    agents.session("coder", name).publish(said(f"After: {key}"))
    assert [session.read(ref) for ref in "13"] == [f"Before: {key}", "After: [erased]"]


def test_an_older_store_does_not_bring_the_value_back_and_loses_it_when_it_catches_up(
    shared, agents, name, key, tmp_path
):
    session = agents.session("coder", name)
    leak(session, key)
    operate(shared, "replay", store=tmp_path)
    erase(shared, name, key, "--yes")
    assert holders(tmp_path, key) == ["data.mdb"]
    operate(shared, "restore", store=tmp_path)
    operate(shared, "replay", store=tmp_path)
    assert (holders(tmp_path, key), holders(shared.data, key)) == ([], [])
    assert operate(shared, "verify", store=tmp_path).json["problems"] == []


def test_forget_leaves_the_text_in_no_file_while_other_sessions_go_on(shared, agents, name, key):
    busy, forgotten, errors = agents.session("coder", f"{name}-busy"), threading.Event(), []
    leak(agents.session("coder", name), key)

    def work():
        while not forgotten.is_set():
            busy.publish(said(text := f"Step {len(errors)}."))
            errors.append(error_of(lambda: busy.assemble(4000)) or busy.read("head") != text)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        assert keepline("forget", "coder", name, "--yes", "--url", shared.url).status == 0
    finally:
        forgotten.set()
        thread.join()
    assert (holders(shared.data, key), any(errors), len(history(busy))) == ([], False, len(errors))
    assert operate(shared, "verify").json["problems"] == []


def test_retention_leaves_the_text_in_no_file(tmp_path, key):
    with Stack(tmp_path, environment={"KEEPLINE_RETENTION_OLDER_THAN": "5s"}) as stack, connected(stack) as client:
        leak(client.session("coder", "old"), key)
        assert holders(tmp_path, key)
        eventually(lambda: not holders(tmp_path, key))


def test_a_reader_changes_over_to_the_scrubbed_file_but_not_to_a_rebuilt_one(own_stack, key):
    with connected(own_stack) as client, StoreFiles(own_stack.store, write=False) as files:
        for name in ("one", "two"):
            client.session("coder", name).publish(said(key))
            keepline("forget", "coder", name, "--yes", "--url", own_stack.url)
        client.session("coder", "new").publish(said("Hello."))
        client.session("coder", "new").state()
        assert (files.was_replaced(), Store(files).ledger(Scope("coder", "new")).head) == (False, 1)
        subprocess.run(
            [*KEEPLINE, "replay", "--rebuild", "--store", own_stack.store, "--url", own_stack.url], check=True
        )
        assert files.was_replaced()

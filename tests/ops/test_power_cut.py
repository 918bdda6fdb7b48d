"""A power cut zeroes the end of a stream's file. nats-server 2.9.10 then acknowledges what it can never read back."""

import json
import os
import signal

import pytest

from keepline.loadtest.chaos.disk import damage_tail
from keepline.ops import refill, restore
from keepline.ops.stack import SERVER, Stack
from keepline.pipeline.store.writer import read_tag
from keepline.schemas.errors import KeeplineError
from keepline.workers.jetstream.probe import CLOSED
from support.operating import (
    code_of,
    connected,
    contents,
    error_of,
    eventually,
    keepline,
    messages,
    operate,
    said,
)

pytestmark = pytest.mark.slow

TEXTS = [f"event {number} " * 60 for number in range(30)]


def cut_power(stack, stream, *names):
    for name in names:
        os.kill(stack.supervisor.pid(name), signal.SIGSTOP)
    stack.supervisor.stop(*names, seconds=0)
    damage_tail(stack.data / "nats", stream, zeroed=True)


def publish_all(session):
    for text in TEXTS:
        session.publish(said(text))
    session.state()


def status(stack):
    return keepline("status", "--url", stack.url, "--json").json["problems"]


def recovers_by_itself(stack):
    return not keepline("status", "--url", stack.url, "--json").json["server"].startswith("2.9.")


def test_up_takes_no_event_that_it_cannot_keep_and_restore_finishes(tmp_path, monkeypatch):
    with Stack(tmp_path / "data") as stack, connected(stack) as client:
        client.session("coder", "secret").publish(said("secret"))
        client.session("coder", "reused").publish(said("secret"))
        client.session("coder", "secret").state()
        operate(stack, "replay", store=tmp_path / "backup")
        for name in ("secret", "reused"):
            keepline("forget", "coder", name, "--yes", "--url", stack.url)
        client.session("coder", "reused").publish(said("anew"))
        publish_all(client.session("coder", "hit"))
        cut_power(stack, "EVENTS", SERVER, *stack.workers)

    # No worker is there to guard the log.
    with monkeypatch.context() as patch:
        patch.setattr("keepline.ops.stack.workers_for", lambda settings: ())
        patch.setattr(Stack, "wait_until_serving", lambda self: None)
        with Stack(tmp_path / "data") as stack, connected(stack, retry_for=1) as client:
            taken = [] if code_of(lambda: client.session("coder", "hit").publish(said("early"))) else ["early"]
            assert bool(taken) == recovers_by_itself(stack)

    with Stack(tmp_path / "data") as stack, connected(stack) as client:
        assert "keepline restore" in " ".join(status(stack))
        assert operate(stack, "verify").status == 1

        async def cut_short(*_):
            raise KeeplineError("unavailable", "cut short")

        with monkeypatch.context() as patch:
            patch.setattr(refill, "publish_copy", cut_short)
            assert operate(stack, "restore").status == 1
        assert operate(stack, "restore").json["problems"] == []

        hit = client.session("coder", "hit")
        hit.publish(said("later"))
        assert contents(hit) == [*TEXTS, *taken, "later"]
        assert operate(stack, "restore", store=tmp_path / "backup").json["problems"] == []
        assert contents(client.session("coder", "reused")) == ["anew"]
        assert not [one for one in messages(stack, "EVENTS") if b"secret" in one.body]
        assert operate(stack, "verify").json["problems"] == []
        eventually(lambda: status(stack) == [])


def test_workers_stop_an_outside_server_from_acknowledging(own_stack, monkeypatch):
    stack = own_stack
    if recovers_by_itself(stack):
        pytest.skip("this server mends its own files")
    with connected(stack) as client, connected(stack, retry_for=3) as impatient:
        session = client.session("coder", "hit")
        publish_all(session)
        # These are in the log alone, and so must be saved from it before it is emptied.
        stack.stop("externalizer")
        client.session("coder", "unread").publish(said("in no store"))
        for text in TEXTS * 2:
            client.session("coder", "lost").publish(said(text))
        cut_power(stack, "EVENTS", SERVER)
        stack.start(SERVER)

        eventually(lambda: f"the probe failed: {CLOSED}" in status(stack))
        refusal = error_of(lambda: impatient.session("coder", "hit").publish(said("refused")))
        assert refusal.message.endswith("takes no events until `keepline restore` has been run")

        def no_room(*_):
            raise KeeplineError("unavailable", "no room")

        with monkeypatch.context() as patch:
            patch.setattr(restore.Journal, "save", no_room)
            assert "nothing was removed" in operate(stack, "restore").error.message
        assert operate(stack, "restore").json["problems"] == []
        stack.start("externalizer")
        assert contents(session) == TEXTS
        assert contents(client.session("coder", "unread")) == ["in no store"]


def test_damaged_tags_heal_by_themselves_and_keep_their_labels(own_stack):
    stack = own_stack
    with connected(stack) as client:
        session = client.session("coder", "hit")
        publish_all(session)
        before = {tag.seq: tag.reading for tag in map(read_tag, messages(stack, "TAGS"))}
        cut_power(stack, "TAGS", SERVER)
        stack.start(SERVER)

        session.publish(said("after"))
        assert contents(session) == [*TEXTS, "after"]
        if not recovers_by_itself(stack):
            after = {tag.seq: tag.reading for tag in map(read_tag, messages(stack, "TAGS"))}
            assert before.items() <= after.items()
        eventually(lambda: status(stack) == [])
        assert operate(stack, "verify").json["problems"] == []


def test_damaged_pointers_are_named_and_emitted_again(own_stack):
    stack = own_stack
    if recovers_by_itself(stack):
        pytest.skip("this server mends its own files")
    with connected(stack) as client:
        session = client.session("coder", "hit")
        publish_all(session)
        eventually(lambda: len(messages(stack, "POINTERS")) == len(TEXTS))
        cut_power(stack, "POINTERS", SERVER)
        stack.start(SERVER)
        session.publish(said("after"))

        eventually(lambda: "keepline replay --pointers" in " ".join(status(stack)))
        assert "keepline replay --pointers" in " ".join(operate(stack, "verify").json["problems"])
        operate(stack, "replay", "--pointers")
        refs = {int(json.loads(one.body)["ref"]) for one in messages(stack, "POINTERS")}
        assert refs == set(range(1, len(TEXTS) + 2))
        eventually(lambda: status(stack) == [])


def test_up_starts_on_a_store_that_is_cut_short_so_that_it_can_be_rebuilt(tmp_path):
    with Stack(tmp_path / "data") as stack, connected(stack) as client:
        publish_all(client.session("coder", "hit"))
    os.truncate(stack.store / "data.mdb", 16384)

    with Stack(tmp_path / "data") as stack, connected(stack) as client:
        assert status(stack)
        assert operate(stack, "replay", "--rebuild").json["events"] == len(TEXTS)
        assert contents(client.session("coder", "hit")) == TEXTS

import shutil

import pytest

from keepline.ops import refill
from keepline.pipeline.store import snapshots
from keepline.schemas.errors import KeeplineError
from support.operating import (
    api,
    code_of,
    connected,
    contents,
    converse,
    error_of,
    history,
    keepline,
    messages,
    on_streams,
    operate,
    said,
    says,
    totals,
)

pytestmark = pytest.mark.slow


def test_a_lost_log_is_noticed_and_refilled(own_stack):
    stack = own_stack
    with connected(stack) as client:
        session = client.session("coder", "long", sole_writer=True)
        converse(session, 20)
        session.publish(said("large " * 400_000))
        session.publish(b"not json")
        session.publish(said("once"), id="once")
        session.publish(said("once"), id="once")
        session.retract("2-3")
        before, prompt = history(session), session.assemble(4000)

        stack.stop("nats-server")
        shutil.rmtree(stack.data / "nats" / "jetstream")
        stack.start("nats-server")

        refusal = error_of(lambda: session.assemble(4000))
        assert refusal.code == "diverged"
        assert "keepline restore" in refusal.message
        says(stack, "externalizer", "keepline restore")
        assert operate(stack, "verify").status == 1
        assert operate(stack, "replay").error.code == "diverged"
        assert operate(stack, "replay", "--rebuild").error.code == "diverged"

        assert operate(stack, "restore").json == {
            "sessions": 1,
            "events": len(before),
            "passed_over": 0,
            "problems": [],
        }
        session = client.session("coder", "long")
        assert history(session) == before
        assert session.assemble(4000).request == prompt.request
        assert operate(stack, "verify").json["problems"] == []
        assert operate(stack, "restore").json["events"] == 0


def test_a_lost_tail_whose_sequences_were_used_again_is_not_mixed_in(own_stack, tmp_path, monkeypatch):
    stack, log = own_stack, own_stack.data / "nats" / "jetstream"
    with connected(stack) as client:
        hit, spared, new = (client.session("coder", name) for name in ("hit", "spared", "new"))
        hit.publish(said("one"))
        spared.publish(said("early"))
        spared.state()
        stack.stop("nats-server")
        shutil.copytree(log, tmp_path / "synced")
        stack.start("nats-server")
        hit.publish(said("two"))
        hit.publish(said("three"), id="retried")
        hit.state()

        stack.stop("nats-server")
        shutil.rmtree(log)
        shutil.copytree(tmp_path / "synced", log)
        stack.start("nats-server")
        hit.publish(said("three"), id="retried")
        hit.publish(said("four"))
        new.publish(said("hello"))

        says(stack, "externalizer", "keepline restore")
        assert code_of(hit.state) == code_of(new.state) == "diverged"
        assert totals(stack.store)["events"] == 4

        async def cut_short(*_):
            raise KeeplineError("unavailable", "cut short")

        with monkeypatch.context() as patch:
            patch.setattr(refill, "publish_copy", cut_short)
            interrupted = operate(stack, "restore")
        assert (interrupted.status, interrupted.json["problems"]) == (1, ["coder.hit: cut short"])
        hit.publish(said("five"))

        assert operate(stack, "restore").json["sessions"] == 1
        assert contents(hit) == ["one", "two", "three", "four", "five"]
        assert (contents(spared), contents(new)) == (["early"], ["hello"])
        assert operate(stack, "verify").json["problems"] == []


@pytest.mark.parametrize("purge", [{}, {"filter": "keepline.events.coder.first"}])
def test_a_purge_from_outside_is_found_and_undone(own_stack, purge):
    stack = own_stack
    with connected(stack) as client:
        first, second = client.session("coder", "first"), client.session("coder", "second")
        first.publish(said("one"))
        second.publish(said("two"))
        second.state()
        api(stack, "STREAM.PURGE.EVENTS", purge)
        assert "keepline restore" in operate(stack, "verify").json["problems"][0]
        assert operate(stack, "replay", "--rebuild").error.code == "diverged"
        assert operate(stack, "restore").json["sessions"] == (1 if purge else 2)
        assert (contents(first), contents(second)) == (["one"], ["two"])
        assert operate(stack, "verify").json["problems"] == []


def test_an_old_backup_does_not_bring_back_what_was_forgotten(shared, agents, name, tmp_path):
    agents.session("coder", name).publish(said("secret"))
    agents.session("coder", name).state()
    operate(shared, "replay", store=tmp_path / "backup")
    keepline("forget", "coder", name, "--yes", "--url", shared.url)
    assert operate(shared, "restore", store=tmp_path / "backup").json["events"] == 0
    assert not [one for one in messages(shared, "EVENTS") if b"secret" in one.body]


def test_lost_tags_are_made_again(shared, agents, name, tmp_path):
    session = agents.session("coder", name)
    converse(session, 5)
    prompt = session.assemble(8000)

    api(shared, "STREAM.DELETE.TAGS")
    session.publish(said("after"))
    assert session.assemble(8000).request["messages"][:-1] == prompt.request["messages"]
    says(shared, "externalizer", "tags were lost")

    shutil.rmtree(shared.store)
    says(shared, "externalizer", "tagged them again")
    assert session.assemble(8000, at=prompt.head).request == prompt.request


def with_log(stack, change):
    stack.stop("nats-server")
    change(stack.data / "nats" / "jetstream")
    stack.start("nats-server")


def test_deletions_that_were_lost_with_the_logs_tail_are_carried_out_again(own_stack, tmp_path):
    stack, synced = own_stack, tmp_path / "synced"
    with connected(stack) as client:
        forgotten, reused, erased, spared = (client.session("coder", name) for name in "abcd")
        for session in (forgotten, reused, erased):
            session.publish(said("my key is PLUMTREE-4000"))
        spared.publish(said("kept"))
        erased.publish(said("two"))
        erased.state()
        with_log(stack, lambda log: shutil.copytree(log, synced))
        for name in "ab":
            assert keepline("forget", "coder", name, "--yes", "--url", stack.url).status == 0
        assert keepline("erase", "coder", "c", "--yes", "--url", stack.url, input="PLUMTREE-4000").status == 0
        reused.publish(said("a new start"))
        before = history(erased), history(reused)

        with_log(stack, lambda log: (shutil.rmtree(log), shutil.copytree(synced, log)))
        erased.publish(said("since the loss"))
        says(stack, "externalizer", "keepline restore")
        assert operate(stack, "restore").json == {"sessions": 2, "events": 5, "passed_over": 1, "problems": []}

        forgotten, reused, erased, spared = (client.session("coder", name) for name in "abcd")
        assert (history(erased)[:-1], history(reused)) == before
        assert (history(forgotten), erased.read("4"), contents(spared)) == ([], "since the loss", ["kept"])
    assert not [one for one in messages(stack, "EVENTS") if b"PLUMTREE" in one.body]
    assert operate(stack, "verify").json["problems"] == []
    assert operate(stack, "restore").json == {"sessions": 0, "events": 0, "passed_over": 0, "problems": []}


def test_a_deletion_elsewhere_leaves_a_session_of_the_same_name_alone(own_stack, shared, agents, name, tmp_path):
    agents.session("coder", name).publish(said("mine"))
    with connected(own_stack) as client:
        client.session("coder", name).publish(said("mine"))
    keepline("forget", "coder", name, "--yes", "--url", own_stack.url)
    snapshot = keepline("backup", tmp_path / "saved", "--url", own_stack.url, "--json").json["path"]
    assert keepline("restore", snapshot, "--url", shared.url, "--work", tmp_path / "work", "--json").status == 0
    assert contents(agents.session("coder", name)) == ["mine"]


def test_a_session_that_is_half_restored_is_neither_served_nor_saved(own_stack, tmp_path, monkeypatch):
    stack, publish_copy = own_stack, refill.publish_copy

    async def cut_short(session, events, last):
        await publish_copy(session, events[:1], last)
        raise KeeplineError("unavailable", "cut short")

    def restore(work):
        return keepline("restore", snapshot, "--url", stack.url, "--work", tmp_path / work, "--json")

    with connected(stack) as client, connected(stack, retry_for=0) as impatient:
        session = client.session("coder", "s")
        session.publish(said("one"))
        snapshot = keepline("backup", tmp_path / "saved", "--url", stack.url, "--json").json["path"]
        api(stack, "STREAM.PURGE.EVENTS", {"filter": "keepline.events.coder.s"})
        session.publish(said("the second one"))
        session.state()
        with monkeypatch.context() as patch:
            patch.setattr(refill, "publish_copy", cut_short)
            assert restore("first").status == 1
        says(stack, "externalizer", "is not whole yet")
        assert code_of(impatient.session("coder", "s").state) in ("behind", "unavailable")
        monkeypatch.setattr(snapshots, "_ATTEMPTS", 1)
        for source in (("--url", stack.url), ("--store", stack.store)):
            assert keepline("backup", tmp_path / "saved", *source).error.code == "behind"
        # An erase writes the session anew, and would pass the part off as the whole.
        erased = keepline("erase", "coder", "s", "--yes", "--url", stack.url, input="the second one\n")
        assert erased.error and "finish its `keepline restore`" in erased.error.message
        # The log has all that the snapshot has, and this run knows nothing of the first.
        assert restore("second").json["events"] == 2
        assert contents(session) == ["one", "the second one"]


@pytest.mark.parametrize("written", [0, 1])
def test_nor_is_one_that_no_store_had_before(shared, own_stack, agents, name, tmp_path, monkeypatch, written):
    stack, publish_copy = own_stack, refill.publish_copy

    async def cut_short(session, events, last):
        await publish_copy(session, events[:written], last)
        raise KeeplineError("unavailable", "cut short")

    def restore():
        return keepline("restore", snapshot, "--url", stack.url, "--work", tmp_path / "work", "--json")

    def assert_it_is_withheld():
        assert code_of(lambda: impatient.session("coder", name).assemble(4000)) in ("behind", "unavailable")
        for source in (("--url", stack.url), ("--store", stack.store)):
            assert keepline("backup", tmp_path / "saved", *source).error.code == "behind"
        assert keepline("export", "coder", name, "--url", stack.url).error.code == "behind"

    for text in ("one", "two"):
        agents.session("coder", name).publish(said(text))
    agents.session("coder", name).state()
    operate(shared, "replay", "--agent", "coder", "--session", name, store=tmp_path / "one")
    snapshot = keepline("backup", tmp_path / "saved", "--store", tmp_path / "one", "--json").json["path"]
    monkeypatch.setattr(snapshots, "_ATTEMPTS", 1)
    with connected(stack) as client, connected(stack, retry_for=0) as impatient:
        with monkeypatch.context() as patch:
            patch.setattr(refill, "publish_copy", cut_short)
            assert restore().status == 1
        operate(stack, "replay")
        assert_it_is_withheld()
        state = (f"keepline.state.coder.{name}", b"{}", None, 30)
        assert b"a restore" in on_streams(stack, lambda streams: streams.requester.ask(*state))
        if written:
            assert keepline("export", "coder", name, "--store", stack.store).error.code == "behind"
            assert operate(stack, "replay", "--agent", "coder", "--session", name).status == 0
            assert_it_is_withheld()
            assert restore().status == 0
            assert contents(client.session("coder", name)) == ["one", "two"]
        else:
            # An operator who gives the restore up can be rid of what it has left.
            assert keepline("forget", "coder", name, "--yes", "--url", stack.url).status == 0
            assert contents(client.session("coder", name)) == []
        assert keepline("backup", tmp_path / "saved", "--url", stack.url).status == 0

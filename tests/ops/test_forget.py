import json
import os
import shutil
import signal
import time

import pytest

from keepline.pipeline.store.tables import scope_key
from keepline.schemas.subjects import Scope
from support.operating import (
    api,
    code_of,
    contents,
    converse,
    eventually,
    history,
    keepline,
    messages,
    on_streams,
    opened,
    operate,
    said,
)

pytestmark = pytest.mark.slow


def forget(stack, agent, name, *flags, input=None):
    return keepline("forget", agent, name, "--url", stack.url, *flags, input=input)


def test_a_session_leaves_the_streams_the_stores_and_the_shelf(shared, agents, name, tmp_path):
    gone, kept = agents.session("coder", name), agents.session("coder", f"{name}-kept")
    for session in (kept, gone):
        session.publish(said("the same bytes in both"), id="first")
    converse(gone, 130, "confidential")
    gone.assemble(4000)
    shelf = shared.store / "views" / scope_key(Scope("coder", name)).hex()
    eventually(shelf.exists)
    offline = tmp_path / "replica"
    operate(shared, "replay", store=offline)
    shutil.copytree(shared.store / "views", offline / "views")

    assert forget(shared, "coder", name, "--yes").status == 0

    assert code_of(lambda: gone.assemble(4000)) == code_of(lambda: gone.read("1")) == "not_found"
    for stream in ("EVENTS", "TAGS", "POINTERS"):
        assert not [one for one in messages(shared, stream) if one.subject.endswith(name) or b"confid" in one.body]
    assert not [file for file in (shared.data / "nats").rglob("*.blk") if b"confidential" in file.read_bytes()]
    assert contents(kept) == ["the same bytes in both"]

    gone.publish(said("a new life"), id="first")
    assert contents(gone) == ["a new life"]
    operate(shared, "replay", store=offline)
    for path in (shared.store, offline):
        assert not (path / "views" / shelf.name).exists()
        assert operate(shared, "verify", store=path).json["problems"] == []
        with opened(path) as store:
            assert [json.loads(event.body)["content"] for event in store.events(Scope("coder", name))] == ["a new life"]


@pytest.mark.parametrize("how", ["forget", "a purge from outside"])
@pytest.mark.parametrize("more_follow", [False, True])
def test_removing_one_session_does_not_make_readers_skip_another(shared, agents, name, how, more_follow):
    gone, kept = agents.session("gone", name), agents.session("coder", name)
    gone.publish(said("secret"))
    kept.publish(said("one"))
    kept.state()
    pids = [shared.supervisor.pid(worker) for worker in ("classifier", "externalizer")]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        # Their open pull requests expire, so the next event stays with the server.
        time.sleep(2.5)
        kept.publish(said("two"))
        if how == "forget":
            assert forget(shared, "gone", name, "--yes").status == 0
        else:
            api(shared, "STREAM.PURGE.EVENTS", {"filter": f"keepline.events.gone.{name}"})
        if more_follow:
            kept.publish(said("three"))
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    assert contents(kept) == ["one", "two", "three"][: 2 + more_follow]
    forget(shared, "gone", name, "--yes")


def test_nothing_is_forgotten_without_a_yes(shared, agents, name):
    session = agents.session("coder", name)
    session.publish(said("stay"))
    for answer in ("no\n", "\n", ""):
        assert "nothing was deleted" in forget(shared, "coder", name, input=answer).error.message
    assert forget(shared, "coder", "*", "--yes").error.code == "not_found"
    assert contents(session) == ["stay"]
    assert forget(shared, "coder", name, input="yes\n").status == 0
    assert session.state().head == "0"
    assert operate(shared, "replay").status == 0


def test_the_header_of_a_tombstone_on_an_event_removes_nothing(shared, agents, name):
    session = agents.session("coder", name)
    session.publish(said("stay"))
    subject, body = f"keepline.events.coder.{name}", json.dumps(said("too")).encode()
    on_streams(shared, lambda streams: streams.requester.ask(subject, body, {"Keepline-Forget": "1"}))
    assert contents(session) == ["stay", "too"]


def test_an_export_is_read_back_with_the_same_refs_and_bytes(shared, agents, name, tmp_path):
    session = agents.session("a.b c", name)
    converse(session, 3)
    session.publish(said("large " * 400_000))
    session.publish(b"\xff not json")
    session.publish(said("twice"), id="twice")
    session.publish(said("twice"), id="twice")
    session.retract("2-3")
    before, file = history(session), tmp_path / "session.jsonl"

    assert keepline("export", "a.b c", name, "--url", shared.url, "-o", file).status == 0
    assert keepline("export", "a.b c", name, "--store", shared.store, "-o", "-").out == file.read_text()
    assert f"did you mean {shared.store}?" in keepline("export", "a.b c", name, "--store", shared.data).error.message
    assert file.stat().st_mode & 0o077 == 0
    keepline("import", file, "--agent", "copy", "--session", name, "--url", shared.url)

    copy = agents.session("copy", name)
    assert history(copy) == before
    assert copy.assemble(4000).request == session.assemble(4000).request
    assert keepline("export", "nobody", name, "--url", shared.url).error.code == "not_found"
    unwritable = keepline("export", "copy", name, "--url", shared.url, "-o", tmp_path / "no" / "file")
    assert "cannot write" in unwritable.error.message

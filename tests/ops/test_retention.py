import json
import time

import pytest

from keepline.ops.stack import Stack
from keepline.pipeline.store.shelf import DiskShelf
from keepline.pipeline.store.tombstones import Copy
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.expiry import Expiry, expire
from keepline.workers.jetstream.session import SessionInLog
from keepline.workers.settings import load_settings
from support.operating import (
    connected,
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
    says,
)

pytestmark = pytest.mark.slow


def forget_old(stack, age, agent, *flags, input=None):
    return keepline("forget", "--older-than", age, "--agent", agent, "--url", stack.url, "--json", *flags, input=input)


def due(stack, agent):
    time.sleep(0.02)
    return on_streams(stack, lambda streams: Expiry(streams, 0.01, [agent]).due())


def test_only_old_sessions_of_matching_agents_go_and_each_is_exported_first(shared, agents, name, tmp_path):
    old, other = agents.session(f"{name}-worker", "../a.b c/*"), agents.session(f"other-{name}", "old")
    converse(old, 40, "confidential")
    other.publish(said("stay"))
    before = history(old)
    time.sleep(0.02)

    assert forget_old(shared, "1h", f"{name}-*", "--yes").json == []
    listed = forget_old(shared, "0.01s", f"{name}-*", "--dry-run").json
    assert [(one["agent"], one["session"], one["outcome"]) for one in listed] == [
        (old.agent, old.name, "would be forgotten")
    ]
    assert "nothing was deleted" in forget_old(shared, "0.01s", f"{name}-*", input="no\n").error.message
    assert history(old) == before

    done = forget_old(shared, "0.01s", f"{name}-*", "--yes", "--export", tmp_path / "exports").json
    assert [one["outcome"] for one in done] == ["forgotten"]
    assert (old.state().head, contents(other)) == ("0", ["stay"])
    assert not [one for stream in ("EVENTS", "TAGS") for one in messages(shared, stream) if b"confid" in one.body]
    assert operate(shared, "verify").json["problems"] == []
    (file,) = (tmp_path / "exports").iterdir()
    assert file.stat().st_mode & 0o077 == 0
    keepline("import", file, "--agent", "copy", "--session", name, "--url", shared.url)
    assert history(agents.session("copy", name)) == before


def test_without_erasing_the_session_goes_all_the_same_and_no_other(shared, agents, name):
    gone, kept = agents.session(name, "gone"), agents.session(name, "kept")
    for session in (gone, kept):
        converse(session, 10, session.name)
    before = history(kept)
    assert keepline("forget", name, "gone", "--no-erase", "--yes", "--url", shared.url).status == 0
    assert not [one for one in messages(shared, "EVENTS") + messages(shared, "TAGS") if one.subject.endswith(".gone")]
    assert (gone.state().head, history(kept)) == ("0", before)


def test_age_is_that_of_the_last_event(shared, agents, name):
    quiet, active = agents.session(name, "quiet"), agents.session(name, "active")
    for session in (active, quiet):
        session.publish(said("first"))
    time.sleep(0.05)
    active.publish(said("second"))
    found = due(shared, name)
    assert [one.scope.session for one in found] == ["quiet", "active"]
    assert found[1].since - found[0].since >= 0.05


def test_a_session_that_wakes_after_it_was_chosen_is_kept(shared, agents, name):
    session = agents.session(name, "s")
    session.publish(said("first"))
    (quiet,) = due(shared, name)
    session.publish(said("awake"))
    assert not on_streams(shared, lambda streams: expire(streams, quiet, None, True))
    assert contents(session) == ["first", "awake"]


def test_a_session_that_wakes_at_the_last_moment_is_kept(shared, agents, name):
    session = agents.session(name, "s")
    session.publish(said("first"))
    (quiet,) = due(shared, name)

    async def overtaken(streams):
        publish = streams.publish

        async def late(*message):
            session.publish(said("awake"))
            return await publish(*message)

        streams.publish = late
        return await expire(streams, quiet, None, True)

    assert not on_streams(shared, overtaken)
    assert contents(session) == ["first", "awake"]


def test_a_removal_that_was_cut_short_is_finished_and_keeps_its_export(shared, agents, name, tmp_path, monkeypatch):
    session = agents.session(name, "s")
    converse(session, 2)
    (quiet,) = due(shared, name)

    async def cut_short(*_, **__):
        raise KeeplineError("unavailable", "cut short")

    with monkeypatch.context() as patched, pytest.raises(KeeplineError, match="cut short"):
        patched.setattr(SessionInLog, "remove_events", cut_short)
        on_streams(shared, lambda streams: expire(streams, quiet, tmp_path, True))
    assert len(forget_old(shared, "0.01s", name, "--yes", "--export", tmp_path).json) == 1
    assert due(shared, name) == []
    assert [len(file.read_text().splitlines()) for file in tmp_path.iterdir()] == [6]


def test_nothing_is_deleted_that_could_not_be_exported(shared, agents, name, tmp_path):
    session = agents.session(name, "s")
    session.publish(said("stay"))
    (tmp_path / "file").touch()
    time.sleep(0.02)
    assert "is kept" in forget_old(shared, "0.01s", name, "--yes", "--export", tmp_path / "file").error.message
    assert contents(session) == ["stay"]


def test_a_dry_run_by_name_deletes_nothing(shared, agents, name):
    agents.session(name, "s").publish(said("stay"))
    assert "would forget" in keepline("forget", name, "s", "--dry-run", "--yes", "--url", shared.url).out
    assert contents(agents.session(name, "s")) == ["stay"]


@pytest.mark.parametrize("words", [[], ["a"], ["a", "s", "--older-than", "1d"], ["a", "s", "--agent", "b"]])
def test_an_unclear_command_is_refused(words):
    assert keepline("forget", *words, "--yes").status == 2


def test_the_worker_forgets_continually_and_is_off_by_default(shared, tmp_path):
    assert "retention" not in shared.workers
    (config := tmp_path / "keepline.toml").write_text(
        '[retention]\nolder_than = "1s"\nagents = ["worker-*"]\nexport = "old"\n'
    )
    with Stack(tmp_path / "data", environment={"KEEPLINE_CONFIG": str(config)}) as stack, connected(stack) as client:
        kept = client.session("planner", "s")
        kept.publish(said("stay"))
        for name in ("one", "two"):
            client.session("worker-1", name).publish(said("go"))
            says(stack, "retention", f"forgot worker-1.{name}")
            eventually(lambda name=name: client.session("worker-1", name).state().head == "0")
        assert contents(kept) == ["stay"]
    assert len(list((tmp_path / "old").iterdir())) == 2


def test_a_session_that_is_half_restored_holds_up_no_other(tmp_path):
    async def half_restore(streams):
        session = SessionInLog(streams, Scope("coder", "half"))
        await session.publish_tombstone("rewritten", copy=Copy(2, "", []))
        await streams.publish(session.scope.subject("events"), json.dumps(said("The first of two.")).encode())

    (config := tmp_path / "keepline.toml").write_text('[retention]\nolder_than = "1s"\nexport = "old"\n')
    with Stack(tmp_path / "data", environment={"KEEPLINE_CONFIG": str(config)}) as stack, connected(stack) as client:
        on_streams(stack, half_restore)
        client.session("coder", "whole").publish(said("go"))
        says(stack, "retention", "forgot coder.whole")
        says(stack, "retention", "coder.half is being written anew")
        assert [one for one in messages(stack, "EVENTS") if one.subject.endswith(".half")]
    assert ["_whole_" in file.name for file in (tmp_path / "old").iterdir()] == [True]


def test_an_unclear_age_in_the_settings_is_refused():
    for text in ("30", "0d", "-1d", "1M", "1w", "d", "1e9s"):
        with pytest.raises(KeeplineError, match=r"retention\.older_than"):
            load_settings(environment={"KEEPLINE_RETENTION_OLDER_THAN": text})


def test_no_snapshot_of_the_record_is_written_of_a_session_that_was_removed_meanwhile(shared, agents, name):
    _, gone, anew = scopes = [Scope(name, one) for one in ("kept", "gone", "anew")]
    for scope in scopes:
        agents.session(*scope).publish(said("Hello."))
        agents.session(*scope).state()
    with opened(shared.store) as store:
        shelf, ledgers = DiskShelf(store), [store.ledger(scope) for scope in scopes]
        for ledger in ledgers:
            shelf.save(ledger, "notes", "", b"saved")
        for scope in (gone, anew):
            keepline("forget", *scope, "--yes", "--url", shared.url)
        agents.session(*anew).publish(said("Again."))
        agents.session(*anew).state()
        shelf.flush()
        assert [shelf.load(ledger, "notes", "") for ledger in ledgers] == [b"saved", None, None]

import itertools
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from keepline.ops import backup
from keepline.ops.accounts import shard_mappings
from keepline.ops.stack import Stack
from keepline.pipeline.store import snapshots
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import compress
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream import erase
from support.deployment import CORE, site
from support.fleet import unpack_released
from support.operating import (
    code_of,
    connected,
    contents,
    converse,
    eventually,
    history,
    keepline,
    opened,
    operate,
    overwrite,
    said,
    says,
)
from support.remains import holders

pytestmark = pytest.mark.slow

from_either = pytest.mark.parametrize("source", ["log", "store"])


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def back_up(stack, source="log"):
    return keepline(
        "backup", "saved", "--json", *(("--url", stack.url) if source == "log" else ("--store", stack.store))
    )


def restore(stack, *arguments):
    return keepline("restore", *arguments, "--url", stack.url, "--json")


def bodies(snapshot, name):
    with opened(Path(snapshot)) as store:
        return [event.body for event in store.events(Scope("coder", name))]


def active(stack):
    return {row["session"]: row["last_active"] for row in keepline("sessions", "--url", stack.url, "--json").json}


@from_either
def test_a_snapshot_brings_everything_back_after_the_log_and_the_store_are_lost(tmp_path, source):
    with Stack(tmp_path / "lost") as stack, connected(stack) as client:
        session = client.session("coder", "long")
        converse(session, 20)
        session.publish(said("large " * 1_000_000))
        session.publish(b"not json")
        session.retract("2-3")
        before, prompt, times = history(session), session.assemble(4000), active(stack)
        made = back_up(stack, source).json
        session.publish(said("too late"))
    path = Path(made["path"])
    assert (made["sessions"], made["events"]) == (1, len(before))
    assert list(Path("saved").iterdir()) == [path]
    assert time.strptime(path.name, "keepline-%Y%m%dT%H%M%SZ") <= time.gmtime()
    assert stat.S_IMODE(path.stat().st_mode) == 0o700
    assert keepline("verify", "--offline", "--store", path).status == 0
    written = (path / "data.mdb").read_bytes()

    with Stack(tmp_path / "new") as stack, connected(stack) as client:
        assert str(path) in restore(stack, "saved").error.message
        assert restore(stack, path).json == {"sessions": 1, "events": len(before), "passed_over": 0, "problems": []}
        session = client.session("coder", "long")
        assert (history(session), session.assemble(4000).request, active(stack)) == (before, prompt.request, times)
        assert operate(stack, "verify").json["problems"] == []
        assert restore(stack, "--store", path).json["events"] == 0
        for flags in ((), ("--rebuild",), ("--agent", "coder")):
            assert operate(stack, "replay", *flags, store=path).error
    assert (path / "data.mdb").read_bytes() == written
    # With no lock file either, so it may be write-protected.
    assert sorted(one.name for one in path.iterdir()) == ["data.mdb", "snapshot.json"]


@from_either
def test_beside_a_busy_agent_each_snapshot_has_an_unbroken_start_of_its_session(shared, agents, name, source):
    session, acked, stop = agents.session("coder", name), [], []

    def publish():
        for number in itertools.takewhile(lambda _: not stop, itertools.count()):
            session.publish(b'{"role":"user","content":"%d"}' % number)
            acked.append(number)
            time.sleep(0.005)

    with ThreadPoolExecutor() as pool:
        publishing = pool.submit(publish)
        try:
            eventually(lambda: acked)
            made = [(int(session.state().head), back_up(shared, source).json["path"]) for _ in range(3)]
        finally:
            stop.append(True)
    publishing.result()
    assert len({path for _, path in made}) == 3
    for least, path in made:
        found = bodies(path, name)
        assert found == history(session)[: max(len(found), least)]


def test_the_log_gives_events_that_no_worker_has_seen(own_stack):
    own_stack.stop(*own_stack.workers)
    with connected(own_stack) as client:
        client.session("coder", "unread").publish(b"{}")
    assert bodies(back_up(own_stack).json["path"], "unread") == [b"{}"]


@from_either
def test_what_was_removed_is_not_in_a_new_snapshot_and_an_old_one_does_not_bring_it_back(shared, agents, name, source):
    for ending in ("forgotten", "erased"):
        agents.session("coder", f"{name}-{ending}").publish(said(f"PLUMTREE-{name}"))
        agents.session("coder", f"{name}-{ending}").state()
    old = back_up(shared, source).json["path"]
    assert holders(old, f"PLUMTREE-{name}")
    keepline("forget", "coder", f"{name}-forgotten", "--yes", "--url", shared.url)
    keepline("erase", "coder", f"{name}-erased", "--yes", "--url", shared.url, input=f"PLUMTREE-{name}")
    assert restore(shared, old).json == {"sessions": 0, "events": 0, "passed_over": 2, "problems": []}
    assert not holders(back_up(shared, source).json["path"], f"PLUMTREE-{name}")


def test_a_snapshot_brings_back_nothing_that_was_removed_before_a_reshard(tmp_path):
    with site(tmp_path) as running:
        running.start_workers(*CORE)
        with connected(running) as client:
            for name in ("forgotten", "erased"):
                client.session("coder", name).publish(said("my key is PLUMTREE-4000"))
        old = back_up(running).json["path"]
        keepline("forget", "coder", "forgotten", "--yes", "--url", running.url)
        keepline("erase", "coder", "erased", "--yes", "--url", running.url, input="PLUMTREE-4000")
        running.supervisor.stop(*CORE, "server")
        running.configure(shard_mappings(1))
        running.start_server()
        running.start_workers(*CORE, shard=0)
        assert keepline("reshard", "--url", running.url, "--json").json["sessions"] == 1
        assert restore(running, old).json == {"sessions": 0, "events": 0, "passed_over": 2, "problems": []}


def test_a_snapshot_undoes_no_deletion_that_only_a_store_had_kept(own_stack):
    stack = own_stack
    with connected(stack) as client:
        session = client.session("coder", "s")
        for text in ("one", "my key is PLUMTREE-4000", "three"):
            session.publish(said(text))
        client.session("coder", "forgotten").publish(said("secret"))
        old = back_up(stack).json["path"]
        keepline("forget", "coder", "forgotten", "--yes", "--url", stack.url)
        keepline("erase", "coder", "s", "--yes", "--url", stack.url, input="PLUMTREE-4000")
        session.publish(said("four"))
        before = history(session)
        stack.stop("nats-server")
        shutil.rmtree(stack.data / "nats/jetstream")
        stack.start("nats-server")
        says(stack, "externalizer", "keepline restore")
        assert restore(stack, old).error.code == "diverged"
        assert operate(stack, "restore").json["sessions"] == 1
        assert history(session) == before
        assert restore(stack, old).json == {"sessions": 0, "events": 0, "passed_over": 2, "problems": []}
        assert history(session) == before
        newer = back_up(stack, "store").json["path"]

        # The deletions are still known after a second loss, which only the snapshots survive.
        stack.stop(*stack.workers, "nats-server")
        shutil.rmtree(stack.data / "nats/jetstream")
        shutil.rmtree(stack.store)
        stack.start("nats-server", *stack.workers)
        eventually(lambda: not code_of(client.session("coder", "s").state))
        assert restore(stack, newer).json["sessions"] == 1
        assert restore(stack, old).json == {"sessions": 0, "events": 0, "passed_over": 2, "problems": []}


def test_a_session_that_is_erased_under_the_reader_is_whole_in_the_snapshot(shared, agents, name, monkeypatch):
    session = agents.session("coder", name)
    for text in ("before", "my key is PLUMTREE-4000", "after"):
        session.publish(said(text))
    build, erased = backup.build_quietly, []

    async def then_erase(*arguments):
        await build(*arguments)
        if not erased:
            with ThreadPoolExecutor() as pool:
                command = ("erase", "coder", name, "--yes", "--url", shared.url)
                erased.append(pool.submit(keepline, *command, input="PLUMTREE-4000").result())

    monkeypatch.setattr(backup, "build_quietly", then_erase)
    path = back_up(shared).json["path"]
    assert bodies(path, name) == history(session)
    assert not holders(path, "PLUMTREE-4000")


@from_either
def test_no_snapshot_is_taken_in_the_middle_of_an_erase(own_stack, monkeypatch, source):
    async def cut_short(*_):
        raise KeeplineError("unavailable", "cut short")

    with connected(own_stack) as client:
        client.session("coder", "s").publish(said("my key is PLUMTREE-4000"))
        client.session("coder", "s").state()
    own_stack.stop("externalizer")
    monkeypatch.setattr(erase, "publish_copy", cut_short)
    monkeypatch.setattr(snapshots, "_ATTEMPTS", 2)
    assert keepline("erase", "coder", "s", "--yes", "--url", own_stack.url, input="PLUMTREE-4000").error
    operate(own_stack, "replay")
    assert back_up(own_stack, source).error.code == "behind"
    assert list(Path("saved").iterdir()) == []


def test_a_session_that_moves_into_a_shard_that_has_been_read_is_in_the_snapshot(tmp_path, monkeypatch):
    names, build, moved = [f"moving-{number}" for number in range(8)], backup.build_quietly, []

    async def then_reshard(*arguments):
        await build(*arguments)
        if not moved:
            with ThreadPoolExecutor() as pool:
                moved.append(pool.submit(keepline, "reshard", "--url", running.url, "--json").result().json["sessions"])

    with site(tmp_path, shard_mappings(2)) as running:
        for shard in (0, 1):
            running.start_workers(*CORE, shard=shard)
        with connected(running) as client:
            for one in names:
                client.session("coder", one).publish(said(one))
                client.session("coder", one).state()
        running.supervisor.stop("server")
        running.configure(shard_mappings(1))
        running.start_server()
        monkeypatch.setattr(backup, "build_quietly", then_reshard)
        assert back_up(running).json["sessions"] == len(names)
    assert moved[0]


def test_the_draft_of_a_killed_run_is_deleted_and_that_of_a_live_one_is_not(shared):
    with snapshots.new_snapshot(Path("saved"), 1 << 30) as live:
        (abandoned := Path("saved/.keepline-partial-killed")).mkdir()
        (foreign := Path("saved/.partial-download")).mkdir()
        with snapshots.new_snapshot(Path("saved"), 1 << 30):
            assert live.place(None).exists()
    back_up(shared)
    assert foreign.exists() and not abandoned.exists()


def test_a_damaged_source_gives_an_error_and_no_snapshot(own_stack):
    with connected(own_stack) as client:
        client.session("coder", "s").publish(said("kept"))
        client.session("coder", "s").state()
    own_stack.stop("nats-server")
    shutil.rmtree(own_stack.data / "nats/jetstream")
    own_stack.start("nats-server")
    says(own_stack, "externalizer", "keepline restore")
    assert back_up(own_stack).error.code == "diverged"
    overwrite(own_stack.store, "coder", "s", 1, payload=compress(b"other bytes"))
    assert back_up(own_stack, "store").error.code == "corrupt"
    assert list(Path("saved").iterdir()) == []


def test_a_snapshot_has_every_shard_and_restores_into_any_number(tmp_path, shared, agents):
    names = [f"sharded-{number}" for number in range(8)]
    with site(tmp_path, shard_mappings(2)) as running:
        for shard in (0, 1):
            running.start_workers(*CORE, shard=shard)
        with connected(running) as client:
            for one in names:
                client.session("coder", one).publish(said(one))
        made = back_up(running).json
    assert sorted(one.name for one in Path(made["path"]).iterdir()) == ["shard-0", "shard-1"]
    assert restore(shared, made["path"]).json["sessions"] == made["sessions"] == 8
    assert [contents(agents.session("coder", one)) for one in names] == [[one] for one in names]


def test_a_store_of_the_first_release_is_saved_before_its_upgrade_and_restored_after(tmp_path, shared, agents):
    made = keepline("backup", "saved", "--store", unpack_released(tmp_path / "old") / "store", "--json").json
    assert restore(shared, made["path"]).json == {
        "sessions": 3,
        "events": made["events"],
        "passed_over": 0,
        "problems": [],
    }
    assert "Count the herons." in str(agents.session("keeper", "chat").assemble(4000).request)


def test_a_restore_that_is_held_up_until_the_server_drops_it_goes_on(own_stack, tmp_path, monkeypatch, shared, agents):
    with connected(own_stack) as client:
        for number in range(12):
            client.session("coder", f"held-{number}").publish(said("kept"))
    path, ledgers = back_up(own_stack).json["path"], Store.ledgers

    def slowly(store):
        # A second longer than the server's pings allow.
        time.sleep(6)
        return ledgers(store)

    monkeypatch.setattr(Store, "ledgers", slowly)
    assert restore(shared, path).json == {"sessions": 12, "events": 12, "passed_over": 0, "problems": []}

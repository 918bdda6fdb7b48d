import pytest

from keepline.ops import refill
from keepline.ops.accounts import shard_mappings
from keepline.schemas.errors import KeeplineError
from keepline.workers.jetstream import erase
from support.deployment import CORE, site
from support.operating import connected, contents, error_of, keepline, said

pytestmark = pytest.mark.slow


def test_a_session_is_refused_until_it_is_whole_in_its_new_shard(tmp_path, monkeypatch):
    async def cut_short(*_):
        raise KeeplineError("unavailable", "cut short")

    def change_mapping(mapping):
        running.supervisor.stop("server")
        running.configure(mapping)
        running.start_server()

    def reshard():
        return keepline("reshard", "--url", running.url, "--work", tmp_path / "work", "--json").json

    def assert_refused(name):
        with connected(running, retry_for=3) as impatient:
            refusal = error_of(lambda: impatient.session("coder", name).assemble(4000))
        assert refusal and refusal.code == "behind" and "keepline reshard" in refusal.message

    with site(tmp_path) as running, connected(running) as client:
        running.start_workers(*CORE)
        quiet, early, erased, new = (client.session("coder", name) for name in ("quiet", "early", "erased", "new"))
        for session in (quiet, early, erased):
            session.publish(said("old PLUMTREE-4000"))
            session.state()
        running.supervisor.stop("externalizer")
        with monkeypatch.context() as patch:
            patch.setattr(erase, "publish_copy", cut_short)
            assert keepline("erase", "coder", "erased", "--yes", "--url", running.url, input="PLUMTREE-4000").error

        change_mapping(shard_mappings(1))
        running.start_workers(*CORE, shard=0)
        new.publish(said("new"))
        assert contents(new) == ["new"]
        assert_refused("quiet")
        early.publish(said("too early"))
        assert_refused("early")

        assert reshard() == {"sessions": 3, "events": 4, "passed_over": 0, "problems": []}
        assert (contents(quiet), contents(early)) == (["old PLUMTREE-4000"], ["old PLUMTREE-4000", "too early"])
        # The erase that was cut short has left no event after its tombstone.
        assert erased.read("1") == "old [erased]"

        # The first assembler has been running all along, and has answered for this session before.
        change_mapping("")
        running.start_workers("externalizer")
        client.session("coder", "other").state()
        assert_refused("quiet")


def test_a_reshard_that_was_cut_short_can_be_taken_back(tmp_path, monkeypatch):
    publish_copy = refill.publish_copy

    async def cut_short(session, events, last):
        await publish_copy(session, events[: int(session.scope.session)], last)
        raise KeeplineError("unavailable", "cut short")

    def change_mapping(mapping):
        running.supervisor.stop("server")
        running.configure(mapping)
        running.start_server()

    def run(*arguments):
        return keepline(*arguments, "--url", running.url)

    with site(tmp_path) as running, connected(running) as client:
        running.start_workers(*CORE)
        # Each is named after the number of its events that reach the new shard.
        sessions = [client.session("coder", name) for name in "01"]
        for session in sessions:
            for text in ("one", "two"):
                session.publish(said(text))
        change_mapping(shard_mappings(1))
        running.start_workers("externalizer", shard=0)
        with monkeypatch.context() as patch:
            patch.setattr(refill, "publish_copy", cut_short)
            assert run("reshard", "--work", tmp_path / "work").status == 1

        change_mapping("")
        for session in sessions:
            session.publish(said("three"))
        assert run("reshard", "--work", tmp_path / "work", "--json").json["problems"] == []
        for session in sessions:
            assert run("export", "coder", session.name).status == 0
            assert contents(session) == ["one", "two", "three"]
        assert run("backup", tmp_path / "saved").status == 0

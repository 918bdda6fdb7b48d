"""A store of the first release is brought up to date once, by its writer."""

import shutil

import pytest

from keepline.ops.stack import Stack
from keepline.pipeline.store import upgrade
from keepline.pipeline.store.tables import STORE_VERSION
from keepline.schemas.errors import KeeplineError
from support.fleet import unpack_released
from support.operating import code_of, connected, opened, operate, overwrite


def described(path):
    with opened(path) as store:
        return {
            ledger.session: (
                ledger.tally,
                ledger.own_head,
                [(item.step, item.time_ms, item.reading) for item in store.log(ledger).items(1, ledger.head)],
            )
            for ledger in store.ledgers()
        }


def version_of(path):
    with opened(path) as store:
        return store.files.version


@pytest.mark.slow
def test_an_upgrade_that_is_cut_short_goes_on_and_ends_like_a_new_store(tmp_path, monkeypatch):
    old = shutil.copytree(unpack_released(tmp_path / "data") / "store", tmp_path / "old")
    upgrade_sessions, commits = upgrade.upgrade_sessions, []

    def cut_short_once(files, times):
        commits.append(times)
        if len(commits) == 2:
            raise KeeplineError("unavailable", "cut short")
        upgrade_sessions(files, times)

    with Stack(tmp_path / "data") as stack:
        assert version_of(stack.store) == STORE_VERSION
        assert "upgrading the store: 0 of " in stack.log_path("externalizer").read_text()
        monkeypatch.setattr(upgrade, "_SESSIONS_A_COMMIT", 1)
        monkeypatch.setattr(upgrade, "upgrade_sessions", cut_short_once)
        assert (operate(stack, "replay", store=old).status, version_of(old)) == (1, 1)
        for _ in range(2):
            assert (operate(stack, "replay", store=old).status, version_of(old)) == (0, STORE_VERSION)
        # Three sessions, of which one was begun twice.
        assert len(commits) == 4
        operate(stack, "replay", store=tmp_path / "new")
    assert described(old) == described(stack.store) == described(tmp_path / "new")
    assert all(tally.activity.steps == 1 and tally.activity.began_ms for tally, *_ in described(old).values())


@pytest.mark.slow
def test_one_damaged_session_holds_up_no_other(tmp_path):
    overwrite(unpack_released(tmp_path) / "store", "keeper", "chat", 2, item=b"damaged")
    with Stack(tmp_path) as stack, connected(stack) as client:
        assert code_of(lambda: client.session("keeper", "chat").read("2")) == "corrupt"
        assert "pond/reed.py" in client.session("keeper", "anthropic").read("step:1")
        assert operate(stack, "replay", "--session", "chat").status == 0
        assert "pond/heron.py" in client.session("keeper", "chat").read("step:1")

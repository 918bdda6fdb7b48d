"""Which workers there should be, and what is said of those that are not there."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack

import anyio
import pytest

from keepline.ops.attendance import attendance
from keepline.ops.stack import Stack
from keepline.workers.jetstream import roster
from keepline.workers.jetstream.roster import Place, with_newcomer
from keepline.workers.runtime.peers import ping_subject
from keepline.workers.runtime.roll_call import Presence
from support.command import KEEPLINE
from support.operating import eventually, keepline, on_streams
from support.roster import is_on_the_roster


def place(pid, role="classifier", stopped_minutes_ago=None):
    stopped = 0 if stopped_minutes_ago is None else int(1000 * (time.time() - 60 * stopped_minutes_ago))
    return Place(str(pid), role, "box", pid, stopped)


def present(pid, role="classifier", **more):
    return Presence(role, None, "box", pid, "1", 5, "", None, "policy", str(pid), **more)


@pytest.mark.parametrize(
    ("before", "running", "after"),
    [
        pytest.param([place(1)], {"1"}, [1, 9], id="one more"),
        pytest.param([place(1), place(2)], {"1"}, [1, 9], id="a restart"),
        pytest.param([place(1), place(2, "courier")], {"1"}, [1, 2, 9], id="another role's place stays"),
        pytest.param([place(1), place(2, stopped_minutes_ago=1), place(3)], {"1"}, [1, 2, 9], id="the dead first"),
        pytest.param([place(1), place(2), place(3, "courier")], set(), [9], id="everything starts afresh"),
    ],
)
def test_a_worker_that_starts_takes_a_place(before, running, after):
    assert [one.pid for one in with_newcomer(before, place(9), running)] == after


@pytest.mark.parametrize(
    ("gone", "problem", "note"),
    [
        ((2,), "the classifier on box (pid 2) has died", None),
        ((2, "classifier", 2), None, "the classifier on box (pid 2) was stopped 2 min ago, which leaves 1"),
        ((2, "classifier", 16), None, None),
        ((2, "courier", 61), "no courier is running: the courier on box (pid 2) was stopped 1 h ago", None),
        ((2, "courier", 25 * 60), None, None),
    ],
)
def test_how_a_worker_went_decides_how_it_is_missed(gone, problem, note):
    taken = attendance(None, [present(1)], [place(1), place(*gone)], ("classifier",))
    assert [text[: len(problem or "")] for text in taken.problems] == ([problem] if problem else [])
    assert taken.notes == ([note] if note else [])
    assert [one.pid for one in taken.absent] == ([2] if problem or note else [])


def test_a_worker_that_the_others_settings_turn_on_is_missed_although_it_never_ran():
    taken = attendance(None, [present(1, calls_for=("courier",))], [place(1)], ("classifier",))
    assert taken.problems == ["no courier is running"]


@pytest.mark.slow
def test_a_status_that_is_asked_for_afterwards_names_the_workers_that_went(tmp_path):
    def status(*more):
        return keepline("status", "--url", stack.url, "--json", *more).json

    def by_hand():
        worker = undo.enter_context(subprocess.Popen([*KEEPLINE, "worker", "classifier", "--url", stack.url]))
        undo.callback(worker.kill)
        eventually(lambda: is_on_the_roster(stack, worker.pid))
        return worker

    with ExitStack() as undo, Stack(tmp_path, environment={"KEEPLINE_TEAMS": '{"all": ["*"]}'}) as stack:
        killed = by_hand()
        killed.kill()
        eventually(lambda: f"(pid {killed.pid}) has died" in " ".join(status()["problems"]))
        shown = keepline("status", "--url", stack.url)
        assert (shown.status, "missing" in shown.out) == (1, True)

        second = by_hand()
        eventually(lambda: status()["problems"] == [])
        second.terminate()
        second.wait()
        found = status()
        assert found["problems"] == [] and f"(pid {second.pid}) was stopped" in found["notes"][0]
        assert status("--dismiss")["absent"] == []

        # The stack starts it again under another pid.
        os.kill(first := stack.supervisor.pid("classifier"), signal.SIGKILL)
        eventually(lambda: not is_on_the_roster(stack, first))
        courier = stack.supervisor.pid("courier")
        stack.stop("courier")
        assert [(one["pid"], one["state"]) for one in eventually(lambda: status()["absent"])] == [(courier, "stopped")]
        assert "no courier is running" in status()["problems"][0]

    with Stack(tmp_path) as stack:
        eventually(lambda: status()["problems"] == [], 30)


@pytest.mark.slow
def test_workers_that_start_and_stop_at_once_all_keep_their_places_in_their_own_shards(cluster):
    async def answer(ping):
        await ping.respond(b"")

    async def start_and_stop(streams):
        told_to_stop, shards = anyio.Event(), [streams.of_shard(0), streams.of_shard(1)]
        async with anyio.create_task_group() as workers:
            for pid in range(8):
                await streams.connection.subscribe(ping_subject(str(pid)), cb=answer)
                workers.start_soon(roster.hold_a_place, shards[pid % 2], present(pid), told_to_stop)
            with anyio.fail_after(60):
                while [len(await roster.read(shard)) for shard in shards] != [4, 4]:
                    await anyio.sleep(0.1)
            told_to_stop.set()
        return [sorted(one.pid for one in await roster.read(shard) if one.stopped_ms) for shard in shards]

    assert on_streams(cluster, start_and_stop) == [[0, 2, 4, 6], [1, 3, 5, 7]]

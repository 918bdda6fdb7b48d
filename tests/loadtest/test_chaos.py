"""The chaos run in a short form, and that its faults and its checks do what they say."""

import socket
from contextlib import closing
from functools import partial
from hashlib import sha256
from types import SimpleNamespace

import anyio
import pytest

from keepline.loadtest.chaos import faults, status_check
from keepline.loadtest.chaos.checker import Harm, Log
from keepline.loadtest.chaos.cluster import NODES
from keepline.loadtest.chaos.network import Network
from keepline.schemas.errors import KeeplineError
from keepline.workers.jetstream.streams import through_election
from support.operating import PATIENCE, keepline, on_streams


@pytest.mark.slow
def test_a_short_run_with_every_kind_of_fault():
    size = ("--events", 1500, "--agents", 8, "--rounds", 1, "--fault-seconds", 3)
    ran = keepline("loadtest", "chaos", *size, "--max-seconds", 550, "--json")
    assert ran.status == 0, ran
    assert ran.json["acknowledged"] >= 1500
    assert ran.json["faults"] == dict.fromkeys(set(faults.KINDS) - set(ran.json["skipped"]), 1)
    assert list(ran.json["harm"]) == ["log", "replica 1", "replica 2"]
    assert ran.json["status"]["failed"] > 0


def test_an_unknown_fault_is_named():
    assert "choose from classifier" in keepline("loadtest", "chaos", "--fault", "flood").error.message


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ("abc", Harm()),
        ("ac", Harm(lost=1)),
        ("abbc", Harm(doubled=1)),
        ("acb", Harm(out_of_order=1)),
        ("abx", Harm(lost=1, never_published=1)),
    ],
)
def test_the_checker_sees_each_kind_of_harm(found, expected):
    harm = Harm()
    harm.add("abc", found)
    assert harm == expected
    assert bool(harm) == (found != "abc")


@pytest.mark.slow
@pytest.mark.parametrize(("damaged", "is_kept"), [(1, True), (2, False)])
def test_the_log_counts_as_holding_what_most_servers_hold(cluster, damaged, is_kept):
    async def check(streams):
        # A server starts a new file every 8 MB.
        bodies, subject = [b"%500000d" % number for number in range(20)], "keepline.events.coder.s"
        seqs = [await through_election(partial(streams.publish, subject, body)) for body in bodies]
        agent = SimpleNamespace(name="coder", acked=[(sha256(body).digest(), seqs.pop(0)) for body in bodies])
        await cluster.until_whole()
        cluster.stop(*NODES)
        for node in NODES[:damaged]:
            for path in cluster.folder(node).glob("jetstream/*/streams/EVENTS/msgs/1.*"):
                path.unlink()
        cluster.start(*NODES)
        await cluster.until_whole()
        acked = {("coder", seq): digest for digest, seq in agent.acked}
        log = Log(streams.connection, ["EVENTS"])
        with anyio.fail_after(4 * PATIENCE):
            await log.read(acked)
        return log.of(agent) == list(acked.values())

    assert on_streams(cluster, check) == is_kept


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("turns_work", "passes", "begun", "false_passes"),
    [
        ([False, False], True, [1, 1], 1),
        ([False], False, [1], 0),
        ([False, True], True, [1], 0),
        ([False, False], True, [1, 2], 0),
    ],
    ids=["a false pass", "a true failure", "recovered meanwhile", "a new fault meanwhile"],
)
@pytest.mark.slow
async def test_the_checker_sees_a_status_that_passes_while_turns_fail(turns_work, passes, begun, false_passes):
    turns, record = iter(turns_work), status_check.StatusRecord()

    async def take_turn(session):
        if session:
            one_round.cancel()
            await anyio.sleep_forever()
        if not next(turns):
            raise KeeplineError("behind", "stuck")

    async def status_passes():
        return passes

    with anyio.CancelScope() as one_round:
        await status_check.watch_status(take_turn, status_passes, iter(begun).__next__, record)
    assert (record.checks, record.passed_while_turns_failed) == (1, false_passes)


@pytest.mark.anyio
async def test_a_status_that_gets_no_answer_has_failed_and_the_watch_goes_on(monkeypatch):
    record = status_check.StatusRecord()
    monkeypatch.setattr(status_check, "_PAUSE_SECONDS", 0)

    async def take_turn(session):
        if session == 2:
            two_rounds.cancel()
            await anyio.sleep_forever()

    async def status_passes():
        raise KeeplineError("unavailable", "no reply")

    with anyio.CancelScope() as two_rounds:
        await status_check.watch_status(take_turn, status_passes, lambda: 0, record)
    assert (record.checks, record.failed) == (2, 2)


def test_a_seed_fixes_the_faults():
    first, again, other = (faults.plan(seed, 1000, 3, [0, 1], 2) for seed in (1, 1, 2))
    assert first == again != other
    assert {fault.kind for fault in first} == set(faults.KINDS)


def test_a_partition_holds_back_one_nodes_bytes_until_it_heals():
    with closing(Network()) as network, socket.create_server(("127.0.0.1", 0)) as server:
        relay = ("127.0.0.1", network.relay_to(server.getsockname()[1]))
        network.cut_off("lonely")
        with socket.create_connection(relay) as lonely, server.accept()[0] as from_lonely:
            lonely.sendall(b'INFO {"server_name":"lonely"}')
            with socket.create_connection(relay) as other, server.accept()[0] as from_other:
                other.sendall(b'INFO {"server_name":"other"}')
                assert b"other" in from_other.recv(100)
            from_lonely.settimeout(0.3)
            with pytest.raises(TimeoutError):
                from_lonely.recv(100)
            network.heal()
            from_lonely.settimeout(60)
            assert b"lonely" in from_lonely.recv(100)

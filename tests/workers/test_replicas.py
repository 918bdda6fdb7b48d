"""Two store nodes on one server, of which one fails without ending."""

import os
import signal
from contextlib import contextmanager

import pytest

from keepline.bus.connection import connect
from keepline.bus.requester import NoAnswer, Requester
from keepline.pipeline.store.tables import compress
from keepline.schemas.subjects import Scope
from keepline.workers.runtime.loop import run_loop
from keepline.workers.runtime.roll_call import call_roll
from support.deployment import KEEPLINE
from support.operating import api, code_of, connected, eventually, keepline, opened, overwrite, said

pytestmark = pytest.mark.slow

SECOND = {"externalizer": "second-externalizer", "assembler": "second-assembler"}


def on_connection(stack, work):
    async def main():
        connection = await connect(stack.url)
        try:
            return await work(connection)
        finally:
            await connection.close()

    return run_loop(main)


def ready_assemblers(stack):
    present = on_connection(stack, lambda connection: call_roll(connection, 0.5))
    return [one for one in present if one.role == "assembler" and not one.unready]


def replies(stack, subject, body, count, seconds):
    """Without the client, whose retries would hide a request that went astray. Empty if one did."""

    async def ask(connection):
        requester = Requester(connection)
        try:
            return [await requester.ask(subject, body, None, seconds) for _ in range(count)]
        except NoAnswer:
            return []

    return on_connection(stack, ask)


@pytest.fixture(scope="module")
def replicas(shared):
    for role, name in SECOND.items():
        command = [*KEEPLINE, "worker", role, "--url", shared.url, "--store", str(shared.data / "second")]
        shared.supervisor.start(name, command, None, shared.log_path(name))
    eventually(lambda: len(ready_assemblers(shared)) == 2)
    yield shared
    shared.stop(*SECOND.values())


def test_a_frozen_assembler_gets_no_more_requests_and_status_names_it(replicas, agents):
    agents.session("agent", "frozen").publish(said("hello"))
    frozen = replicas.supervisor.pid(SECOND["assembler"])
    os.kill(frozen, signal.SIGSTOP)
    try:
        # While it is in the queue group, 40 requests in a row miss it once in 10**12 tries.
        for verb, body in (("assemble", b'{"budget":4000}'), ("expand", b'{"ref":"1"}')):
            found = eventually(lambda v=verb, b=body: replies(replicas, f"keepline.{v}.agent.frozen", b, 40, 2), 60)
            assert all(b"hello" in reply for reply in found)
        eventually(lambda: f"(pid {frozen}) is not ready: silent" in keepline("status", "--url", replicas.url).out)
    finally:
        os.kill(frozen, signal.SIGCONT)
    eventually(lambda: len(ready_assemblers(replicas)) == 2)
    replicas.stop("assembler")
    try:
        assert agents.session("agent", "frozen").read("1") == "hello"
        # One that has ended is not taken for frozen.
        eventually(lambda: keepline("status", "--url", replicas.url).status == 0)
    finally:
        replicas.start("assembler")
        eventually(lambda: len(ready_assemblers(replicas)) == 2)


def test_a_frozen_assembler_that_is_killed_is_named_until_another_starts(replicas):
    frozen = replicas.supervisor.pid(SECOND["assembler"])
    os.kill(frozen, signal.SIGSTOP)
    try:
        eventually(lambda: replies(replicas, "keepline.state.agent.none", b"{}", 40, 2), 60)
        assert f"(pid {frozen}) is not ready: silent" in keepline("status", "--url", replicas.url).out
    finally:
        os.kill(frozen, signal.SIGKILL)
    eventually(lambda: len(ready_assemblers(replicas)) == 2)
    eventually(lambda: keepline("status", "--url", replicas.url).status == 0)


def damage(path):
    with opened(path) as store:
        eventually(lambda: (ledger := store.ledger(Scope("agent", "damaged"))) and ledger.head)
    overwrite(path, "agent", "damaged", 1, payload=compress(b"other bytes"))


@contextmanager
def refusing_events(stack):
    config = api(stack, "STREAM.INFO.EVENTS")["config"]
    api(stack, "STREAM.UPDATE.EVENTS", config | {"max_msg_size": 1})
    try:
        yield
    finally:
        api(stack, "STREAM.UPDATE.EVENTS", config)


def test_a_replica_with_a_damaged_payload_has_a_healthy_one_answer(replicas):
    with connected(replicas) as client:
        session, scope = client.session("agent", "damaged"), Scope("agent", "damaged")
        session.publish(said("still here"))
        damage(replicas.store)
        found = replies(replicas, scope.subject("expand"), b'{"ref":"1"}', 40, 60)
        assert len(found) == 40
        assert all(b"still here" in reply for reply in found)
        with refusing_events(replicas):
            eventually(lambda: not ready_assemblers(replicas))
            assert replies(replicas, scope.subject("expand"), b'{"ref":"1"}', 40, 60) == found
        assert "fails its hash" in replicas.log_path("assembler").read_text()
        damage(replicas.data / "second")
        assert code_of(lambda: session.read("1")) == "corrupt"

"""What every worker shows of itself: status, probes, metrics and logs; and how it stops."""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from keepline.bus.connection import connect
from keepline.client import BlockingClient
from keepline.ops.stack import claim_port
from keepline.workers.runtime import health, metrics
from keepline.workers.runtime.endpoints import serving_endpoints
from keepline.workers.runtime.logs import _Lines
from keepline.workers.settings import HttpSettings
from support.deployment import CORE, ROOT, fetch, keepline, site, until, user
from support.operating import connected, error_of

pytestmark = pytest.mark.slow

PAYLOAD = "confidential-wording"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with site(tmp_path_factory.mktemp("site")) as one:
        one.start_workers(*CORE, KEEPLINE_LOG_LEVEL="debug", KEEPLINE_STORE_PAHT="typo")
        with BlockingClient.connect(one.url) as client:
            session = client.session("agent", "s")
            session.publish(user(PAYLOAD))
            session.publish({"role": PAYLOAD, "content": PAYLOAD})
            for step in range(20):
                session.publish({"role": "assistant", "content": f"{PAYLOAD} {step} " * 100})
                session.assemble(3000)
        yield one


def status(running, *more):
    return keepline("status", "--url", running.url, "--wait", "2", *more)


def samples(port):
    families = text_string_to_metric_families(fetch(port, "/metrics")[1])
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_status_shows_streams_and_workers(running):
    shown = status(running, "--json")
    found = json.loads(shown.stdout)
    assert (shown.returncode, found["problems"]) == (0, [])
    assert {one["role"]: one["pid"] for one in found["workers"]} == {
        role: running.supervisor.pid(role) for role in CORE
    }
    assert {one["name"]: one["messages"] for one in found["streams"]}["EVENTS"] == 22


def test_metrics_count_what_happened(running):
    for stage in ("classifier", "externalizer"):
        until(lambda stage=stage: samples(running.http[stage])["keepline_lag_messages", stage] == 0)
        assert samples(running.http[stage])["keepline_events_total", stage] >= 22
    assert samples(running.http["externalizer"])["keepline_rejected_events_total",] == 1
    assembler = samples(running.http["assembler"])
    assert assembler["keepline_request_seconds_count", "assemble"] >= 20
    assert 0 < assembler["keepline_prompt_tokens_sum",] <= 3000 * assembler["keepline_prompt_tokens_count",]
    assert assembler["keepline_evictions_total",] >= 1
    assert assembler["keepline_ready",] == 1


def test_only_a_prompt_that_is_sent_is_counted(tmp_path):
    with site(tmp_path) as one, connected(one) as client, connected(one, retry_for=0) as impatient:
        one.start_workers(*CORE, KEEPLINE_ASSEMBLER_WAIT_SECONDS="1")
        session = client.session("agent", "s")
        session.publish(user("One."))
        tokens = session.assemble(3000).tokens
        # The assembler makes a reply from what it has, and then learns that the session has more.
        one.supervisor.stop("externalizer")
        session.publish(user("Two."))
        assert error_of(lambda: impatient.session("agent", "s").assemble(3000))
        counted = samples(one.http["assembler"])
        assert (counted["keepline_prompt_tokens_count",], counted["keepline_prompt_tokens_sum",]) == (1, tokens)


def test_every_metric_is_documented():
    page = (ROOT / "docs/deployment.md").read_text()
    names = [family.name for family in metrics.REGISTRY.collect() if family.name.startswith("keepline")]
    assert [name for name in names if f"`{name}" not in page] == []


def test_logs_are_json_without_payloads(running):
    lines = [json.loads(line) for role in CORE for line in running.log(role).splitlines()]
    assert all({"time", "level", "role", "message"} <= line.keys() for line in lines)
    messages = " ".join(line["message"] for line in lines)
    assert "rejected" in messages
    assert "KEEPLINE_STORE_PAHT is not a setting; did you mean KEEPLINE_STORE_PATH?" in messages
    assert PAYLOAD not in json.dumps(lines)


@pytest.mark.parametrize("as_json", [True, False])
def test_an_exception_is_logged_without_its_text(as_json):
    try:
        raise ExceptionGroup(PAYLOAD, [ValueError(PAYLOAD)])
    except Exception as error:
        record = logging.makeLogRecord({"msg": "in \x1b[2J", "levelname": "ERROR", "exc_info": (None, error, None)})
    line = _Lines("assembler", None, as_json).format(record)
    assert "ValueError" in line and "test_worker.py" in line
    assert PAYLOAD not in line and "\x1b" not in line


def test_the_endpoint_survives_bad_requests(running):
    port = running.http["classifier"]
    with socket.create_connection(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)) as rude:
        rude.sendall(b"\xff\x00 nonsense\r\n\r\n")
        assert fetch(port, "/healthz?x=1") == (200, "ok\n")
        assert fetch(port, "/other")[0] == 404


def test_a_stuck_event_loop_fails_the_liveness_probe(monkeypatch):
    port = claim_port()
    with serving_endpoints(HttpSettings(f"127.0.0.1:{port}")):
        health.beat()
        assert fetch(port, "/healthz")[0] == 200
        monkeypatch.setattr(health, "_last_beat", health._last_beat - health.STUCK_SECONDS - 1)
        code, text = fetch(port, "/healthz")
    assert code == 503 and "stuck" in text


def test_a_port_in_use_and_an_unknown_role_are_named(running):
    taken = keepline("worker", "classifier", "--url", running.url, "--listen", f"127.0.0.1:{running.port}")
    assert taken.returncode == 1 and "http.listen: cannot listen" in taken.stderr
    unknown = keepline("worker", "janitor", "--url", running.url)
    assert unknown.returncode == 1 and "choose from classifier" in unknown.stderr


def test_probes_follow_the_server_and_sigterm_works_without_it(tmp_path):
    with site(tmp_path) as one:
        one.supervisor.stop("server")
        one.start_workers("classifier", ready=False)
        port, process = one.http["classifier"], one.supervisor._children["classifier"].process
        until(lambda: "connection refused" in one.log("classifier"))
        assert (fetch(port, "/healthz")[0], fetch(port, "/readyz")) == (200, (503, "starting up\n"))
        one.start_server()
        until(lambda: fetch(port, "/readyz")[0] == 200)
        shown = status(one)
        assert shown.returncode == 1 and "problem: no assembler is running" in shown.stdout
        one.supervisor.stop("server")
        until(lambda: "not connected to NATS" in fetch(port, "/readyz")[1])
        assert fetch(port, "/healthz")[0] == 200
        one.supervisor.stop("classifier", seconds=60)
        assert process.returncode == 0


@pytest.mark.anyio
async def test_sigterm_lets_an_assembler_answer_what_it_has_taken(tmp_path):
    with site(tmp_path, KEEPLINE_ASSEMBLER_WAIT_SECONDS="100", KEEPLINE_DRAIN_SECONDS="100") as one:
        one.start_workers(*CORE)
        process, classifier = one.supervisor._children["assembler"].process, one.supervisor.pid("classifier")
        connection = await connect(one.url)
        os.kill(classifier, signal.SIGSTOP)
        await connection.request("keepline.events.a.s", json.dumps(user("in hand")).encode(), 30)
        # One request, never repeated, that has to wait for the classifier.
        asking = asyncio.create_task(connection.request("keepline.expand.a.s", b'{"ref": "1"}', 120))
        await connection.request("keepline.expand.a.other", b'{"ref": "1"}', 30)
        await asyncio.sleep(0.3)
        process.terminate()
        await asyncio.to_thread(until, lambda: "draining" in fetch(one.http["assembler"], "/readyz")[1])
        assert not asking.done()
        os.kill(classifier, signal.SIGCONT)
        assert json.loads((await asking).data)["text"] == "in hand"
        await connection.close()
        assert process.wait(60) == 0


IDLE_WORKER = """
import asyncio, sys
from keepline.workers.app import serve
from keepline.workers.settings import load_settings

class Idle:
    async def run(self):
        if sys.argv[2] == "is cancelled":
            raise asyncio.CancelledError

async def build(*_):
    return Idle()

serve("classifier", load_settings(url=sys.argv[1]), build)
"""


@pytest.mark.parametrize("ending", ["returns", "is cancelled"])
def test_a_worker_whose_work_ends_by_itself_fails(running, ending):
    ran = subprocess.run(
        [sys.executable, "-c", IDLE_WORKER, running.url, ending], capture_output=True, text=True, timeout=60
    )
    assert ran.returncode == 1
    assert "stopped working without being told to" in ran.stdout + ran.stderr

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from keepline.bus import transport
from keepline.client import BlockingClient, KeeplineError
from keepline.client.background import BackgroundLoop
from support.operating import code_of, connected, eventually, said

FORKING = """
import os, sys
from keepline.client import BlockingClient

client = BlockingClient.connect(sys.argv[1], retry_for=120)
session = client.session("agent", sys.argv[2], sole_writer=False)
session.publish({"role": "user", "content": "before"})
for closes_unused in (False, True):
    if (child := os.fork()) == 0:
        if not closes_unused:
            session.publish({"role": "user", "content": "child"})
            assert client.session("agent", sys.argv[2]).read("2") == "child"
        client.close()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
session.publish({"role": "user", "content": "after"})
print([message["content"] for message in session.assemble(4000).request["messages"]])
"""


def test_a_client_works_on_both_sides_of_a_fork_and_need_not_be_closed(stack, name):
    command = [sys.executable, "-P", "-c", FORKING, stack.url, name]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert (ran.returncode, ran.stdout) == (0, "['before', 'child', 'after']\n"), ran.stderr


def test_closing_gives_other_threads_an_error_of_keeplines_own(stack, name):
    client = BlockingClient.connect(stack.url)
    session = client.session("agent", name)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(session.received, wait=100)
        eventually(lambda: client._client._transport._requesters)
        for closing in [threads.submit(client.close) for _ in range(2)]:
            closing.result()
        assert code_of(waiting.result) == "unavailable"


def test_work_that_is_cut_short_by_closing_raises_unavailable():
    loop, began = BackgroundLoop(), []

    async def wait_for_ever():
        began.append(True)
        await anyio.sleep_forever()

    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(loop.run, wait_for_ever())
        eventually(lambda: began)
        loop.close()
        assert code_of(waiting.result) == "unavailable"


def test_a_request_above_max_payload_is_refused_and_not_retried(stack, name):
    with connected(stack) as client, pytest.raises(KeeplineError, match=r"too_large.*max_payload is 1,048,576"):
        client.session("agent", name).expand("1", cursor="0" * 2_000_000)


def test_many_agents_do_not_pile_up_subscriptions(stack, name, monkeypatch):
    monkeypatch.setattr(transport, "_MAX_INBOXES", 4)
    with connected(stack) as client, ThreadPoolExecutor(8) as threads:
        sessions = [client.session(f"agent-{number}", name) for number in range(30)]
        assert all(threads.map(lambda session: session.publish(said("hello")), sessions))
        assert [session.read("1") for session in sessions] == ["hello"] * 30
        assert len(client._client._transport.connection._subs) <= 4

"""Heavy work holds up no other session. The side process is stopped, so heavy work lasts as long as a test likes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.operating import converse, eventually, said

pytestmark = [
    pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds processes through Linux's /proc"),
    pytest.mark.slow,
]


@contextmanager
def side_processes_stopped(stack, worker):
    files = Path(f"/proc/{stack.supervisor.pid(worker)}/task").glob("*/children")
    pids = [int(pid) for file in files for pid in file.read_text().split()]
    assert pids, "the heavy work was done in the worker's own process"
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def use_every_verb(session, text):
    session.publish(said(text))
    context = session.assemble(100_000)
    assert context.request["messages"][-1]["content"] == text
    assert text.startswith(session.expand(context.head).text[:20])
    assert session.search(text.split()[0]).hits


def test_a_bystander_is_served_while_four_cold_sessions_have_their_records_made(shared, agents, name):
    cold = [agents.session("cold", f"{name}-{number}") for number in range(4)]
    for session in cold:
        converse(session, 520)
    # A new budget would start from the snapshots that this request leaves, so it is for a session of its own.
    converse(first := agents.session("cold", f"{name}-first"), 520)
    first.assemble(5000)
    with ThreadPoolExecutor(4) as threads:
        with side_processes_stopped(shared, "assembler"):
            prompts = [threads.submit(session.assemble, 3000) for session in cold]
            for turn in range(5):
                use_every_verb(agents.session("bystander", name), f"meanwhile {turn}")
            # The snapshots that the side process made before are this assembler's own by now.
            assert first.assemble(5000).head == "1041"
            assert not any(prompt.done() for prompt in prompts)
        assert [prompt.result().head for prompt in prompts] == ["1041"] * 4


def test_a_70_kb_result_is_tagged_while_three_huge_ones_wait(shared, agents, name):
    huge, text = [agents.session("huge", f"{name}-{number}") for number in range(4)], "one more line\n" * 650_000
    huge[0].publish(said(text))
    assert huge[0].state().head == "1"
    with side_processes_stopped(shared, "classifier"):
        for session in huge[1:]:
            session.publish(said(text))
        use_every_verb(agents.session("bystander", name), "meanwhile " * 7000)
    for session in huge:
        eventually(lambda session=session: session.state().head == "1")
    assert huge[1].assemble(8000).tokens <= 8000
    assert huge[1].read("1") == text

import logging
import os
from types import SimpleNamespace

import anyio
import pytest

from keepline.pipeline.classify.rules import load_rules
from keepline.workers.classifier import tagging
from keepline.workers.classifier.worker import Classifier
from keepline.workers.runtime import side_processes
from keepline.workers.settings import Settings


def failing_with(error):
    def fail(*_):
        raise error

    return fail


def test_a_passing_lack_of_memory_rejects_nothing_and_a_panic_rejects_its_event(monkeypatch):
    monkeypatch.setattr(tagging, "classify", failing_with(MemoryError()))
    with pytest.raises(MemoryError):
        tagging.read_event({}, b"{}", load_rules())
    monkeypatch.setattr(tagging, "classify", failing_with(type("Panic", (BaseException,), {})()))
    assert "failed on this event with Panic" in tagging.read_event({}, b"{}", load_rules()).rejected


@pytest.mark.anyio
async def test_a_failed_event_is_left_for_redelivery_and_its_text_stays_out_of_the_log(monkeypatch, caplog):
    monkeypatch.setattr(tagging, "classify", failing_with(OSError("a secret from the payload")))
    classifier = Classifier(SimpleNamespace(), Settings())
    reply = "$JS.ACK.EVENTS.classifier.1.1.1.1.0"
    with caplog.at_level(logging.WARNING):
        await classifier._handle(SimpleNamespace(subject="keepline.events.a.s", reply=reply, headers=None, data=b"{}"))
    assert classifier._acks == []
    assert "left for redelivery: OSError" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.anyio
async def test_a_side_process_is_used_again_and_ends_when_idle(monkeypatch):
    monkeypatch.setattr(side_processes, "_IDLE_SECONDS", 0.1)
    side = side_processes.SideProcesses(1)
    pid = await side.call(os.getpid)
    assert os.getpid() != pid == await side.call(os.getpid)
    with anyio.move_on_after(60) as waiting, pytest.raises(ExceptionGroup, check=lambda g: g.subgroup(OSError)):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(side.end_when_idle)
            while os.kill(pid, 0) is None:
                await anyio.sleep(0.05)
    assert not waiting.cancelled_caught

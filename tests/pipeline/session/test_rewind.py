import random

import pytest

from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.session import joining, ledger, rewind
from support import histories
from support.messages import busy_steps, directive, extend, session_of, user


def reads_of(session, events, monkeypatch):
    memory, read = session.memory, []
    item, items = memory.item, memory.items
    with monkeypatch.context() as patch:
        patch.setattr(memory, "item", lambda at: read.append(at) or item(at))
        patch.setattr(memory, "items", lambda first, last: read.extend(range(first, last + 1)) or items(first, last))
        extend(session, events)
    return len(read)


def test_a_rewind_of_one_step_reads_only_the_latest_events(monkeypatch):
    session = session_of(user("Begin."), busy_steps(200, tokens=5))

    def one_step_back():
        extend(session, busy_steps(2, tokens=5))
        return reads_of(session, directive("rewind", ref=str(session.record.head - 2)), monkeypatch)

    assert one_step_back() < 70
    extend(session, directive("retract", ref="3"))
    one_step_back()
    assert max(one_step_back() for _ in range(5)) < 70


@pytest.mark.parametrize("seed", range(6))
def test_saved_states_give_the_state_that_reading_from_the_start_gives(seed, monkeypatch):
    for module in (ledger, rewind):
        monkeypatch.setattr(module, "SAVED_EVERY", 4)
    quick, slow, chosen = LocalSession(), LocalSession(), random.Random(seed)
    for event in histories.hostile(seed):
        events = [event]
        if chosen.random() < 0.2:
            ref = max(quick.record.head - int(chosen.expovariate(0.15)), 1)
            events += directive(chosen.choice(["rewind", "rewind", "retract"]), ref=str(ref))
        extend(quick, events)
        with monkeypatch.context() as patch:
            patch.setattr(joining, "nearest_saved", lambda *_: None)
            extend(slow, events)
        assert quick.record == slow.record

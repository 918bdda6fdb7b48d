"""A view starts near the head, so the work for a prompt follows the budget and not the session's length."""

import msgspec
import pytest

from keepline.pipeline.assemble.layout.lay_out import lay_out
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.record import exchanges, known_file, lasting, names, notes, snapshots
from keepline.pipeline.record.notes import Notes
from keepline.pipeline.record.structure import Structure
from keepline.pipeline.service import Service
from keepline.schemas.requests import AssembleRequest
from support import histories
from support.messages import assistant, busy_steps, directive, extend, session_of, system, user
from support.prompts import evictions, faults, text_in
from support.shelf import Shelf

ASK = user("Find out why the nightly export fails. Never push to main.")


@pytest.fixture
def noted(monkeypatch):
    """The positions of the items that the record takes in."""
    positions = []
    monkeypatch.setattr(snapshots, "EVERY", dict.fromkeys(snapshots.EVERY, 32))
    for half in (Structure, Notes):

        def note(self, item, branch, real=half.note):
            positions.append(item.position)
            real(self, item, branch)

        monkeypatch.setattr(half, "note", note)
    return positions


def from_nothing(session, **request):
    session.service = Service(session, Policy(), 1 << 28)
    return session.ask("assemble", **request)


@pytest.mark.parametrize(
    "request_", [{"budget": 3000}, {"budget": 4000, "format": "anthropic", "model": "claude-opus-5"}]
)
def test_the_first_prompt_at_a_new_budget_or_model_reads_only_the_last_few_budgets(noted, request_):
    session = session_of(ASK, busy_steps(400, 200))
    session.ask("assemble", budget=8000)
    noted.clear()
    reply = session.ask("assemble", **request_)
    assert min(noted) > 600
    assert "Never push to main" in text_in(reply)
    assert from_nothing(session, **request_) == reply


def test_a_long_rewind_reads_only_the_items_before_its_target(noted):
    session = session_of(ASK, busy_steps(400, 200))
    session.ask("assemble", budget=4000)
    before = session.ask("assemble", budget=4000, at="401")
    noted.clear()
    reply = extend(session, directive("rewind", ref="401")).ask("assemble", budget=4000)
    assert min(noted) > 200
    assert reply["request"] == before["request"]


@pytest.mark.parametrize("kind", ["rewind", "retract", "drop"])
def test_editing_recent_events_reads_only_recent_ones_again(noted, kind):
    session = session_of(ASK, busy_steps(200, 50))
    session.ask("assemble", budget=4000)
    noted.clear()
    for number in range(3):
        extend(session, busy_steps(2, 50, name=f"try{number}")).ask("assemble", budget=4000)
        reply = extend(session, directive(kind, ref=str(session.record.head - 2))).ask("assemble", budget=4000)
    assert min(noted) > 300
    assert from_nothing(session, budget=4000) == reply


def test_system_text_that_changes_with_every_call_does_not_spoil_the_record(noted):
    session = session_of(system("It is 9:00."), ASK, busy_steps(400, 200))
    for minute in range(1, 4):
        noted.clear()
        ((body, headers),) = system(f"It is 9:0{minute}. " * minute)
        session.add(body, headers | {"Keepline-Replaces": "1"})
        reply = session.ask("assemble", budget=4000)
    assert min(set(noted) - {1}) > 600
    assert "9:03" in text_in(reply)
    assert from_nothing(session, budget=4000) == reply


def test_a_retract_reaches_every_snapshot_after_it(noted):
    session = session_of(ASK, user("Never mention the code word OSPREY_17."), busy_steps(100, 200))
    assert "OSPREY_17" in text_in(session.ask("assemble", budget=4000))
    extend(session, directive("retract", ref="2"))
    assert "OSPREY_17" not in text_in(session.ask("assemble", budget=4000))
    assert "OSPREY_17" not in text_in(session.ask("assemble", budget=5000))


def test_a_damaged_snapshot_is_made_again(noted):
    session, shelf = session_of(ASK, busy_steps(100, 200)), Shelf()
    session.service = Service(session, Policy(), 1 << 28, shelf)
    reply = session.ask("assemble", budget=4000)
    shelf.saved = {name: snapshot[:-9] for name, snapshot in shelf.saved.items()}
    session.service = Service(session, Policy(), 1 << 28, shelf)
    assert session.ask("assemble", budget=4000) == reply


def test_a_step_brings_on_one_eviction_at_most():
    session = session_of(ASK, busy_steps(12, 2500))
    assert 8 <= evictions(session, budget=4000) <= 12


@pytest.mark.parametrize("seed", range(4))
def test_a_layout_changes_nothing_and_knows_of_no_earlier_one(seed):
    session = session_of(histories.hostile(seed))
    view = session.service.view_for(session.record, AssembleRequest(budget=2500)).view
    view.take_notes()
    record = msgspec.msgpack.encode((view.structure, view.notes))
    plan = lay_out(view.structure, view.notes, view.frame, view.scale)
    assert msgspec.msgpack.encode((view.structure, view.notes)) == record
    for _ in range(2):
        view.frame.forget_unused()
    assert lay_out(view.structure, view.notes, view.frame, view.scale) == plan


def test_the_record_is_the_same_at_any_budget_and_in_any_format():
    session, records = session_of(histories.hostile(1, turns=120)), set()
    for request in (AssembleRequest(budget=2500), AssembleRequest(budget=60_000, format="anthropic")):
        session.service = Service(session, Policy(), 1 << 28)
        view = session.service.view_for(session.record, request).view
        view.take_notes()
        records.add(msgspec.msgpack.encode((view.structure, view.notes)))
    assert len(records) == 1


def test_the_record_stays_within_its_limits_and_keeps_the_first_request(monkeypatch):
    for module, name, value in (
        (lasting, "MAX_MARKS", 20), (exchanges, "MAX_MARKS", 20), (lasting, "_TIDY_EVERY", 4),
        (exchanges, "_TIDY_EVERY", 4), (names, "MAX_NAMES", 20), (known_file, "MAX_KNOWN_CHARS", 9000),
        (notes, "_TRIM_EVERY_BYTES", 0), (notes, "MAX_DEEDS", 20),
    ):  # fmt: skip
        monkeypatch.setattr(module, name, value)
    session, sizes = session_of(ASK, assistant("It is the disk.")), []
    for number in range(300):
        extend(
            session, user(f"Look at part {number}."), busy_steps(1, 60, name=f"p{number}"), assistant(f"Saw {number}.")
        )
        if number % 100 == 99:
            view = session.service.view_for(session.record, AssembleRequest(budget=4000)).view
            view.take_notes()
            sizes.append(len(msgspec.msgpack.encode((view.structure, view.notes))))
    reply = session.ask("assemble", budget=4000)
    assert sizes[-1] < 1.3 * sizes[0]
    assert faults(reply, 4000, "openai-chat") == []
    assert "why the nightly export fails" in text_in(reply) and "It is the disk." in text_in(reply)
    assert "gave way" in reply["warnings"][0]

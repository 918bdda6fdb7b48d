"""A view starts near the head, so the work for a prompt follows the budget and not the session's length."""

import json
from types import SimpleNamespace

import msgspec
import pytest

from keepline.pipeline.assemble.layout.lay_out import lay_out
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.record import exchanges, known_file, lasting, names, notes, snapshots
from keepline.pipeline.record.notes import Notes
from keepline.pipeline.record.structure import Structure
from keepline.pipeline.service import Service
from keepline.pipeline.session.branch import Branch
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import AssembleRequest
from support import histories
from support.messages import (
    assistant,
    busy_steps,
    directive,
    extend,
    prose,
    results,
    session_of,
    step,
    system,
    user,
    with_headers,
)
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


@pytest.mark.slow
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


def test_a_view_that_fails_leaves_nothing_of_its_branch_to_the_next():
    session, request = session_of(system(prose("s", 2400)), ASK, busy_steps(20)), {"budget": 4000, "recall": False}
    fork = extend(session, busy_steps(1, 900, name="k")).record.head
    extend(session, step("x", "WebFetch", {"url": "https://x.example/REWOUND_1"}, prose("REWOUND", 100)))
    reply = session.ask("assemble", **request)
    usage = json.dumps({"input_tokens": int(reply["tokens"] * 1.8)})
    extend(session, with_headers(assistant("Hm."), prompt=reply["etag"], usage=usage), user("Go on."))
    abandoned = session.record.head
    live = extend(session, directive("rewind", ref=str(fork)), directive("task")).record.head
    later = extend(session, busy_steps(3, name="b")).record.head
    from_nothing(extend(session, user("Bye.")), at=live, **request)
    with pytest.raises(KeeplineError, match="no room"):
        session.ask("assemble", at=abandoned, **request)
    reply = session.ask("assemble", at=later, **request)
    assert "REWOUND" not in str(reply)
    assert from_nothing(session, at=later, **request) == reply


@pytest.mark.parametrize("filler", ["system text", "thinking"])
def test_anchors_come_whatever_fills_the_prompt(noted, filler):
    session = session_of(system("Be brief."), ASK)
    for number in range(200):
        text, call = prose(f"n{number}", 300), [(f"c{number}", "bash", {"command": "ls"})]
        turn = assistant("", call, "anthropic", text) if filler == "thinking" else system(text) + assistant("", call)
        extend(session, turn, results([(f"c{number}", "ok")], "anthropic"))
    session.ask("assemble", budget=8000, format="anthropic")
    noted.clear()
    session.ask("assemble", budget=3000, format="anthropic")
    assert min(noted) > session.record.head / 2


def test_a_retracted_result_weighs_nothing():
    calls = assistant("", [(id, "bash", {"command": id}) for id in "ab"], "anthropic")
    session = session_of(ASK, busy_steps(8), calls, results([("a", prose("big", 13_000)), ("b", "two")], "anthropic"))
    extend(session, directive("retract", ref=f"{session.record.head}.1"))
    reply, whole = (session.ask("assemble", budget=budget) for budget in (4000, 1_000_000))
    assert (reply["request"], reply["history_tokens"]) == (whole["request"], whole["tokens"])


def test_a_record_with_half_a_character_in_a_tools_name_can_be_saved(noted):
    found = results([("a", [{"type": "tool_reference", "tool_name": "t\ud83d"}])], "anthropic")
    events = [(json.dumps(body).encode(), headers) for body, headers in found]
    session = session_of(ASK, assistant("", [("a", "search", {})], "anthropic"), events, busy_steps(20, 5))
    assert faults(session.ask("assemble", budget=4000), 4000) == []


@pytest.mark.parametrize("how", ["replace", "retract", "drop"])
@pytest.mark.parametrize("tokens", [300, 6000])
@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("bash", '{"command": "curl https://x.example/%s"}'),
        ("WebFetch", '{"url": "https://x.example/%s"}'),
        ("Read", '{"file_path": "/a/%s.py"}'),
        ("Write", '{"file_path": "/a/%s.py", "content": "x"}'),
        ("mcp_login", '{"password": "%s"}'),
    ],
)
@pytest.mark.slow
def test_a_result_does_not_quote_a_call_that_was_taken_back(tool, arguments, tokens, how):
    session = session_of(ASK, step("a", tool, json.loads(arguments % "SECRET_123"), prose("result", tokens)))
    replacement = with_headers(assistant("", [("a", tool, json.loads(arguments % "clean"))]), replaces="2")
    extend(session, replacement if how == "replace" else directive(how, ref="2"))
    for number in range(10):
        assert "SECRET" not in str(session.ask("assemble", budget=3000))
        extend(session, busy_steps(1, name=f"w{number}_"))
    extend(session, busy_steps(150, 5))
    for ref in ("3", "1-6", f"1-{session.record.head}"):
        assert "SECRET" not in str(session.ask("expand", ref=ref))
    assert "SECRET" not in str(session.ask("search", query="result line"))


@pytest.mark.parametrize("headers", [{}, {"origin": "agent", "half_life": "session"}], ids=["system", "pinned"])
def test_messages_that_pile_up_after_an_answer_do_not_push_the_first_request_out(headers):
    session = session_of(system("Be brief."), ASK, assistant("Done."))
    for number in range(60):
        text = prose(f"n{number}", 100)
        extend(session, with_headers(user(text), **headers) if headers else system(text))
    reply = session.ask("assemble", budget=3000)
    assert "Never push to main" in text_in(reply)
    assert text in text_in(reply)


def test_the_timeline_ends_at_the_prompt_where_only_the_exact_budget_leaves_room():
    session = session_of(system(prose("s", 3940)), ASK, busy_steps(12, 100))
    sent = session.ask("assemble", budget=4110)["tokens"]
    assert session.ask("timeline", budget=4110)["moments"][-1][2] == sent


def test_a_long_rewind_keeps_the_shares_that_it_passes_over_and_reads_nothing_between_them():
    session = session_of(ASK, assistant("Done."))
    for number in range(3):
        share = directive("share", {"from": {"agent": "scout", "session": "s", "ref": "4"}, "text": f"found {number}"})
        extend(session, busy_steps(100, 5, name=f"s{number}_"), share)
    extend(session, directive("rewind", ref="2"))
    log, read = session.log(session.record), []
    watched = SimpleNamespace(edits=log.edits, item=lambda at: read.append(at) or log.item(at))
    shares = Branch(watched, session.record.head).shares_passed_by(log.item(session.record.head))
    assert [share.position for share in shares] == sorted(read) == [203, 404, 605]


def test_a_long_rewind_looks_for_no_snapshots_in_what_it_left_behind(noted):
    session, shelf = session_of(ASK, busy_steps(400, 200)), Shelf()
    session.service = Service(session, Policy(), 1 << 28, shelf)
    session.ask("assemble", budget=4000)
    shelf.asked.clear()
    extend(session, directive("rewind", ref="201")).ask("assemble", budget=4000)
    positions = {int(name.partition("-")[2]) for name in shelf.asked if name.startswith(("structure", "notes"))}
    assert positions and not [position for position in positions if 201 < position < 800]


@pytest.mark.parametrize("seed", range(4))
def test_the_running_sum_from_a_snapshot_is_the_structures_own(noted, seed):
    session = session_of(histories.hostile(seed, turns=80))
    recorder = session.service.view_for(session.record, AssembleRequest(budget=2500)).view.recorder
    structure = Structure()
    for item in recorder.branch.items(1, session.record.head):
        structure.note(item, recorder.branch)
        for format, weight in structure.sizes.weights.items():
            assert recorder.weight_at(item.position, format) == weight

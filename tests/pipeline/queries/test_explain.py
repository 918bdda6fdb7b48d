"""`explain` says at which eviction each item left, and why that item."""

import pytest

from keepline.pipeline.queries import departures
from keepline.schemas.errors import KeeplineError
from support.messages import assistant, busy_steps, directive, extend, prose, results, session_of, step, user

BUDGET = 4000


def batched_steps(events):
    return [events[at : at + 2] for at in range(0, len(events), 2)]


def test_each_item_names_the_eviction_at_which_it_left():
    session, left = session_of(user("Fix the build, please.")), {}
    for events in batched_steps(busy_steps(40)):
        found = extend(session, events).ask("explain", budget=BUDGET)
        for row in found["items"]:
            if row["level"] == "folded":
                left.setdefault(row["ref"], str(session.record.head))
    assert {row["ref"]: row["left_at"] for row in found["items"] if row["left_at"]} == left
    taken = session.ask("explain", budget=BUDGET, last_eviction=True)["items"]
    assert [row["ref"] for row in taken] == [ref for ref, at in left.items() if at == found["evicted_at"]]
    assert len(set(left.values())) > 3 and taken


def test_a_request_that_left_much_later_is_found_by_its_ref(monkeypatch):
    monkeypatch.setattr(departures, "_EVENTS_FOLLOWED", 60)
    session, left_at = session_of(user("Fix the build, please."), assistant("Done.")), None
    for number in range(60):
        for events in (user(f"Request {number}. {prose(f'r{number}', 40)}"), busy_steps(1, 600, name=f"s{number}")):
            reply = extend(session, events).ask("assemble", budget=BUDGET)
            left_at = left_at or (None if "Request 0." in str(reply) else reply["head"])
        extend(session, assistant(f"Answer {number}."))
    assert int(left_at) > 70
    assert "ask about this ref alone" in session.ask("explain", budget=BUDGET, ref="3-4")["items"][0]["why"]
    (row,) = session.ask("explain", budget=BUDGET, ref="3")["items"]
    assert (row["left_at"], row["why"]) == (left_at, "lasting items outgrew their share")


def test_it_tells_when_text_left_the_open_files():
    session = session_of(user("Fix the build, please."), step("a", "read_file", {"path": "a.py"}, prose("a", 200)))
    extend(session, busy_steps(12))
    shown_at = []
    for number in range(40):
        events = step(f"r{number}", "read_file", {"path": f"m{number}.py"}, prose(f"m{number}", 300))
        if "a line 0" in str(extend(session, events).ask("assemble", budget=BUDGET)):
            shown_at.append(session.record.head)
    (row,) = session.ask("explain", budget=BUDGET, ref="3")["items"]
    assert int(row["left_at"]) < shown_at[-1]
    assert f"showed lines from it until ref {shown_at[-1] + 2}," in row["why"]


def test_the_reason_is_the_items_own_and_can_be_asked_for_by_ref():
    session = session_of(
        user("Fix the build, please."),
        step("a", "read_file", {"path": "a.py"}, prose("a", 200)),
        step("b", "get_status", {"service": "ci"}, prose("status", 200)),
        assistant(prose("answer", 600)),
        user("Thank you. Now the docs."),
        busy_steps(14),
    )

    def why(ref):
        (row,) = session.ask("explain", budget=BUDGET, ref=ref)["items"]
        return row["why"]

    assert "newest steps" in why("2") and "open files still show" in why("3")
    assert "the work log quotes it" in why("5") and "outcome" in why("6")
    assert [row["ref"] for row in session.ask("explain", budget=BUDGET, ref="2-4")["items"]] == ["2", "3", "4"]
    with pytest.raises(KeeplineError, match="ref 999 does not exist"):
        why("999")


def test_a_share_that_is_only_announced_is_not_said_to_have_left():
    share = directive("share", {"from": {"agent": "a", "session": "s", "ref": "4"}, "text": "hello"})
    (row,) = session_of(user("Fix the build, please."), share).ask("explain", budget=BUDGET, ref="2")["items"]
    assert "only announced" in row["why"]


def test_only_the_result_that_was_retracted_is_said_to_be():
    calls = assistant("", [(id, "bash", {"command": id}) for id in "ab"], "anthropic")
    session = session_of(user("Fix the build, please."), calls, results([("a", "one"), ("b", "two")], "anthropic"))
    extend(session, directive("retract", ref="3.1"), busy_steps(40))
    first, second = session.ask("explain", budget=BUDGET, ref="3")["items"]
    assert first["why"] == "retracted" and second["why"].endswith("fitted")


@pytest.mark.parametrize("budget", range(3900, 4110, 30))
@pytest.mark.slow
def test_every_eviction_lists_what_it_took_whatever_the_exact_budget(budget):
    session, listed = session_of(user("Fix the build, please.")), []
    for number in range(40):
        extend(session, busy_steps(1, 90, name=f"s{number}_"))
        found = session.ask("explain", budget=budget, last_eviction=True)
        listed += [bool(found["items"])] if found["evicted_at"] else []
    assert listed and all(listed)

"""`explain` says at which eviction each item left, and why that item."""

import pytest

from keepline.schemas.errors import KeeplineError
from support.messages import assistant, busy_steps, extend, prose, session_of, step, user

BUDGET = 4000


def test_each_item_names_the_eviction_at_which_it_left():
    session, left = session_of(user("Fix the build, please.")), {}
    for events in zip(busy_steps(40)):
        found = extend(session, events).ask("explain", budget=BUDGET)
        for row in found["items"]:
            if row["level"] == "folded":
                left.setdefault(row["ref"], (found["evictions"], str(session.record.head)))
    assert {row["ref"]: (row["eviction"], row["left_at"]) for row in found["items"] if row["eviction"]} == left
    taken = session.ask("explain", budget=BUDGET, last_eviction=True)["items"]
    assert [row["ref"] for row in taken] == [ref for ref, (number, _) in left.items() if number == found["evictions"]]
    assert found["evictions"] > 3 and taken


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

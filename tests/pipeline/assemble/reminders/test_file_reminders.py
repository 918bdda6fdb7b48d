"""Reminders of file text."""

import pytest

from keepline.pipeline.assemble.policy import Policy
from support.messages import FORMATS, assistant, directive, extend, results, session_of, step, user
from support.prompts import assemble, last_eviction, text_in
from support.provider_items import events, result, said, server_use, told, use
from support.reminding import after_reading, edit, last_reminder, read, reminders_in

BUDGET = 12_000
FAILURE = "/app/billing.py:245: NameError: name 'billing_rate_20' is not defined"
WANTED = "order.total += billing_rate_20 * 4 * order.weight"


def failing(id="run", format="openai-chat"):
    return step(id, "Bash", {"command": "python -m app"}, FAILURE, format)


def just_evicted():
    """So that the next few steps are appended."""
    session = session_of(after_reading())
    while last_eviction(session, budget=BUDGET) != str(session.record.head):
        extend(session, read(f"pad{session.record.head}", f"pad{session.record.head}", functions=3))
    return session


@pytest.mark.parametrize("format", FORMATS)
def test_the_lines_that_an_error_points_to_come_back_as_a_tools_result(format):
    session = session_of(after_reading(format))
    assert WANTED not in text_in(assemble(session, BUDGET, format)["request"])
    reminder = last_reminder(assemble(extend(session, failing(format=format)), BUDGET, format))
    assert (
        "== /app/billing.py\n-- lines 241-252, as of ref 3; may have changed\ndef billing_task_20(order):\n" in reminder
    )
    assert WANTED in reminder and "billing_task_5(" not in reminder


@pytest.mark.parametrize(
    "cue",
    [
        step(
            "e",
            "Edit",
            {"file_path": "/app/new.py", "old_string": "x", "new_string": "billing_task_20(billing_rate_20)"},
            "Edited.",
            text="Next is billing_task_20.",
        ),
        [*assistant("Done."), *user("billing_task_20 in billing.py uses billing_rate_20 wrongly")],
    ],
)
def test_rare_names_in_a_step_or_in_a_persons_message_bring_their_lines_back(cue):
    assert WANTED in last_reminder(assemble(session_of(after_reading(), cue), BUDGET))


@pytest.mark.parametrize(
    "cue",
    [
        step("s", "Bash", {"command": "git status"}, "nothing to commit"),
        step("s", "Bash", {"command": "ruff check"}, "vendor/billing.py:245: line too long"),
        step("s", "keepline_search", {"query": "billing_rate_20"}, FAILURE),
        assistant("I will look at billing_task_20 and billing_rate_20 in billing.py."),
        assistant("", [("a", "Bash", {"command": "python -m app"}), ("b", "Bash", {"command": "ls"})])
        + results([("a", FAILURE)]),
    ],
    ids=["unrelated", "a namesake", "a recall", "an answer", "a step that lacks a result"],
)
def test_other_steps_get_none(cue):
    assert last_reminder(assemble(session_of(after_reading(), cue), BUDGET)) == ""


def test_a_small_file_comes_back_once_the_agent_names_it():
    small = step(
        "small", "Read", {"file_path": "/app/limits.toml"}, "[limits]\nmost = 12 # for each order of the day\n"
    )
    session = session_of(small, after_reading(), *(read(f"m{n}", f"more{n}", functions=8) for n in range(8)))
    assert "most = 12" not in text_in(assemble(session, BUDGET)["request"])
    naming = step("s", "Bash", {"command": "date"}, "Monday", text="Next I will change limits.toml.")
    assert "most = 12" in last_reminder(assemble(extend(session, naming), BUDGET))


def test_the_setting_turns_them_off():
    reply = assemble(session_of(after_reading(), failing(), policy=Policy(reminders=False)), BUDGET)
    assert reminders_in(reply) == []


def test_a_history_that_fits_gets_none():
    assert reminders_in(assemble(session_of(after_reading(), failing()), 100_000)) == []


def test_what_is_in_view_is_not_quoted_again():
    session = session_of(after_reading(), failing(), failing("again"))
    assert text_in(assemble(session, BUDGET)["request"]).count(WANTED) == 1
    lines = "".join(f"    order.total += billing_rate_20 * {n} * order.weight\n" for n in range(9))
    recalled = step("x", "keepline_expand", {"ref": "3"}, f"def billing_task_20(order):\n{lines}")
    assert text_in(assemble(session_of(after_reading(), recalled, failing()), BUDGET)["request"]).count(WANTED) == 1


def test_it_shows_the_text_as_an_edit_since_the_eviction_has_left_it():
    changed = edit("e", "billing", "billing_rate_20 * 7 * order.weight", "7 * order.volume")
    reminders = "".join(reminders_in(assemble(extend(just_evicted(), changed, failing()), BUDGET)))
    assert WANTED in reminders and "order.total += 7 * order.volume" in reminders
    assert "billing_rate_20 * 7" not in reminders


@pytest.mark.parametrize(
    "change",
    [
        step("c", "Bash", {"command": "rm /app/billing.py"}, ""),
        step("c", "Write", {"file_path": "/app/billing.py", "content": "pass\n"}, "Written."),
        directive("retract", ref="3"),
    ],
    ids=["deleted", "written anew", "retracted"],
)
def test_text_that_is_gone_does_not_come_back(change):
    assert WANTED not in text_in(assemble(extend(just_evicted(), change, failing()), BUDGET)["request"])


def test_it_is_bounded_however_much_a_step_points_to():
    everything = "\n".join(f"/app/billing.py:{12 * n + 2}: billing_rate_{n} billing_task_{n}" for n in range(40))
    session = session_of(after_reading(), step("g", "Bash", {"command": "ruff check"}, everything))
    added = session.ask("explain", budget=BUDGET)["reminders"][-1]
    assert added["after"] == str(session.record.head) and 300 < added["tokens"] < 0.08 * BUDGET


def test_it_keeps_its_bytes_until_the_next_eviction_and_then_goes():
    session = session_of(after_reading(), failing())
    before = assemble(session, BUDGET)["request"]["messages"]
    after = assemble(extend(session, step("s", "Bash", {"command": "date"}, "Monday")), BUDGET)["request"]["messages"]
    assert after[: len(before)] == before
    extend(session, *(read(f"later{n}", f"later{n}", functions=8) for n in range(8)))
    assert all("billing" not in one for one in reminders_in(assemble(session, BUDGET)))


def test_explain_and_weigh_tell_of_it():
    session = session_of(after_reading(), failing())
    found = session.ask("explain", budget=BUDGET, ref="3")
    (added,) = found["reminders"]
    assert (added["after"], added["refs"]) == (str(session.record.head), ["3"])
    assert added["why"] == "billing.py has lines that a result points to and has billing_rate_20"
    assert found["items"][0]["why"].endswith(f"the reminder after ref {session.record.head} quotes from it")
    assert session.ask("explain", budget=BUDGET, ref="1")["reminders"] == []
    assert abs(session.ask("weigh", budget=BUDGET)["sections"]["reminders"] - added["tokens"]) <= 1


def test_nothing_comes_between_the_calls_of_a_program_that_the_provider_runs():
    caller = {"type": "code_execution_20260120", "tool_id": "program"}
    call = use("t", "Bash", caller=caller) | {"input": {"command": "python -m app"}}
    running = events("anthropic", said(server_use("program", code="run()"), call), told(result("t", FAILURE)))
    assert last_reminder(assemble(session_of(after_reading("anthropic"), running), BUDGET, "anthropic")) == ""

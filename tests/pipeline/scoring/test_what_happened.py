"""The measures of what a prompt tells: each is met by any fair wording, and missed without one."""

import pickle

import pytest

from keepline.pipeline.scoring.commands import Act, intent_of
from keepline.pipeline.scoring.history import ChatHistory, RecordedMessage
from keepline.pipeline.scoring.measures import Scorer
from keepline.pipeline.scoring.prepared import PreparedHistory
from keepline.schemas import jsontext
from support.transcripts import call, result, said, user

FIRST, SECOND = "first_line = compute(total)", "second_line = compute(rest)"
ANSWER = "I changed the rounding so that halves go up, and added a test."
LATER_ANSWER = "The export works now too, and all sixteen steps are done."


def shell(id, command, output):
    return [call(id, "Bash", command=command), result(id, output)]


def figure(measure, messages, prompt):
    """For the last turn of `messages`, or for one that follows them."""
    turns = messages if messages[-1].get("tool_calls") else [*messages, said("next")]
    prepared = pickle.loads(
        pickle.dumps(PreparedHistory(ChatHistory("h", [RecordedMessage(message, {}) for message in turns])))
    )
    scorer = Scorer(prepared, 1000, keep_misses=True)
    scorer.score(prepared.turns[-1], {"messages": prompt})
    value = scorer.scores.figures()[measure]
    assert bool(value) == any(miss.measure == measure for miss in scorer.misses)
    return value


@pytest.mark.parametrize(
    ("name", "arguments", "paths"),
    [
        ("MultiEdit", {"file_path": "/a/b.py", "edits": []}, ["/a/b.py"]),
        ("str_replace_editor", {"command": "view", "path": "b.py"}, []),
        ("TodoWrite", {"todos": []}, []),
        ("apply_patch", {"input": "*** Begin Patch\n*** Update File: a.py\n*** Add File: b.py"}, ["a.py", "b.py"]),
        ("exec_command", {"cmd": "cd x && sed -i '' 's/a/b/' a.py; sed -n 1,9p b.py"}, ["a.py"]),
        ("Bash", {"command": "cat > a.py <<'EOF'\nrm b.py > c\nEOF\necho hi > /tmp/x 2>/dev/null"}, ["a.py"]),
    ],
)
def test_which_files_a_call_edits(name, arguments, paths):
    intent = intent_of(name, jsontext.dumps(arguments).decode())
    assert (intent.paths, intent.acts) == (paths, [])


def test_acts_and_checks_in_a_script():
    script = 'CI=1 go test ./... 2>&1 | tail; git commit -m "Say git push" && git push -u origin fix; git rm old.py'
    intent = intent_of("Bash", jsontext.dumps({"command": script}).decode())
    assert intent.checks == ["go test"]
    assert intent.acts == [Act("commit", "Say git push"), Act("push", "fix"), Act("deletion", "old.py")]


@pytest.mark.parametrize(("seen", "blind"), [(f"{FIRST}\n{SECOND}", 0), (FIRST, 1)])
def test_an_edit_is_blind_without_half_of_its_lines(seen, blind):
    messages = [
        *shell("a", "cat a.py", f"{FIRST}\n{SECOND}"),
        call("b", "Edit", file_path="a.py", old=f"{FIRST}\n{SECOND}"),
    ]
    assert figure("blind_edits", messages, [user(seen)]) == blind


@pytest.mark.parametrize(
    ("prompt", "bare", "overtaken"),
    [
        ([user("Fix it.")], 1, None),
        ([user("go on")], None, None),
        (
            [user("Fix it."), said(ANSWER[:50] + "…"), user("go on"), said("The export works…"), user("go on")],
            0.5,
            None,
        ),
        ([user("Fix it."), said(ANSWER)], 0, 1),
        ([said(ANSWER), said(LATER_ANSWER[:50])], None, 0),
        ([user("go on"), said(LATER_ANSWER), user("go on")], 0, 0),
    ],
)
def test_requests_and_their_answers(prompt, bare, overtaken):
    messages = [user("Fix it."), said(ANSWER), user("go on"), said(LATER_ANSWER), user("go on"), *shell("a", "ls", "")]
    assert figure("requests_without_outcome", messages, prompt) == bare
    assert figure("overtaken_answers", messages, prompt) == overtaken


@pytest.mark.parametrize(
    ("text", "unnamed"),
    [
        ("Files changed:\n  src/cart.py, ref 2", 0),
        ("I updated `cart.py`.", 0),
        ("Files changed:\n  other.py\nNames:\n  src/cart.py", 1),
        ("edited lib/cart.py.bak", 1),
        ("src/cart.py may have changed", 1),
        ("Please update src/cart.py.", 1),
    ],
)
def test_a_file_must_be_named_as_edited(text, unnamed):
    messages = [user("Please update src/cart.py."), call("a", "Write", file_path="/p/src/cart.py"), result("a", "ok")]
    assert figure("edits_not_named", messages, [user(text)]) == unnamed
    assert figure("edits_not_named", messages, messages[1:2]) == 0


@pytest.mark.parametrize(
    ("text", "unstated"),
    [("4be91c0 fix", 1), ("Committed as 4be91c0.", 0.5), ('git commit "Quote fields"\nPushed to fix.', 0)],
)
def test_acts_that_succeeded_must_be_stated(text, unstated):
    messages = [
        *shell("a", "git commit -m 'Quote fields'", "[fix 4be91c0] Quote fields"),
        *shell("b", "git push origin fix", ""),
        *shell("c", "rm a.py", "Exit code 1"),
    ]
    assert figure("acts_not_stated", messages, [user(text)]) == unstated


@pytest.mark.parametrize(
    ("shown", "hidden"),
    [
        (result("c", "[cut]\n1 failed, 5 passed"), 0),
        (user("pytest: FAILED"), 0),
        (user("pytest: passed"), 1),
        (result("a", "6 passed"), 1),
        (result("c", "[cleared]"), 1),
    ],
)
def test_the_newest_verdict_is_that_of_the_poll_that_saw_the_run_end(shown, hidden):
    messages = [
        *shell("a", "pytest", "6 passed"),
        *shell("b", "python -m pytest -q", "Process running with session ID 7"),
        call("c", "write_stdin", session_id=7),
        result("c", "Process exited with code 1\n1 failed, 5 passed"),
    ]
    assert figure("verdict_hidden", messages, [shown]) == hidden


def test_the_halves_depend_on_the_file_name_alone():
    halves = [ChatHistory(f"a/run{n}.jsonl", []).half for n in range(100)]
    assert halves == [ChatHistory(f"/b/c/run{n}.jsonl", []).half for n in range(100)]
    assert 35 < halves.count("tune") < 65


@pytest.mark.parametrize(
    ("name", "arguments", "blind"),
    [
        ("Edit", {"file_path": "a.py", "old_string": FIRST, "new_string": SECOND}, 0),
        ("Edit", {"file_path": "a.py", "old_string": SECOND, "new_string": FIRST}, 1),
        ("MultiEdit", {"file_path": "a.py", "edits": [{"oldText": SECOND, "newText": FIRST}]}, 1),
        (
            "replace_in_file",
            {"path": "a.py", "diff": f"<<<<<<< SEARCH\n{SECOND}\n=======\n{FIRST}\n>>>>>>> REPLACE"},
            1,
        ),
        (
            "apply_patch",
            {"input": f"*** Begin Patch\n*** Update File: a.py\n@@\n {FIRST}\n+{SECOND}\n*** End Patch"},
            0,
        ),
        (
            "apply_patch",
            {"input": f"*** Begin Patch\n*** Update File: a.py\n@@\n-{SECOND}\n+{FIRST}\n*** End Patch"},
            1,
        ),
        ("Write", {"file_path": "b.py", "content": SECOND}, None),
    ],
)
def test_only_the_lines_that_an_edit_must_find_can_make_it_blind(name, arguments, blind):
    messages = [*shell("a", "cat a.py", f"{FIRST}\n{SECOND}"), call("b", name, **arguments)]
    assert figure("blind_edits", messages, [user(FIRST)]) == blind

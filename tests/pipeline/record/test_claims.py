"""The record says that something happened, or failed, only on evidence for that very command."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepline.pipeline.record.notes import MAX_UNSETTLED, Notes
from support.noting import Noted

PASSES = "..\n2 passed in 0.02s\n"
FAILS = "Exit code 1\nFAILED test_tax.py::test_rate - assert 0\n1 failed in 0.03s\n"
REJECTED = "To host:inn.git\n ! [rejected]  dev -> dev (fetch first)\nerror: failed to push some refs to 'host:inn.git'"
RATES = "VAT = 20\nCITY_TAX = 3\n"


def sure(lines):
    return [line for line in lines or () if "unknown" not in line and "perhaps" not in line]


def written(noted=None, path="/inn/rates.py"):
    return (noted or Noted()).call("Write", {"file_path": path, "content": RATES}, "ok")


def edit(path, old="VAT = 20", new="VAT = 21"):
    return "Edit", {"file_path": path, "old_string": old, "new_string": new}


@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("git commit -am 'Add tax' 2>&1 | tail -4", "the hook objects"),
        ("git commit -am 'Add tax'; git status -s", "the hook objects\n M rates.py"),
        ("git commit -m 'Add tax' || true", "nothing to commit, working tree clean"),
        ("if [ -d old ]; then rm rates.py; git push; fi", ""),
        ("for f in $(cat stale); do rm rates.py; done", ""),
        ("true || rm rates.py", ""),
        ("rm rates.py 2>/dev/null; ls", ""),
        ("rm rates.py; ls", "rm: cannot remove 'rates.py': Permission denied"),
        ("git push origin dev && pytest", f"Exit code 1\n{REJECTED}"),
        ("git push origin dev 2>&1 | tail -1", REJECTED.rpartition("\n")[2]),
        ("git push --dry-run", "To host:inn.git\n   1a2b3c4..5d6e7f8  dev -> dev"),
        ("git push &", ""),
        ("pip install taxes && pytest", "Exit code 1\nERROR: No matching distribution found for taxes"),
        ("rm -r seeds && pytest", "The user doesn't want to proceed with this tool use."),
        ("rm -r seeds; pytest", "Command timed out after 2m 0s"),
        ("sleep 999; rm -r seeds; pytest", json.dumps({"output": "", "exit_code": -1})),
    ],
)
def test_an_act_that_failed_or_may_not_have_run_is_not_done(script, output):
    lists = Noted().sh(script, output).lists
    assert not sure(lists.get("acts")) and not sure(lists.get("files"))
    assert not any("FAILED" in line or "passed" in line for line in lists.get("checks", ()))


def test_a_call_that_the_host_flags_with_no_status_may_never_have_started():
    lists = Noted().sh("rm rates.py; pytest", "A policy blocks this.", error="true").lists
    assert not sure(lists["acts"]) and "checks" not in lists


def test_what_stands_before_a_failure_is_done_where_its_own_words_say_so():
    lists = Noted().sh("git commit -am Tax && git push", f"Exit code 1\n[dev 4be91c0] Tax\n{REJECTED}").lists
    assert lists["acts"] == ['1 git commit 4be91c0 "Tax"']
    assert lists["failures"] == ["1 git push: ! [rejected] dev -> dev (fetch first)"]


def test_a_push_of_unknown_outcome_is_not_counted_with_one_that_happened():
    lists = Noted().sh("git push").sh("git push >/dev/null 2>&1; ls").lists
    assert lists["acts"] == ["1 git push", "3 git push (outcome unknown)"]


@pytest.mark.parametrize(
    ("script", "output", "verdicts"),
    [
        ("ruff check -q .; pytest", f"F401 unused\n{PASSES}", ["outcome unknown", "passed"]),
        ("ruff check .; pytest", f"Found 1 error.\n{PASSES}", ["FAILED", "passed"]),
        ("pytest > run.log 2>&1; ruff check", "All checks passed!", ["outcome unknown", "passed"]),
        ("pytest > run.log 2>&1; tail -2 run.log", PASSES, ["passed"]),
        ("pytest >/dev/null; cat yesterday.log", PASSES, ["outcome unknown"]),
        ("ruff check && pytest none.py | tail", "All checks passed!\nno tests ran in 0.01s", ["passed", "no tests"]),
        ("pytest a | tail -1; pytest b | tail -1", "1 failed in 1s\n2 passed in 1s", ["FAILED", "passed"]),
        ("pytest a | tail -1; pytest b | tail -1", "2 passed in 1s\nKilled", ["outcome unknown"] * 2),
        ("jest | tail", "  ✓ shows 3 errors (2 ms)\nTests: 8 passed, 8 total", ["passed"]),
        ("npm test", "  ✓ shows 3 errors (2 ms)\nError: logged on purpose", ["passed"]),
        ("ruff check --fix | cat", "Found 2 errors (2 fixed, 0 remaining).", ["passed"]),
        ("ruff check | sed 1q; echo 'All checks passed!'", "F401 unused\nAll checks passed!", ["outcome unknown"]),
        ("make check | tail -1", PASSES, ["outcome unknown"]),
        ("go test ./... | head -1", "ok  \tinn/tax\t0.1s", ["outcome unknown"]),
        ("go vet ./... 2>&1 | head", "", ["passed"]),
        ("set -e; mypy .; pytest", "", ["passed", "passed"]),
        ("! pytest", "", ["FAILED"]),
    ],
)
def test_each_check_gets_a_verdict_from_its_own_evidence(script, output, verdicts):
    found = [line.partition(": ")[2] for line in Noted().sh(script, output).lists["checks"]]
    assert len(found) == len(verdicts) and all(map(str.startswith, found, verdicts)), found


def test_a_chain_of_checks_that_fails_blames_none_of_them_alone():
    [line] = Noted().sh("make lint && make test", "Exit code 2\nerror: too long").lists["checks"][-1:]
    assert line == "1 one of `make lint`, `make test`: FAILED, error: too long"


@pytest.mark.parametrize(
    "scripts",
    [
        ["cd ../spa && pytest"],
        ["cd /inn/spa", "pytest"],
        ["pytest tests/spa"],
        ["git stash -q && pytest; git stash pop -q"],
        ["git stash", "pytest"],
        ["git checkout main && pytest; git checkout -"],
        ["test -f flag && pytest; ls"],
    ],
)
def test_a_failure_is_not_erased_by_another_run(scripts):
    noted = written(Noted().sh("cd /inn/bar && pytest", FAILS))
    for script in scripts:
        noted.sh(script, PASSES if "pytest" in script and "flag" not in script else "")
    assert noted.lists["checks"][0].startswith("1 pytest (in /inn/bar): FAILED")


def test_a_failure_is_replaced_by_the_same_check_where_the_shell_has_stayed():
    noted = Noted().sh("cd /inn/bar && pytest", FAILS).sh("pytest", PASSES)
    assert noted.lists["checks"] == ["3 pytest (in /inn/bar): passed, 2 passed in 0.02s"]


def test_commands_are_shown_as_they_were_written():
    noted = Noted().sh("lint", "Exit code 127\nbash: lint: command not found").sh("mise exec -- lint")
    assert noted.sh("mypy 'my app'; CI=1 pytest", "Success: no issues found").lists["checks"] == [
        "1 lint: FAILED, bash: lint: command not found",
        "3 mise exec -- lint: passed",
        "5 mypy 'my app': passed, Success: no issues found",
        "5 CI=1 pytest: passed",
    ]


def test_a_host_that_tells_no_status_is_believed_once_it_has_marked_a_failure():
    noted = Noted().sh("./deploy.sh east", "sent", "bash").sh("ls x", "Command exited with code 2", "bash")
    assert noted.sh("./deploy.sh west", "sent", "bash").lists["acts"] == [
        "1 ./deploy.sh east (outcome unknown)",
        "5 ./deploy.sh west",
    ]


@pytest.mark.parametrize(("error", "list_name"), [("false", "acts"), ("true", "failures")])
def test_a_publisher_may_say_how_a_call_ended(error, list_name):
    lists = Noted().sh("./deploy.sh", "sent", "bash", error=error).lists
    assert list(lists) == [list_name] and sure(lists[list_name])


def test_a_command_that_an_operator_calls_repeatable_is_no_act():
    rules = 'command = [{ name = "preview", commands = ["make deploy-preview"], idempotency = "repeatable" }]'
    assert Noted(rules).sh("make deploy-preview && git push").lists == {"acts": ["1 git push"]}
    assert Noted().sh("make deploy-preview").lists == {"acts": ["1 make deploy-preview"]}


@pytest.mark.parametrize(
    ("output", "lists"),
    [
        ("[dev 4be91c0] Tax", {"acts": ['1 git commit 4be91c0 "Tax"']}),
        ("Exit code 1\nthe hook objects", {"failures": ["1 git commit -m Tax: the hook objects"]}),
    ],
)
def test_a_result_that_comes_after_the_users_next_message_settles_its_call(output, lists):
    noted = Noted()
    [id] = noted.ask(("Bash", {"command": "git commit -m Tax"}))
    assert noted.say("How is it going?").lists == {"acts": ["1 git commit -m Tax (outcome unknown)"]}
    noted.answer(id, output)
    assert noted.lists == lists


def test_a_command_that_is_sent_to_the_background_has_not_passed_until_the_host_says_so():
    noted = Noted().call(
        "Bash", {"command": "pytest", "run_in_background": True}, "Command running in background with ID: b7"
    )
    assert noted.lists["checks"] == ["1 pytest: started, and not seen to end"]
    summary = '<summary>Background command "pytest" failed with exit code 1</summary>'
    noted.say(f"<task-notification>\n<task-id>b7</task-id>\n{summary}\n</task-notification>")
    assert noted.lists["checks"] == ["3 pytest: FAILED, exit code 1"]


def test_the_notes_stay_bounded_and_can_be_saved_with_calls_still_open():
    noted = written()
    for n in range(2 * MAX_UNSETTLED):
        noted.ask(("Bash", {"command": f"cd d{n} && git push"}))
    saved = msgspec.msgpack.decode(msgspec.msgpack.encode(noted.notes), type=Notes)
    assert saved == noted.notes and len(saved.unsettled) == MAX_UNSETTLED


def test_files_of_one_name_in_two_folders_stay_two_files():
    noted = Noted().sh("cd /inn/bar").sh("cat app/rates.py", RATES).sh("cd ../spa").call(*edit("/inn/spa/app/rates.py"))
    assert noted.passages() == [("/inn/bar/app/rates.py", 1, RATES.splitlines(), False)]
    noted.sh("cd /inn/bar").sh("rm app/rates.py")
    assert noted.lists["files"] == ["/inn/spa/app/rates.py +1 -1, ref 7", "/inn/bar/app/rates.py deleted, ref 11"]


@pytest.mark.parametrize(
    ("tool", "output", "path"),
    [
        ("Bash", "", "/inn/bar/rates.py"),
        ("Bash", "Shell cwd was reset to /inn", "/inn/rates.py"),
        ("Bash", "Exit code 1\nbash: cd: /inn/bar: No such file or directory", "rates.py"),
        ("exec_command", "", "rates.py"),
        ("bash", "", "<maybe:/inn/bar>/rates.py"),
    ],
)
def test_a_cd_is_followed_to_the_next_call_only_where_the_shell_keeps_it(tool, output, path):
    assert Noted().sh("cd /inn/bar", output, tool).sh("cat rates.py", RATES, tool).passages()[0][0] == path


def test_a_script_that_does_not_parse_may_have_left_the_shell_anywhere():
    noted = Noted().sh("cd /inn/bar").sh("for n in ; do ls; done; cd ../spa").sh("cat rates.py", RATES)
    assert noted.passages()[0][0] == "<folder-1-of-ref-3>/rates.py"


def test_a_relative_and_an_absolute_path_are_one_file_once_the_host_has_named_the_folder():
    def lines(noted):
        return [lines for _, _, lines, _ in noted.sh("cat rates.py", RATES).call(*edit("/inn/rates.py")).passages()]

    assert lines(Noted()) == []
    assert lines(Noted().say("<environment_context>\n<cwd>/inn</cwd>")) == [["VAT = 21", "CITY_TAX = 3"]]


@pytest.mark.parametrize(
    "text",
    ["floors:\n  12: roof bar\n  other: rooms", "200: fine\n201: made\n202: queued", "1: ann\n2: bo", "7\tann\n8\tbo"],
)
def test_a_files_own_numbers_are_not_taken_for_line_numbers(text):
    passages = Noted().call("read_file", {"path": "data.yaml"}, text).passages()
    assert passages in ([], [("data.yaml", 1, text.split("\n"), False)])


def test_text_is_forgotten_when_the_host_says_that_somebody_else_has_changed_it():
    notice = (
        "<system-reminder>\nNote: /inn/rates.py was modified, either by the user or by a linter.\n</system-reminder>"
    )
    refusal = "<tool_use_error>File has been modified since read, either by the user or by a linter.</tool_use_error>"
    assert written().passages()
    assert not written().say(notice).passages()
    assert not written().sh("ls", f"rates.py\n{notice}").passages()
    assert not written().call(*edit("/inn/rates.py"), refusal).passages()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize(
    "other", [("Read", {"file_path": "/inn/rates.py"}), ("Write", {"path": "a", "content": RATES})]
)
def test_text_is_in_doubt_after_a_script_of_the_same_turn(order, other):
    noted = Noted()
    ids = noted.ask(other, ("Bash", {"command": "./tidy.sh"}))
    for number in order:
        noted.answer(ids[number], (RATES, "")[number])
    assert [is_doubted for *_, is_doubted in noted.passages()] == [True]
    assert [is_doubted for *_, is_doubted in written(noted, "/inn/new.py").passages()] == [True, False]


def test_text_is_in_doubt_after_a_commit_whose_hook_may_have_formatted_it():
    assert written().sh("git commit -am Tax", "[dev 4be91c0] Tax").passages()[0][3]


@pytest.mark.parametrize(
    ("script", "line"),
    [
        ("cat >> /inn/rates.py <<'END'\nA = 1\nB = 2\nEND", "written, 4 lines, ref 3"),
        ("echo 'A = 1' >> /inn/rates.py", "edited, ref 3"),
        ("sed -i 1d /inn/rates.py", "edited, ref 3; that edit may have matched nothing"),
        ("cat > /inn/rates.py <<END\nA = $(seq 9)\nEND", "edited, ref 3"),
    ],
)
def test_a_files_lines_are_counted_only_while_every_change_to_it_is_known(script, line):
    noted = written().sh(script)
    assert noted.lists["files"] == [f"/inn/rates.py {line}"] and not noted.passages()


@pytest.mark.parametrize(
    ("script", "change"),
    [
        ("sed -i s/a/b/ a.py", "edited if anything matched"),
        ("sed -i s/a/b/ a.py && sed --in-place /c/d a.py", "edited if anything matched"),
        ("perl -pi -e s/a/b/ a.py", "edited if anything matched"),
        ("sed -i s/a/b/ a.py && echo c >> a.py", "edited"),
        ("sed s/a/b/ b.py > a.py", "edited"),
        ("cp b.py a.py", "edited"),
    ],
)
def test_a_command_that_succeeds_without_a_match_is_not_known_to_have_edited(script, change):
    assert Noted().sh(script).lists["files"] == [f"a.py {change}, ref 1"]


def test_a_replacement_of_every_match_is_not_counted_as_one():
    tool, arguments = edit("a.py")
    assert Noted().call(tool, arguments | {"replace_all": True}).lists["files"] == ["a.py edited, ref 1"]


def test_a_tag_refers_to_a_files_text_and_does_not_hold_it():
    text = "".join(f"line {n} of the file\n" for n in range(1000))
    noted = Noted().sh(f"cat > a.txt <<'END'\n{text}END").call("write_file", json.dumps({"path": "b", "content": text}))
    assert [len(lines) for _, _, lines, _ in noted.passages()] == [1000, 1000]
    assert all(len(msgspec.msgpack.encode(item.reading)) < 800 for item, _ in noted.session.memory.stored)


def test_calls_whose_details_do_not_fit_in_their_tag_claim_nothing_and_leave_no_old_text():
    noted = written()
    script = "rm /inn/rates.py" + "; for a in b; do ls; done" * 60
    for id in noted.ask(*[("Bash", {"command": script})] * 120)[:2]:
        noted.answer(id, "")
    assert noted.session.memory.item(3).reading.parts[0].purpose.is_left_out
    assert not noted.passages() and "acts" not in noted.lists and not sure(noted.lists["others"])


_SCRAPS = [
    *"(){};|&!><`'\"\n\ud800",
    *["&&", "||", ">>", "2>&1", "<<E", "\nE\n", "$(", "[[", "]]", "if", "then", "else", "fi", "for", "do", "done"],
    *["cd a", "cd", "exit", "exec", "set -e", "git commit", "rm a", "mv a b", "cat a", "pytest", "git checkout"],
    *["bash -c", "xargs", "f()", "X=1", "sed -n 1p a", "apply_patch"],
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(_SCRAPS), max_size=12), st.sampled_from(["", FAILS, PASSES, REJECTED, "\ud800"]))
@pytest.mark.slow
def test_any_script_can_be_noted_and_saved(scraps, output):
    noted = written().sh(" ".join(scraps), output)
    assert not any(item.rejected for item, _ in noted.session.memory.stored)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(noted.notes), type=Notes) == noted.notes


@pytest.mark.parametrize("depth", [40, 99, 300])
@pytest.mark.parametrize("frame", ["( ls | {} )", "if ls; then {}; fi", "echo $({})"])
def test_a_script_that_is_nested_deeply_still_casts_doubt(frame, depth):
    script = "./tidy.sh"
    for _ in range(depth):
        script = frame.format(script)
    assert written().sh(script).passages()[0][3]


@pytest.mark.parametrize(
    "script", ["find . -name '*.go' -exec sed -i s/v5/v6/ {} +", "grep -rl v5 | xargs sed -i s/v5/v6/"]
)
def test_an_edit_that_names_no_file_is_told_as_a_command(script):
    (line,) = Noted().sh(script).lists["others"]
    assert "sed -i s/v5/v6/" in line


@pytest.mark.parametrize(
    ("script", "verb"), [("rm app/rates.py", "deleted"), ("mv app/rates.py b.py", "moved to b.py")]
)
def test_a_file_is_in_doubt_once_a_path_that_may_be_its_own_has_gone(script, verb):
    assert written(path="/inn/app/rates.py").sh(script).lists["files"][0].endswith(f"; then perhaps {verb} at ref 3")


def test_entering_a_mode_of_the_host_is_no_act():
    assert "acts" not in Noted().call("EnterPlanMode", {}, "Entered plan mode.").lists

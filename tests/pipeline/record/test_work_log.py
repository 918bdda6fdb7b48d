"""What the work log says was done."""

import json

import pytest

from support.messages import assistant, busy_steps, prose, session_of, step, user
from support.prompts import assemble, log_of, text_in

_ids = iter(range(10**6))


def call(tool, arguments, result="ok"):
    return step(f"c{next(_ids)}", tool, arguments, result)


def sh(command, result=""):
    return call("Bash", {"command": command}, result)


def edit(path, old="a = 1", new="a = 2\nb = 3", result="ok"):
    return call("edit", {"path": path, "old_string": old, "new_string": new}, result)


def lists(*steps, budget=8000):
    """Each list of the log by the first word of its heading, once all these steps have left."""
    reads = [call("read_file", {"path": f"m{n}.py"}, prose(f"m{n}", 500)) for n in range(24)]
    found, heading = {}, ""
    for line in log_of(assemble(session_of(user("Fix the exporter."), *steps, *reads), budget)).split("\n"):
        if line.endswith(":") and not line[0].isdigit():
            heading = line.split()[0].strip(",:")
        else:
            found.setdefault(heading, []).append(line)
    return found


def test_files_are_listed_once_with_what_became_of_them_and_the_ref_of_the_change():
    patch = "*** Begin Patch\n*** Add File: new.py\n+x = 1\n+y = 2\n*** Delete File: old.py\n*** End Patch"
    steps = edit("a.py"), edit("a.py", "b = 3", "b = 4"), call("apply_patch", {"input": patch})
    others = sh("sed -i s/a/b/ c.py"), sh("mv d.py e.py"), edit("f.py", result="Error: old_string not found")
    assert lists(*steps, *others)["Files"] == [
        "a.py +3 -2, ref 4",
        "new.py new, 2 lines, ref 6",
        "old.py deleted, ref 6",
        "c.py edited if anything matched, ref 8",
        "d.py moved to e.py, ref 10",
    ]


def test_acts_are_listed_without_their_surroundings_and_checks_never_among_them():
    message = "\"$(cat <<'EOF'\nQuote the fields\n\nThey may hold commas.\nEOF\n)\""
    found = lists(
        sh(f"cd /srv/shop && git add -A && git commit -m {message}", "[fix 4be91c0] Quote the fields\n 1 file changed"),
        sh("cd /srv/shop && GIT_TRACE=0 git push origin fix 2>&1 | tail -3", " * [new branch]  fix -> fix"),
        sh("gh pr create --fill", "https://example.com/shop/pull/7"),
        sh("pip install openpyxl"),
        call("send_invoice", {"customer": "Harbour Books"}, "sent as 20417"),
        *(sh(f"cd /srv/shop && npm run check -- --only part{n}", prose(f"part{n}", 100)) for n in range(40)),
    )
    assert found["Done"] == [
        '2 git commit 4be91c0 "Quote the fields"',
        "4 GIT_TRACE=0 git push origin fix",
        "6 gh pr create --fill → https://example.com/shop/pull/7",
        "8 pip install openpyxl",
        "10 send_invoice Harbour Books: sent as 20417",
    ]


def test_an_act_without_a_result_is_not_called_done_or_failed():
    push = assistant("", [("lost", "bash", {"command": "git push"})]) + user("Are you there?")
    assert lists(push)["Done"] == ["2 git push (outcome unknown)"]


@pytest.mark.parametrize(
    ("command", "output", "verdict"),
    [
        (
            "pytest",
            "FAILED test_dates - TypeError\n1 failed, 51 passed",
            "FAILED, 1 failed, 51 passed: FAILED test_dates",
        ),
        ("pytest -q | tail -1", "\x1b[31m2 failed\x1b[0m, 3 passed", "FAILED, 2 failed, 3 passed"),
        ("pytest", "===== 52 passed in 1.2s =====", "passed, 52 passed in 1.2s"),
        ("cargo test", "test result: ok. 4 passed; 0 failed", "passed"),
        ("go vet ./...", "Exit code 1\nmain.go:3:9: undefined: fmt", "FAILED, main.go:3:9: undefined: fmt"),
        ("./gradlew test", json.dumps({"output": "done", "exit_code": 0}), "passed"),
        ("make lint | head", json.dumps({"output": "checking", "exit_code": 0}), "outcome unknown; no error"),
    ],
)
def test_a_check_gets_the_verdict_that_its_output_supports(command, output, verdict):
    (line,) = lists(sh(command, output))["Latest"]
    assert line.partition(": ")[2].startswith(verdict)


def test_only_the_newest_run_counts_and_later_edits_are_noted():
    assert lists(sh("pytest", "1 failed"), edit("a.py"), sh("pytest", "3 passed"), edit("a.py"))["Latest"] == [
        "6 pytest: passed, 3 passed (before later edits)"
    ]


def test_a_narrower_run_does_not_clear_a_failure():
    found = lists(sh("pytest", "2 failed"), edit("a.py"), sh("pytest -k dates", "1 passed"))["Latest"]
    assert ["FAILED" in line for line in found] == [True, False]


def test_a_command_in_the_background_is_joined_to_the_poll_that_saw_it_end():
    def started(command, number):
        return call(
            "exec_command", {"cmd": command}, f"Wall time: 1\nProcess running with session ID {number}\nOutput:\n"
        )

    def ended(number, output):
        return call(
            "write_stdin", {"session_id": number}, f"Wall time: 1\nProcess exited with code 1\nOutput:\n{output}"
        )

    starts = started("go test ./...", 7), started("git push", 8), started("npm test", 9)
    found = lists(*starts, ended(7, "--- FAIL: TestSync"), ended(8, "error: rejected"))
    assert found["Latest"] == [
        "6 npm test: started, and not seen to end",
        "9 go test ./...: FAILED, --- FAIL: TestSync",
    ]
    assert found["Failed"] == ["4 git push: error: rejected"] and "Done" not in found


def test_a_failure_stays_until_the_same_command_has_succeeded():
    failure = sh("pip install xlwt-next", "Exit code 1\nERROR: No matching distribution found")
    assert lists(failure)["Failed"] == ["2 pip install xlwt-next: ERROR: No matching distribution found"]
    assert "Failed" not in lists(failure, sh("pip install xlwt-next", "installed"))


def test_a_look_up_has_its_arguments_and_its_title():
    invoice = call("get_invoice", {"id": 20417}, json.dumps({"total": 9, "title": "Harbour Books, March"}))
    assert lists(invoice)["Looked"] == ['3 get_invoice 20417: "Harbour Books, March"']


def test_a_task_list_that_is_kept_call_by_call_shows_where_each_task_stands():
    made = [call("TaskCreate", {"subject": name}, f"Task #{n} created") for n, name in enumerate(("Parse", "Write"), 1)]
    done = call("TaskUpdate", {"taskId": "1", "status": "completed"})
    assert lists(*made, done)["Your"] == ["#2 Write (pending)", "#1 Parse (completed)"]


def test_a_list_that_does_not_fit_says_how_many_it_left_out():
    commits = [sh(f"git commit -m 'Change number {n}'") for n in range(200)]
    log = log_of(assemble(session_of(user("Commit it all."), *commits, busy_steps(20)), 6000))
    assert "Change number 199" in log and f"({200 - log.count('Change number')} earlier left out):" in log


def test_strings_are_listed_without_sentence_ends_and_remains_of_escapes():
    text = "It fails sometimes. See conf/rare.toml. Raw: 'first\\nline_four' at https://example.com/a_b"
    names = " ".join(lists(call("grep", {"pattern": "x"}, text))["Other"]).split()
    assert {"conf/rare.toml", "line_four", "https://example.com/a_b"} <= set(names)
    assert not {"sometimes.", "conf/rare.toml.", "nline_four", "//example.com/a_b"} & set(names)


def test_names_that_mean_nothing_later_are_not_listed():
    noise = "__________ 0xc000a1b2c3 -rw-r--r-- t.Fatalf .Close 120-135 10-second ...rest 2031-04-05T06:07:08.123456"
    places = "</usage_note>\n--- a/src/old.py\n+++ b/src/old.py\nlib/hit.py:7:x\nlib/hit.py-8-y"
    kept = "1.24.11 555-0142 4830127 48.856613 0x80070005 0x52908400098527886e0f7030 q.MaxRetries fix/slow-start"
    names = " ".join(lists(call("grep", {"pattern": "x"}, f"{noise}\n{places}\n{kept}"))["Other"]).split()
    assert {name for name in names if ":" not in name} >= {*kept.split(), "src/old.py", "lib/hit.py"}
    left = ("___", "0xc", "-rw", "Fatalf", "Close", "120-", "second", "rest", "2031", "123456", "usage", "/src", "py-8")
    assert not [name for name in names if any(piece in name for piece in left)]


def test_keepline_does_not_claim_a_change_that_it_does_not_know_of():
    session = session_of(user("Review the modules."))
    for n in range(30):
        for body, headers in call("grep", {"pattern": "x", "path": "m.py"}, prose("hit", 300)) + sh("python -c 1", "1"):
            session.add(body, headers)
        assert "has changed" not in text_in(assemble(session, 4000 + n % 2))


def test_a_refused_call_is_named_without_the_hosts_order_to_stop():
    refusal = "The user doesn't want to proceed with this tool use. STOP what you are doing and wait."
    found = lists(sh("pytest", refusal), edit("a.py", result=f"{refusal} To go on, the user said:\nUse b.py."))
    assert found["Failed"] == [
        "2 pytest: refused or interrupted by the user",
        "4 edit a.py: refused or interrupted by the user, with a reason at ref 5",
    ]
    assert "Latest" not in found and "Files" not in found


def test_a_deleted_folder_says_where_it_was_and_what_became_of_its_files():
    found = lists(edit("/srv/out/a.py"), sh("cd /srv && rm -rf out"), edit("/srv/out/b.py"))
    assert found["Done"] == ["4 rm -rf out (in /srv)"]
    assert found["Files"] == [
        "/srv/out/a.py +2 -1, ref 2; then its folder was deleted at ref 4",
        "/srv/out deleted, ref 4; then filled again at ref 6",
        "/srv/out/b.py +2 -1, ref 6",
    ]


def test_a_check_that_passes_only_with_other_settings_does_not_hide_the_one_that_failed():
    found = lists(sh("pytest", "1 failed"), edit("a.py"), sh("env NO_SIGNING=1 pytest", "9 passed"))
    assert found["Latest"] == [
        "2 pytest: FAILED, 1 failed (before later edits)",
        "6 env NO_SIGNING=1 pytest: passed, 9 passed",
    ]


def test_a_check_that_was_cut_off_has_no_verdict():
    assert lists(sh("npm test", "Error in the debugger\n\nCommand aborted"))["Latest"] == ["2 npm test: did not finish"]


def test_a_commit_that_succeeds_clears_the_one_that_failed():
    failed = sh("git commit -m One", "Error: Exit code 128\nfatal: cannot sign")
    assert "fatal: cannot sign" in lists(failed)["Failed"][0]
    assert "Failed" not in lists(failed, sh("git commit -m Two", "[main 4be91c0] Two"))


def test_a_command_that_fails_in_the_background_is_a_failure():
    start = call("exec_command", {"cmd": "./probe far"}, "Process running with session ID 7\nOutput:\n")
    poll = call("write_stdin", {"session_id": 7, "chars": ""}, "Process exited with code 1\nOutput:\nerror: no access")
    found = lists(start, poll)
    assert found["Failed"] == ["2 ./probe far: error: no access"] and "Also" not in found


@pytest.mark.parametrize(
    ("program", "listed"),
    [
        ("p = 'a.py'\ns = open(p).read()\nopen(p, 'w').write(s.upper())", ["a.py edited if anything matched, ref 2"]),
        ("print(open('src/a.py').read())", None),
        ("open('b.txt', 'w').write(open('a.txt').read())", None),
    ],
)
def test_an_inline_program_that_writes_the_only_file_it_names_is_listed_with_it(program, listed):
    assert lists(sh(f"python3 - <<'EOF'\n{program}\nEOF")).get("Files") == listed


def test_timings_in_a_result_are_not_worth_a_place_among_the_names():
    names = " ".join(lists(call("bash", {"command": "./bench"}, "parse_all 4.286s on 1.24.11"))["Other"])
    assert "parse_all" in names and "1.24.11" in names and "4.286s" not in names


def test_deleting_a_file_says_nothing_of_a_folder_with_the_same_name():
    found = lists(edit("/srv/cmd/shop/main.go"), sh("rm ./shop"), edit("/srv/cmd/shop/cart.go"))
    assert not any("then" in line for line in found["Files"])


def test_a_script_that_failed_is_one_failure_and_blames_no_single_command():
    error = f"Error: Exit code 1\nerror: {'sync: ' * 40}unsupported scheme"
    found = lists(sh("git push origin main && ./sync far && rm -rf out", error))
    [line] = found["Failed"]
    assert line.startswith("2 one of `git push origin main`, `./sync far`: error: sync")
    assert found["Done"] == ["2 git push origin main (outcome unknown)"]
    assert line.endswith("unsupported scheme")


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        ("testing: warning: no tests to run\nPASS\nok  \tshop\t0.1s [no tests to run]", "no tests ran"),
        ("ok  \tshop\t0.1s [no tests to run]\nok  \tshop/cart\t0.2s", "passed"),
    ],
)
def test_a_run_that_found_no_test_has_not_passed(output, verdict):
    assert lists(sh("mise exec -- go test -run Cart ./...", output))["Latest"] == [
        f"2 mise exec -- go test -run Cart ./...: {verdict}"
    ]


def test_a_subagents_job_is_not_called_a_look_up():
    found = lists(call("Agent", {"description": "Rename the fields", "prompt": "Rename them."}, "All renamed."))
    assert found["Handed"] == ["3 Agent Rename the fields"] and "Looked" not in found

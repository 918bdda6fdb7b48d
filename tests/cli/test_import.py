"""Folders, files that cannot be read whole, and a log's times and usage, against a real stack."""

import gzip
import json
from functools import partial

import pytest
import zstandard

from keepline.client import BlockingClient
from support.command import keepline, keepline_json
from support.host_logs import claude, codex, copilot
from support.transcripts import as_lines, said, text, user

FOREIGN = {"role": "user", "text": "Why is the build red?"}


@pytest.fixture
def run(stack):
    return partial(keepline, url=stack.url)


@pytest.fixture
def session(stack, name):
    with BlockingClient.connect(stack.url) as client:
        yield partial(client.session, name)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "one.jsonl").write_bytes(as_lines(user("first")))
    (tmp_path / "two.json").write_text(json.dumps([{"role": "user", "parts": [{"text": "second"}]}]))
    (tmp_path / "package.json").write_text('{"name": "app"}')
    return tmp_path


def test_a_folder_gives_a_session_for_each_file(stack, folder, session, name):
    found = keepline_json("import", folder, "--agent", name, "--json", url=stack.url)
    assert [(row["session"], row["added"]) for row in found["sessions"]] == [("app/one", 1), ("two", 1)]
    assert "package.json" in found["notes"][0]
    assert session("two").assemble(8000).request["messages"] == [user("second")]


@pytest.mark.slow
def test_one_bad_file_stops_a_folder_before_anything_is_stored_unless_a_part_will_do(run, folder, session, name):
    (folder / "z.jsonl").write_bytes(as_lines(user("fine"), FOREIGN))
    (folder / "two.jsonl").write_bytes(as_lines(user("a namesake")))
    errors = run("import", folder, "--agent", name, "--session", "old", status=1).stderr.decode()
    assert "z.jsonl: line 2: the field 'text' holds content" in errors
    assert "the session 'old/two' would also come from" in errors
    assert [session(each).state().head for each in ("old/app/one", "old/z")] == ["0", "0"]

    run("import", folder, "--agent", name, "--session", "old", "--partial", status=1)
    assert session("old/app/one").read("1") == "first"
    assert [rejection.ref for rejection in session("old/z").state().rejected] == ["2"]


@pytest.mark.parametrize("way", ["publish", "sync"])
def test_a_foreign_message_is_kept_and_every_prompt_says_why_it_is_missing(session, way):
    one = session("s")
    one.publish(FOREIGN) if way == "publish" else one.sync([FOREIGN])
    one.publish(user("Hello?"))
    assert "ref 1 was rejected: the field 'text' holds content" in one.assemble(8000).warnings[0]
    assert json.loads(one.read_raw("1")) == FOREIGN


@pytest.mark.slow
def test_times_and_usage_survive_import_export_and_import(run, name):
    reply = said([text("hi")]) | {"model": "claude-sonnet-4-5", "usage": {"input_tokens": 9, "output_tokens": 2}}
    log = as_lines(
        {"type": "user", "message": user("go")},
        {"type": "assistant", "timestamp": "2026-03-01T12:00:00Z", "message": reply},
    )
    run("import", "-", "--agent", name, "--session", "a", stdin=log)
    exported = run("export", name, "a").stdout
    run("import", "-", "--agent", name, "--session", "b", stdin=exported)
    assert run("export", name, "b").stdout.splitlines()[1:] == exported.splitlines()[1:]
    asked, answered = (json.loads(line)["headers"] for line in exported.splitlines()[1:])
    assert asked["Keepline-Time"] > answered["Keepline-Time"] == "2026-03-01T12:00:00.000Z"
    assert json.loads(answered["Keepline-Paid"]) == reply["usage"]
    assert json.loads(answered["Keepline-Request"])["answered_by"] == reply["model"]


def paid_by_session(stack, agent):
    rows = keepline_json("sessions", agent, "--json", url=stack.url)
    return {row["session"]: row["usage"] and row["usage"]["input"] for row in rows}, rows


@pytest.mark.slow
def test_a_copied_call_is_billed_once_within_an_import_and_across_imports(run, stack, name, tmp_path):
    (tmp_path / "a-fork.jsonl").write_bytes(as_lines(*codex([1, 2, 3], session="fork", parent="s")))
    (tmp_path / "parent.jsonl").write_bytes(as_lines(*codex([1])))
    (tmp_path / "parent.jsonl.zst").write_bytes(zstandard.compress(as_lines(*codex([1, 2]))))
    (tmp_path / "claude.jsonl.gz").write_bytes(gzip.compress(as_lines(*claude([1]))))
    assert "no cost here: 2" in run("import", tmp_path, "--agent", name).stderr.decode()
    (tmp_path / "later").mkdir()
    (tmp_path / "later" / "fork.jsonl").write_bytes(as_lines(*codex([1, 2, 4], session="later", parent="s")))
    (tmp_path / "later" / "resumed.jsonl").write_bytes(as_lines(*claude([1, 5])))
    run("import", tmp_path / "later", "--agent", name)
    paid, rows = paid_by_session(stack, name)
    assert paid == {"parent": 3000, "a-fork": 3000, "fork": 4000, "claude": 1000, "resumed": 5000}
    assert {(row["host"], row["project"]) for row in rows} == {("codex", None), ("claude-code", "/srv/dépôt")}


@pytest.mark.slow
def test_a_copilot_log_is_named_after_its_folder_and_a_torn_line_needs_partial(run, stack, name, tmp_path):
    log = tmp_path / "events.jsonl"
    log.write_bytes(as_lines(*copilot([1])) + b"{oops\n" + as_lines(*copilot([2])))
    assert "line 5" in run("import", log, "--agent", name, status=1).stderr.decode()
    assert "1 record left out" in run("import", log, "--agent", name, "--partial", status=1).stderr.decode()
    assert paid_by_session(stack, name)[0] == {f"{tmp_path.name}/events": 3000}


@pytest.mark.slow
def test_a_subagents_log_is_imported_even_if_its_parents_is_empty(run, stack, name, tmp_path):
    (tmp_path / "a" / "subagents").mkdir(parents=True)
    (tmp_path / "a.jsonl").touch()
    (tmp_path / "a" / "subagents" / "agent-x.jsonl.gz").write_bytes(gzip.compress(as_lines(*claude([1]))))
    run("import", tmp_path, "--agent", name)
    assert paid_by_session(stack, name)[0] == {"a/agent-x": 1000}

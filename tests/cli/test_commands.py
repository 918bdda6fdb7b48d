"""`import`, `context`, `expand`, `search`, `explain`, `sessions` and `demo`, as processes against a real stack."""

import json
import subprocess
from functools import partial
from pathlib import Path

import pytest

from keepline.client import BlockingClient
from support import messages
from support.command import KEEPLINE, keepline, keepline_json, on_a_terminal
from support.messages import user
from support.prompts import faults
from support.reminding import exchange, small_talk

pytestmark = pytest.mark.slow

EVENTS = messages.system("Be brief.") + messages.user("为什么构建失败了？ Find out why.") + messages.busy_steps(20)
HISTORY = [body for body, _ in EVENTS]
ESCAPES = "\x1b]0;TITLE\x07\x1b[2J\x9b31m\u202e[bold]markup[/bold] :smile:"


def lines(history):
    return "".join(json.dumps(message, ensure_ascii=False) + "\n" for message in history)


@pytest.fixture(scope="module")
def run(stack):
    return partial(keepline, url=stack.url)


@pytest.fixture(scope="module")
def ask(stack):
    return partial(keepline_json, url=stack.url)


@pytest.fixture(scope="module")
def sessions(stack):
    with BlockingClient.connect(stack.url) as client:
        yield client.session


@pytest.fixture(scope="module")
def imported(run):
    run("import", "-", "--agent", "reader", "--session", "run 1.0", stdin=lines(HISTORY).encode())
    return ("reader", "run 1.0")


@pytest.fixture
def add(ask, tmp_path, name):
    """Imports a file's content into the test's session, and gives the row for it."""

    def add(content, *options):
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        (row,) = ask("import", tmp_path / "log", "--agent", name, "--session", "s", "--json", *options)["sessions"]
        return row

    return add


def test_importing_again_adds_only_what_is_new_even_to_the_log(add, ask, sessions, name):
    torn = lines(HISTORY[:11])[:-40]
    assert [add(content)["added"] for content in (torn, torn, lines(HISTORY))] == [10, 0, 32]
    assert sessions(name, "s").assemble(100_000).request["messages"] == HISTORY
    (listed,) = ask("sessions", name, "--json")
    assert (listed["agent"], listed["session"], listed["messages"]) == (name, "s", 42)


def test_a_file_with_new_system_text_adds_only_that(add):
    add(lines(HISTORY))
    assert add(lines([{"role": "system", "content": "Be brief. Really."}, *HISTORY[1:]]))["added"] == 1


def test_a_file_as_people_have_it_is_the_same_import(add):
    clean = lines(HISTORY)
    variants = [
        clean.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        clean.encode("utf-16"),
        json.dumps(HISTORY, indent=2),
    ]
    assert [add(content)["added"] for content in (clean, *variants)] == [42, 0, 0, 0]


def test_import_reads_a_named_encoding(add, sessions, name):
    add(lines([{"role": "user", "content": "Hayır"}]).encode("cp1254"), "--encoding", "cp1254")
    assert sessions(name, "s").read("1") == "Hayır"


def test_import_can_take_secrets_out(add, sessions, name):
    add(lines([{"role": "user", "content": "Use postgres://app:hunter2@db/app"}]), "--redact")
    assert sessions(name, "s").read("1") == "Use postgres://app:[redacted]@db/app"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lines(HISTORY[:2]) + '{"role": oops}\n' + lines(HISTORY[2:4]), b"line 3"),
        (lines([HISTORY[0], {"role": "wizard", "content": "hi"}]), b"wizard"),
        ("", b"no messages"),
    ],
    ids=["malformed", "unknown role", "empty"],
)
def test_a_bad_file_is_refused_with_its_cause_and_nothing_is_published(run, sessions, name, content, cause):
    assert cause in run("import", "-", "--agent", name, "--session", "s", stdin=content.encode(), status=1).stderr
    assert sessions(name, "s").state().head == "0"


def test_context_prints_the_assemble_reply(ask, imported):
    reply = ask("context", *imported, "--budget", 3000, "--format", "anthropic")
    assert faults(reply, 3000, "anthropic") == [] and reply["head"] == "42"
    assert ask("context", *imported, "--budget", 3000, "--at", 4)["request"]["messages"] == HISTORY[:4]


def test_expand_prints_text_bytes_or_a_listing(run, imported):
    assert run("expand", *imported, "head").stdout.decode() == HISTORY[-1]["content"]
    assert json.loads(run("expand", *imported, "2", "--raw").stdout) == HISTORY[1]
    assert len(run("expand", *imported, "1-42").stdout.splitlines()) == 42


def test_search_prints_hits_or_says_that_there_are_none(run, ask, imported):
    assert [hit["ref"] for hit in ask("search", *imported, "构建", "--json")["hits"]] == ["2"]
    assert b"work7 line 3" in run("search", *imported, "work7 line 3", "--limit", 1).stdout
    assert b"no match" in run("search", *imported, "zebra").stderr


def test_explain_gives_a_row_for_each_item(run, ask, imported):
    found = ask("explain", *imported, "--budget", 3000, "--json")
    assert [row["ref"] for row in found["items"]] == [str(n) for n in range(1, 43)]
    assert {"full", "folded"} <= {row["level"] for row in found["items"]}
    assert f"prompt {found['tokens']:,}" in run("explain", *imported, "--budget", 3000).stdout.decode()


def test_explain_says_why_a_reminder_was_added(stack, sessions, name):
    session = sessions(name, "talk")
    earlier = exchange("Help me with this handbook.", "Gladly.") + exchange(
        "Which glaze suits the raku kiln?", "Copper."
    )
    for body, _ in [*earlier, *small_talk(60), *user("Which glaze was it for the raku kiln?")]:
        session.publish(body)
    shown = " ".join(keepline("explain", name, "talk", "--budget", 4000, url=stack.url).stdout.decode().split())
    assert "after ref 125 quotes from refs 3, 4: earlier talk shares rare words with the message: " in shown


def test_sessions_shows_names_as_they_were_given(run, imported):
    assert run("sessions", "reader").stdout.decode().splitlines()[1].split()[:4] == ["reader", "run", "1.0", "42"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["context", "reader", "run 1.0", "--budget", 50], b"budget_too_small"),
        (["weigh", "reader"], b"give AGENT and SESSION"),
        (["export", "reader", "run 1.0", "-o", "."], b"Is a directory"),
        (["expand", "reader", "run 1.0", "99"], b"ref 99 does not exist"),
        (["explain", "reader", "nothing", "--budget", 3000], b"has no events"),
        (["import", "no-such-file", "--agent", "a", "--session", "s"], b"no such file"),
    ],
)
def test_a_mistake_is_one_line_that_names_its_cause(run, imported, arguments, cause):
    done = run(*arguments, status=1)
    assert cause in done.stderr and len(done.stderr.splitlines()) == 1 and not done.stdout


def test_a_budget_of_zero_is_a_mistake_on_the_command_line(run, imported):
    assert b"Invalid value for '--budget'" in run("context", *imported, "--budget", 0, status=2, COLUMNS="200").stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
@pytest.mark.parametrize("arguments", [["sessions"], ["sessions", "--json"], ["expand", "reader", "run 1.0", "1"]])
def test_a_full_disk_is_one_line_and_a_failure(stack, imported, arguments):
    with Path("/dev/full").open("wb") as full:
        done = subprocess.run([*KEEPLINE, *arguments, "--url", stack.url], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"keepline: No space left on device\n")


def test_commands_take_the_server_from_a_settings_file(stack, imported, tmp_path):
    (tmp_path / "keepline.toml").write_text(f'url = "{stack.url}"')
    for arguments, shown in (
        (["expand", *imported, "1"], b"Be brief."),
        (["weigh", *imported], b"The prompt at ref 42"),
        (["report", *imported, "--output", "-"], b"Be brief."),
    ):
        assert shown in keepline(*arguments, "--config", tmp_path / "keepline.toml").stdout


def test_explain_keeps_its_words_whole_on_a_narrow_terminal(stack, ask, imported):
    shown = on_a_terminal("explain", *imported, "--budget", 3000, url=stack.url, columns=80)
    assert max(map(len, shown.splitlines())) <= 80
    for row in ask("explain", *imported, "--budget", 3000, "--json")["items"]:
        assert f"{row['ref']} {row['kind']}, {row['level']}" in " ".join(shown.split())
        assert row["why"] in " ".join(shown.split())


def test_escapes_in_users_text_stay_text_on_a_terminal(stack, sessions, name):
    names = (name, f"s\nforged row {ESCAPES}")
    sessions(*names).publish({"role": "user", "content": f"needle {ESCAPES}"})
    for arguments in (
        ["sessions", name],
        ["expand", *names, "1"],
        ["search", *names, "needle"],
        ["explain", *names, "--budget", 3000],
        ["context", *names, "--budget", 3000],
        ["expand", *names, ESCAPES],
    ):
        written = on_a_terminal(*arguments, url=stack.url)
        # Snippets and previews are read without terminal codes, so they have no window title to show.
        assert ("TITLE" in written or arguments[0] in ("search", "explain")) and "[bold]" in written, arguments
        assert not any(each in written for each in ("\x1b]", "\x07", "\x1b[2J", "\x9b", "\u202e")), arguments
        assert "forged row" not in written or any(name in line and "forged" in line for line in written.splitlines())
    narrow = on_a_terminal("explain", *names, "--budget", 3000, url=stack.url, columns=80)
    assert "[bold]" in narrow and "\x1b" not in narrow


def test_output_survives_an_encoding_that_lacks_its_characters(run, imported):
    assert b"Find out why." in run("search", *imported, "Find out", PYTHONIOENCODING="cp1252").stdout


def test_a_reader_that_stops_early_causes_no_noise(stack, sessions, name):
    sessions(name, "s").publish({"role": "user", "content": "word " * 300_000})
    command = [*KEEPLINE, "expand", name, "s", "1", "--url", stack.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(4) == b"word"
        process.stdout.close()
        assert process.stderr.read() == b""


def test_the_demo_plays_its_own_session_and_leaves_nothing_behind(tmp_path):
    shown = keepline("demo", TMPDIR=str(tmp_path)).stdout.decode()
    assert "Lasting items" in shown and "Identical" in shown
    assert list(tmp_path.iterdir()) == []


def test_the_demo_plays_a_file(tmp_path):
    history = [HISTORY[0], {"role": "user", "content": f"Find out why. {ESCAPES}"}, *HISTORY[2:]]
    (tmp_path / "log.jsonl").write_text(lines(history), encoding="utf-8")
    shown = keepline("demo", tmp_path / "log.jsonl", "--budget", 3000).stdout.decode()
    assert "Find out why." in shown and "Identical" in shown
    assert "\x1b" not in shown

"""Which keepline a command turns to, on a machine where `keepline run` has been used."""

import json
import shlex
import shutil

import pytest

from keepline.ops.shared_stack import is_kept
from support.own_machine import Machine
from support.remains import holders

pytestmark = pytest.mark.slow

SECRET = "sesame-4711-opens"
REQUEST = f"Why does {SECRET} not open the till?"
# It listens on the usual port, and does not say a word.
SILENT = """python -c 'import socket; s = socket.create_server(("127.0.0.1", 4222)); print(flush=True); input()'"""


def listed(machine, flags=""):
    done = machine.shell(f"keepline sessions --json {flags}")
    return json.loads(done.stdout), done.stderr


def titles(machine, flags=""):
    return sorted(row["title"] for row in listed(machine, flags)[0])


@pytest.fixture(scope="module")
def first_day(tmp_path_factory):
    """The data that one `keepline run` has left, its session's names, and what it said."""
    with Machine(tmp_path_factory.mktemp("home")) as machine:
        said = machine.shell(f"keepline run -- ask '{REQUEST}'").stderr
        [row], _ = listed(machine)
    return machine.data, f"{row['agent']} {row['session']}", said


@pytest.fixture
def empty(tmp_path):
    with Machine(tmp_path / "a home") as machine:
        yield machine


@pytest.fixture
def machine(empty, first_day):
    shutil.copytree(first_day[0], empty.data)
    return empty


@pytest.fixture
def names(first_day):
    return first_day[1]


def test_the_closing_line_needs_no_option_for_the_usual_folder(first_day):
    _, names, said = first_day
    assert said.endswith(f"To look at it:\n  keepline sessions\n  keepline dashboard\n  keepline explain {names}\n")


def test_erase_and_forget_leave_no_bytes_though_their_stack_ends_with_them(machine, names):
    assert holders(machine.data, SECRET)
    done = machine.shell(f"echo {SECRET} | keepline erase {names} --yes")
    assert holders(machine.data, SECRET) == []
    assert str(machine.data) in done.stderr
    assert titles(machine) == ["Why does [erased] not open the till?"]
    machine.shell(f"keepline forget {names} --yes")
    assert holders(machine.data, "not open the till") == []
    machine.until_stopped(machine.data)
    assert holders(machine.data, "not open the till") == []


def test_every_command_joins_the_stack_of_an_open_dashboard_which_leaves_the_usual_port_free(machine, names):
    with machine.background("keepline dashboard --listen 127.0.0.1:0"):
        assert "4222" not in (machine.data / "url").read_text()
        for command in ("search {} till", "expand {} 1-2", "context {}", "explain {}", "export {}", "report {} -o -"):
            done = machine.shell(f"keepline {command.format(names)}")
            assert ("open the till" in done.stdout, done.stderr) == (True, ""), command
        assert json.loads(machine.shell(f"keepline weigh {names} --json").stdout)["tokens"]
        assert "all is well" in machine.shell("keepline status --wait 5").stdout
        assert json.loads(machine.shell("keepline verify --json").stdout)["sessions"] == 1
        assert json.loads(machine.shell("keepline backup copies --json").stdout)["sessions"] == 1


def test_a_dashboard_outlasts_the_run_whose_stack_it_joined(machine):
    with (
        machine.background("keepline run -- ask Second. wait") as run,
        machine.background("keepline dashboard --listen 127.0.0.1:0"),
    ):
        run.communicate()
        rows, said = listed(machine)
        assert (len(rows), said, (machine.data / "url").read_text()) == (2, "", "nats://127.0.0.1:4222")


def test_beside_another_stack_a_session_is_found_where_it_is_and_the_user_is_told(machine, names):
    with machine.background("keepline up --data other"):
        machine.shell("keepline run -- ask Elsewhere.")
        [row], said = listed(machine)
        assert row["title"] == "Elsewhere."
        assert titles(machine, said.partition("pass ")[2]) == [REQUEST]
        assert titles(machine, "--data other") == ["Elsewhere."]
        assert str(machine.data) in machine.shell(f"keepline forget {names} --yes").stderr
        assert holders(machine.data, SECRET) == []
        assert "port 4222" in machine.shell(f"keepline forget ask {row['session']} --yes").stderr
        assert titles(machine) == []


@pytest.mark.parametrize("server", [SILENT, "nats-server -js -sd theirs -a 127.0.0.1 2>&1"], ids=["silent", "plain"])
def test_a_server_on_the_usual_port_that_is_no_keepline_is_passed_over(machine, server):
    with machine.background(server):
        assert titles(machine) == [REQUEST]


def test_nothing_is_deleted_by_age_from_another_users_keepline_unless_it_is_named(machine):
    with machine.background('env HOME="$PWD/theirs" keepline up --open --data theirs/data'):
        rows, said = listed(machine)
        assert (rows, "--data" in said) == ([], True)
        refusal = machine.shell("keepline forget --older-than 1s --yes", status=1).stderr
        assert ("--url" in refusal, "--data" in refusal) == (True, True)


def test_a_folder_that_was_set_apart_is_in_the_closing_line_and_gets_no_other_session(empty):
    with empty.background("""keepline run --data "it's apart" -- ask Apart. wait""") as run:
        assert "has stored nothing" in empty.shell("keepline sessions", status=1).stderr
        ways = run.communicate()[1].partition("To look at it:\n")[2].splitlines()
    assert shlex.split(ways[0]) == ["keepline", "sessions", "--data", str(empty.project / "it's apart")]
    assert "Apart." in empty.shell(f"cd / && {ways[2]}").stdout
    [row] = json.loads(empty.shell(f"{ways[0]} --json").stdout)
    assert (row["title"], row["host"], row["project"], row["as_it_came"]) == (
        "Apart.",
        "ask",
        str(empty.project),
        1,
    )
    empty.until_stopped(empty.project / "it's apart")


@pytest.mark.parametrize(
    "line",
    [
        "keepline sessions --url nats://127.0.0.1:4222",
        "KEEPLINE_URL=nats://127.0.0.1:4222 keepline sessions",
        """echo 'url = "nats://127.0.0.1:4222"' > own.toml; keepline sessions --config own.toml""",
    ],
)
def test_a_server_that_is_named_and_down_is_an_error(machine, line):
    assert "cannot connect" in machine.shell(line, status=1).stderr
    assert not is_kept(machine.data)


def test_without_data_the_user_is_told_and_nothing_is_made(empty):
    before = sorted(empty.home.rglob("*"))
    assert f"has stored nothing in {empty.data}" in empty.shell("keepline forget a s --yes", status=1).stderr
    assert "typo holds no data" in empty.shell("keepline dashboard --data typo", status=1).stderr
    empty.shell("keepline sessions --data . --url nats://127.0.0.1:4222", status=2)
    assert sorted(empty.home.rglob("*")) == before


def test_an_import_begins_the_usual_folder_unless_its_file_is_bad(empty):
    empty.shell("echo nonsense | keepline import - --agent a --session s", status=1)
    assert not empty.data.exists()
    empty.shell("""echo '[{"role": "user", "content": "Old work."}]' | keepline import - --agent a --session s""")
    assert titles(empty) == ["Old work."]

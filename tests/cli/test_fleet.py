"""`keepline sessions`, and the commands that take their defaults from what a session recorded."""

import re
import time
from datetime import datetime

import pytest

from keepline.ops.accounts import shard_mappings
from keepline.ops.stack import Stack
from support.deployment import CORE, site
from support.fleet import billed, unpack_released, work
from support.operating import connected, keepline, said

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def prompts(shared):
    with connected(shared) as client:
        work(client.session("worker", "cheap"), 2, model="gpt-4o-mini", cached=0)
        work(client.session("worker", "home\nmade"), 3, model="home-made")
        client.session("idler", "no steps").publish(said("Hello?"))
        planner = client.session("planner", "dear", format="anthropic")
        return work(planner, 15, 4000, "claude-sonnet-4-5") + work(planner, 15, 6000, "claude-sonnet-4-5", text="note")


@pytest.fixture
def run(shared, prompts):
    return lambda *arguments: keepline(*arguments, "--url", shared.url)


def test_a_session_shows_what_it_did_and_cost(run, prompts):
    (row,) = run("sessions", "planner", "--json").json
    sent, read = sum(billed(each) for each in prompts), sum(billed(each) // 2 for each in prompts)
    assert row["cost"] == pytest.approx(((sent - read) * 3 + read * 0.3 + 30 * 20 * 15) / 1e6)
    assert row["cache_hit_rate"] == pytest.approx(read / sent)
    assert (row["steps"], row["prompt_tokens"], row["budget"], row["recalls"]) == (30, billed(prompts[-1]), 6000, 0)
    assert row["history_tokens"] == pytest.approx(
        run("explain", "planner", "dear", "--json").json["history_tokens"], 0.03
    )
    assert 0.2 < row["saved"] < 0.8
    assert 0 <= time.time() - datetime.fromisoformat(row["last_active"]).timestamp() < 600


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ([], ["no steps", "dear", "cheap", "home\nmade"]),
        (["--sort", "cost"], ["dear", "cheap", "no steps", "home\nmade"]),
        (["--sort", "cost", "--reverse"], ["no steps", "cheap", "dear", "home\nmade"]),
        (["--sort", "last_active", "--limit", 2], ["dear", "no steps"]),
        (["--match", "w*/h*"], ["home\nmade"]),
        (["--min-cost", 0.01, "--active-within", "1h"], ["dear"]),
        (["--idle-for", "1h"], []),
        (["nobody"], []),
    ],
)
def test_sessions_are_sorted_and_filtered_with_the_unknown_last(run, options, names):
    assert [row["session"] for row in run("sessions", *options, "--json").json] == names


def test_the_table_marks_an_unknown_cost_and_keeps_a_name_on_its_line(run):
    # A cell may hold single spaces, and how many depends on the time: "just now" or "3 s ago".
    heading, _, line = (re.split(" {2,}", line) for line in run("sessions", "worker").out.splitlines())
    cells = dict(zip(heading, line, strict=True))
    assert [cells[name] for name in ("session", "cache", "recalls", "cost")] == ["home\\nmade", "50%", "0", "?"]


@pytest.mark.parametrize("step", [1, 15, 16, 30])
def test_context_gives_the_prompt_that_a_step_saw(run, prompts, step):
    saw = prompts[step - 1]
    for at in (f"step:{step}", saw.head):
        reply = run("context", "planner", "dear", "--at", at).json
        assert (reply["etag"], reply["request"]) == (saw.etag, saw.request)


def test_explain_weigh_and_report_use_the_recorded_request_unless_told_otherwise(run):
    given = ("--budget", 6000, "--format", "anthropic", "--model", "claude-sonnet-4-5")
    for command in (("explain", "--json"), ("weigh", "--json"), ("report", "-o", "-")):
        assert run(*command, "planner", "dear").out == run(*command, "planner", "dear", *given).out != ""
    assert run("explain", "planner", "dear", "--json").json["evicted_at"]
    assert run("explain", "planner", "dear", "--budget", 100_000, "--json").json["evicted_at"] is None
    assert "--budget" in run("explain", "idler", "no steps").error.message


def test_explain_says_when_a_steps_result_left(run):
    rows = run("explain", "planner", "dear", "--ref", "step:2", "--json").json["items"]
    assert [row["kind"] for row in rows] == ["assistant", "call", "result"]
    told = f"eviction at ref {rows[2]['left_at']}"
    assert told in run("explain", "planner", "dear", "--ref", "s2").out


def test_sessions_that_the_release_stored_show_with_the_unknown_marked(tmp_path):
    with Stack(unpack_released(tmp_path)) as stack:
        rows = keepline("sessions", "--url", stack.url, "--json").json
        assert [(row["session"], row["steps"], row["cost"], row["cache_hit_rate"]) for row in rows] == [
            (name, 1, None, None) for name in ("anthropic", "chat", "responses")
        ]
        assert all(row["last_active"] and row["history_tokens"] and row["title"] for row in rows)
        assert {(row["host"], row["as_it_came"]) for row in rows} == {(None, None)}
        assert "pond/reed.py" in keepline("expand", "keeper", "anthropic", "step:1", "--url", stack.url).out


def test_every_shard_is_listed_also_one_without_an_assembler(tmp_path):
    with site(tmp_path, shard_mappings(2)) as running:
        running.start_workers(*CORE, shard=0)
        running.start_workers(*CORE, shard=1)
        with connected(running) as client:
            for number in range(12):
                work(client.session("agent", f"s{number}"), 1)
        assert [row["steps"] for row in keepline("sessions", "--url", running.url, "--json").json] == [1] * 12
        running.supervisor.stop("assembler-1")
        rows = keepline("sessions", "--url", running.url, "--json").json
        assert (len(rows), {row["steps"] for row in rows}) == (12, {1, None})

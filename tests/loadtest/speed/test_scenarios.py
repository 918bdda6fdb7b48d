"""A short run of each scenario: that it works, not how fast."""

import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace

import msgspec
import pytest

from keepline.client.session import Session
from keepline.loadtest.speed import peer, processes
from keepline.loadtest.speed.run import Runner
from keepline.loadtest.speed.sizes import QUICK
from keepline.loadtest.speed.workload import Workload

pytestmark = pytest.mark.slow

TINY = msgspec.structs.replace(QUICK, rounds=6, since_rounds=3, history_events=3, history_rounds=3, ingest_events=300)


@pytest.fixture(scope="module")
def runner():
    return Runner(TINY, Workload.generated(1), say=lambda _: None, max_seconds=300)


def keepline(*arguments):
    command = [sys.executable, "-P", "-m", "keepline.cli", "loadtest", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=500)


def assert_judged(result, bounds):
    assert result.failures == []
    targets = [figure for figure in result.figures if result.verdict_on(figure) in ("met", "missed")]
    assert [(figure.at_least, figure.at_most) for figure in targets] == bounds
    assert all(figure.value > 0 for figure in targets)
    assert all(series.count for series in result.series)


@pytest.mark.parametrize(
    ("scenario", "bounds"),
    [
        ("assemble", [(None, 2)] * 2),
        ("since", [(30, None), (500, None)]),
        ("turn", [(None, 3.5)]),
        ("eviction", [(None, 3)]),
        ("bystander", [(None, 50)] * 4),
        ("search", []),
        ("ingest", [(15, None)]),
    ],
)
def test_against_a_url(runner, stack, scenario, bounds):
    assert_judged(replace(runner, url=stack.url).run(scenario), bounds)


def test_the_gateway_is_timed_beside_a_stand_in_and_a_bare_proxy(runner, stack):
    """Its targets are differences, which a busy machine can turn below zero."""
    result = replace(runner, url=stack.url).run("gateway")
    assert result.failures == []
    assert [figure.at_most for figure in result.figures if figure.at_most] == [1, 2]
    assert [series.count for series in result.series] == [3] * 4 + [20] * 3


@pytest.mark.parametrize(
    ("scenario", "bounds"),
    [
        ("history", [(None, 3)] * 3 + [(None, 1.2)] * 2 + [(None, 3)]),
        ("replay", [(3, None)]),
        ("memory", [(None, 250), (None, 250), (None, 251), (None, 250)]),
        ("store", [(None, 2)]),
        ("erase", [(None, 50)] * 2),
    ],
)
def test_on_its_own_stack(runner, tmp_path, scenario, bounds):
    if scenario == "memory" and not processes.can_be_watched():
        pytest.skip("no /proc")
    assert_judged(replace(runner, folder=tmp_path).run(scenario), bounds)
    assert list(tmp_path.iterdir()) == []


def test_the_command_writes_json_and_plots_and_skips_what_a_url_hides(stack, tmp_path):
    sizes = ["--size", "history_events=2", "--size", "history_rounds=2", "--size", "load_sessions=8"]
    names = ["load", "history", "replay", "memory", "store"]
    done = keepline("speed", *names, "--quick", *sizes, "--url", stack.url, "--json", "--plots", tmp_path)
    report = json.loads(done.stdout)
    load, history, *hidden = report["scenarios"]
    assert not report["standard_sizes"]
    assert load["failures"] == history["failures"] == []
    assert load["verdict"] in ("skipped", "missed")
    assert [figure["skipped"] for figure in load["figures"] if figure["skipped"]] == ["it needs --against"] * 2
    assert [len(points) for points in load["curves"].values()] == [4, 4, 4]
    assert [figure["name"] for figure in history["figures"] if figure["skipped"]] == ["first request after a restart"]
    assert history["verdict"] != "met"
    assert [(one["verdict"], "--url" in one["skipped"]) for one in hidden] == [("skipped", True)] * 3
    assert done.returncode == (3 if "missed" in (load["verdict"], history["verdict"]) else 0)
    assert [path.read_bytes()[:4] for path in tmp_path.iterdir()] == [b"\x89PNG"] * 2


def test_the_table_and_the_exit_status_show_a_missed_target():
    # LMDB's first pages alone are many times one step.
    done = keepline("speed", "store", "--size", "store_events=1")
    assert done.returncode == 3, done.stderr
    assert "store: missed" in done.stdout
    assert "not the sizes that the targets are stated for" in done.stdout
    assert " assembler=" in done.stderr


def test_wrong_prompts_fail_the_scenario(runner, stack, monkeypatch):
    assemble = Session.assemble

    async def stale_by_default(session, budget):
        context = await assemble(session, budget)
        first = heads.setdefault(session.name, context.head)
        return replace(context, head=first) if session.name == "default client" else context

    heads = {}
    monkeypatch.setattr(Session, "assemble", stale_by_default)
    result = replace(runner, url=stack.url).run("turn")
    assert result.verdict == "failed"
    assert result.failures == [
        "turn, default client: 5 × wrong reply: the prompt does not reflect the last event published"
    ]


def test_a_scenario_stops_at_its_time_limit(runner, stack):
    endless = replace(runner, url=stack.url, sizes=msgspec.structs.replace(TINY, rounds=1_000_000), max_seconds=1)
    assert endless.run("assemble").failures == ["stopped by time-out"]


def test_a_worker_that_dies_fails_the_scenario(runner):
    def kill_the_classifier(note):
        if found := re.search(r"classifier=(\d+)", note):
            os.kill(int(found[1]), signal.SIGKILL)

    (failure,) = replace(runner, say=kill_the_classifier).run("turn").failures
    assert "the classifier died" in failure


def test_without_langchain_the_comparison_is_skipped(runner, stack, monkeypatch):
    monkeypatch.setattr(peer, "is_installed", lambda: False)
    result = replace(runner, url=stack.url).run("since")
    assert (result.verdict, result.figures[0].skipped) == ("skipped", peer.MISSING)


def test_the_command_says_where_to_start_and_names_a_mistake():
    assert "loadtest speed --quick" in keepline("--help").stdout
    done = keepline("speed", "asemble")
    assert (done.returncode, done.stdout) == (1, "")
    assert "asemble" in done.stderr
    assert "assemble, since" in done.stderr

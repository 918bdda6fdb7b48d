import json
import sys

import pytest

from keepline.loadtest.speed.against import compare, find_command, is_first_release, judge_against_first_release
from keepline.loadtest.speed.results import Comparison, Result
from keepline.schemas.errors import KeeplineError


def result_of(milliseconds, rate):
    result = Result("load")
    result.new_series("turn").record(milliseconds / 1000)
    result.add("saturation", rate, "a second")
    return result


def installed(folder, body):
    command = folder / "bin" / "keepline"
    command.parent.mkdir()
    command.write_text(f"#!{sys.executable}\nimport sys\n{body}\n")
    command.chmod(0o700)
    return find_command(folder)


def test_the_other_gets_the_same_options_and_figures_are_paired_by_name(tmp_path):
    printed = json.dumps({"scenarios": [result_of(2, 100).as_json()]})
    expected = ["loadtest", "speed", "load", "--json", "--seed=7"]
    ours = result_of(1, 150)
    ours.add("only ours", 1)
    compare(ours, installed(tmp_path, f"assert sys.argv[1:] == {expected}\nprint({printed!r})"), ["--seed=7"])
    assert {one.name: one.ratio for one in ours.compared} == {"turn, p50": 0.5, "turn, p99": 0.5, "saturation": 1.5}


def test_a_scenario_that_the_other_lacks_is_not_compared(tmp_path):
    ours = result_of(1, 150)
    compare(ours, installed(tmp_path, "sys.exit('there is no scenario')"), [])
    assert (ours.compared, ours.not_compared) == ([], "it ended with status 1: there is no scenario")


@pytest.mark.parametrize(("version", "is_judged"), [("0.1.0", True), ("0.1.01", False), ("0.2.0", False)])
def test_gains_are_targets_only_over_the_first_release(tmp_path, version, is_judged):
    assert is_first_release(installed(tmp_path, f"print('keepline {version}')")) is is_judged


def judged(scenario, pairs, others=()):
    result = Result(scenario)
    for name, ours, theirs in pairs:
        result.add(name, ours)
        result.compared.append(Comparison(name, "", ours, theirs, ours / theirs))
    for name, ours in others:
        result.add(name, ours)
    judge_against_first_release(result)
    return [(figure.value, verdict) for figure in result.figures if (verdict := result.verdict_on(figure))]


def test_the_workers_cpu_is_summed_and_the_servers_left_out():
    times = [("nats-server", 9, 1), ("classifier", 1, 2), ("externalizer", 1, 1), ("assembler", 1, 5)]
    pairs = [(f"CPU for each turn: {name}", ours, theirs) for name, ours, theirs in times]
    assert judged("load", [*pairs, ("saturation", 140, 100)]) == [(0.375, "met"), (1.4, "missed")]


def test_a_new_budget_is_judged_against_the_releases_first_prompt():
    pairs = [(f"{events} events: first prompt ever, no checkpoint", 1, 20) for events in (10, 100)]
    budgets = [(f"{events} events: first prompt at a new budget", 4) for events in (10, 100)]
    assert judged("history", pairs, budgets) == [(20, "met"), (5, "missed")]


def test_a_gain_that_could_not_be_measured_is_not_met():
    assert judged("load", []) == [(None, "skipped")]


def test_a_folder_without_the_command_is_refused(tmp_path):
    with pytest.raises(KeeplineError, match="neither a keepline command"):
        find_command(tmp_path)

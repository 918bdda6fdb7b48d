import json
import sys
from pathlib import Path

import pytest

from keepline.loadtest.speed.against import compare, compare_served, find_command, judge
from keepline.loadtest.speed.results import Result
from keepline.loadtest.speed.run import Runner
from keepline.loadtest.speed.search import EVERY_SEARCH
from keepline.loadtest.speed.sizes import QUICK
from keepline.loadtest.speed.workload import Workload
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


def with_cpu(result, **milliseconds):
    for name, value in milliseconds.items():
        result.add(f"CPU for each turn: {name.replace('_', '-')}", value, "ms")
    return result


@pytest.mark.parametrize(
    ("rate", "assembler", "judged"),
    [(150, 4, [(1.5, "met"), (60, "met")]), (125, 5.5, [(1.25, "missed"), (75, "missed")])],
)
def test_saturation_and_the_cpu_of_the_workers_alone_are_judged_against_the_other(tmp_path, rate, assembler, judged):
    theirs = with_cpu(result_of(2, 100), client=1, nats_server=1, classifier=3, assembler=7)
    ours = with_cpu(result_of(1, rate), client=9, nats_server=9, classifier=2, assembler=assembler)
    compare(ours, installed(tmp_path, f"print({json.dumps({'scenarios': [theirs.as_json()]})!r})"), [])
    judge(ours)
    assert [(figure.value, ours.verdict_on(figure)) for figure in ours.figures[-2:]] == judged


def test_without_the_others_figures_those_targets_are_not_met():
    ours = result_of(1, 150)
    ours.add("another target", 1, at_most=2)
    judge(ours)
    assert ours.verdict == "skipped"


def test_a_scenario_that_the_other_lacks_is_not_compared(tmp_path):
    ours = result_of(1, 150)
    compare(ours, installed(tmp_path, "sys.exit('there is no scenario')"), [])
    assert (ours.compared, ours.not_compared) == ([], "it ended with status 1: there is no scenario")


def test_a_folder_without_the_command_is_refused(tmp_path):
    with pytest.raises(KeeplineError, match="neither a keepline command"):
        find_command(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("starts", [True, False])
def test_a_search_is_timed_on_the_others_own_stack(tmp_path, starts):
    other = find_command(Path(sys.executable).parent) if starts else installed(tmp_path, "sys.exit('no server')")
    ours = Result("search")
    ours.new_series(EVERY_SEARCH).record(10)
    compare_served(ours, other, Runner(QUICK, Workload.generated(1), say=lambda _: None, folder=tmp_path))
    judge(ours)
    assert (ours.verdict, ours.not_compared) == (
        ("missed", "") if starts else ("skipped", "it did not start: no server")
    )
    assert list(tmp_path.glob("keepline-*")) == []

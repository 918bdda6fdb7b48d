import pytest

from keepline.loadtest.speed.results import Result, exit_status
from keepline.loadtest.speed.sizes import Sizes, changed
from keepline.schemas.errors import KeeplineError


def measured(value, **bound):
    result = Result("scenario")
    result.add("ratio", value, **bound)
    result.add("beside it", 1000)
    return result


@pytest.mark.parametrize(
    ("value", "bound", "verdict", "status"),
    [
        (2, {"at_most": 2}, "met", 0),
        (2.001, {"at_most": 2}, "missed", 3),
        (25, {"at_least": 25}, "met", 0),
        (24.99, {"at_least": 25}, "missed", 3),
        (float("nan"), {"at_most": 2}, "missed", 3),
    ],
)
def test_a_figure_is_held_to_its_bound(value, bound, verdict, status):
    result = measured(value, **bound)
    assert [figure["verdict"] for figure in result.as_json()["figures"]] == [verdict, None]
    assert (result.verdict, exit_status([measured(1, at_most=2), result])) == (verdict, status)


def test_one_failed_call_spoils_a_good_figure():
    result = measured(1, at_most=2)
    result.new_series("turn").failures["time-out"] += 1
    assert (result.verdict, result.verdict_on(result.figures[0])) == ("failed", "failed")
    assert result.failures == ["turn: 1 × time-out"]
    assert exit_status([measured(3, at_most=2), result]) == 1


def test_a_scenario_that_was_stopped_has_failed():
    assert Result("scenario", stopped_by="time-out").verdict == "failed"


def test_what_was_not_measured_is_not_met():
    partly, missed = measured(1, at_most=2), measured(3, at_most=2)
    for result in (partly, missed):
        result.skip("the other half", "no way to")
    assert [result.verdict for result in (partly, missed, Result("empty"))] == ["skipped", "missed", "skipped"]
    assert exit_status([partly]) == 0


def test_sizes_can_be_changed():
    assert changed(Sizes(), ["rounds=5", "load_seconds=0.5"]) == Sizes(rounds=5, load_seconds=0.5)


@pytest.mark.parametrize("given", ["rounds=0", "rounds=many", "rounds", "round=5", "rounds=1e9", "load_seconds=nan"])
def test_a_bad_size_is_named(given):
    with pytest.raises(KeeplineError, match=given.partition("=")[0]):
        changed(Sizes(), [given])

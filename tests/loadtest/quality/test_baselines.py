import copy
import io
import sys

import pytest
from rich.console import Console

from keepline.loadtest.quality import report
from keepline.loadtest.quality.baselines import BASELINES, MaskResults, OpencodePrune, SlidingWindow, SteppedWindow
from keepline.loadtest.quality.run import score
from keepline.pipeline.scoring.content import content_of
from keepline.pipeline.scoring.history import ChatHistory, RecordedMessage
from keepline.pipeline.scoring.prepared import PreparedHistory
from keepline.schemas.errors import KeeplineError
from support.transcripts import call, result, user

SYSTEM = {"role": "system", "content": "Be brief."}


def steps(count, first=0):
    pairs = ((call(f"c{n}", path=f"file_{n - 30}"), result(f"c{n}", f"file_{n}" + " word" * 90)) for n in range(count))
    return [message for pair in list(pairs)[first:] for message in pair]


def prompt(policy, messages):
    for message in messages:
        policy.add(message, {})
    return policy.prompt()["messages"]


def weight(messages):
    return sum(content_of(message).tokens for message in messages)


def whole_results(messages):
    return [message["tool_call_id"] for message in messages if "word" in (message["content"] or "")]


@pytest.fixture
def rows():
    messages = [SYSTEM, user("Please read all of the files."), *steps(60)]
    before = copy.deepcopy(messages)
    yield score(
        [PreparedHistory(ChatHistory("h", [RecordedMessage(message, {}) for message in messages]))], 2000, BASELINES
    )
    assert messages == before


def test_the_sliding_window_keeps_system_text_and_whole_steps():
    expected = [SYSTEM, *steps(20, first=17)]
    assert prompt(SlidingWindow(weight([*expected, steps(17)[-1]])), [SYSTEM, *steps(20)]) == expected


def test_the_stepped_window_is_cut_once_and_then_grows():
    policy = SteppedWindow(2000)
    cut = prompt(policy, steps(30))
    assert 1050 < weight(cut) <= 1200
    assert prompt(policy, steps(33, first=30)) == cut + steps(33, first=30)


def test_masking_leaves_the_last_ten_results():
    messages = prompt(MaskResults(10_000), steps(15))
    assert len(messages) == 30
    assert whole_results(messages) == [f"c{n}" for n in range(5, 15)]


def test_pruning_spares_two_user_turns_the_protected_tokens_and_skills():
    policy = OpencodePrune(3200)
    skill = [call("s", "skill"), result("s", "word")]
    assert len(whole_results(prompt(policy, [user("a"), *skill, *steps(20)]))) == 21
    kept = whole_results(prompt(policy, [user("b"), *steps(21, first=20), user("c")]))
    assert kept == ["s", *(f"c{n}" for n in range(10, 21))]


def test_every_rule_fits_is_valid_and_shows_its_known_weakness(rows):
    sliding, stepped, masked, _, whole = (row.total.figures() for row in rows)
    counts = [row.total.counts for row in rows]
    assert all(each["steps"] > 30 and not each["over_budget"] and not each["invalid"] for each in counts[:-1])
    assert (whole["strings_missed"], counts[-1]["over_budget"]) == (0, counts[-1]["steps"])
    assert (sliding["strings_missed"], sliding["requests_kept"]) == (1, 0)
    assert stepped["cost"] < sliding["cost"] / 2
    assert masked["requests_kept"] > 0.5


def test_reports(rows):
    console = Console(file=io.StringIO(), width=120)
    console.print(report.table(rows))
    line = next(line for line in console.file.getvalue().splitlines() if "Strings missed" in line)
    assert line.replace("│", "").split()[2::4] == ["100.0%", "0.0%"]
    assert report.COST_UNIT in console.file.getvalue()
    first = report.as_json(rows)[0]
    assert (first["policy"], first["strings_missed"], first["counts"]["strings_needed"]) == ("sliding window", 1, 30)


@pytest.mark.slow
def test_plot(rows, tmp_path):
    pytest.importorskip("matplotlib")
    report.plot(rows, tmp_path / "quality.svg")
    assert "stepped window" in (tmp_path / "quality.svg").read_text()


def test_a_plot_without_matplotlib_says_what_to_install(rows, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(KeeplineError, match="needs matplotlib"):
        report.plot(rows, tmp_path / "quality.png")

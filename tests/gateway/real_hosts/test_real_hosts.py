"""Real hosts and the Node.js SDKs, through `keepline run`. AGENT_HOSTS names the folder of scripts/get-hosts.

Each gets a clean environment and a made-up key, in a network namespace that has only loopback.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from support.checker import count_tokens

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

INSTALLS = Path(os.environ.get("AGENT_HOSTS", "/nonexistent"))
ISOLATED = ["unshare", "--map-root-user", "--net"]
# Half of the window of each host's default model is more than this.
DEFAULT_BUDGET = 128_000
HERE = Path(__file__).parent


def play(host, scene, folder, script="play.py"):
    if not (INSTALLS / (host if host in ("hermes", "mini") else "node")).exists():
        pytest.skip(f"{host} is not installed in AGENT_HOSTS")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made here")
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(HERE.parents[1])}
    subprocess.run(
        [*ISOLATED, sys.executable, HERE / script, host, scene, INSTALLS, folder], env=environment, check=True
    )
    report = json.loads((folder / "report.json").read_text())
    assert report["refusals"] == []
    for run in report["runs"]:
        assert run["status"] == 0, run["err"]
    return report


def tokens(request):
    format = (
        "openai-responses" if "input" in request else "anthropic" if "claude" in request["model"] else "openai-chat"
    )
    return count_tokens(format, request)


def cached_parts(request):
    """What a provider's cache compares, in its order."""

    def bare(value):
        if isinstance(value, dict):
            if isinstance(value.get("content"), str):
                value = value | {"content": [{"type": "text", "text": value["content"]}]}
            return {key: bare(inner) for key, inner in value.items() if key != "cache_control"}
        return [*map(bare, value)] if isinstance(value, list) else value

    opening = [request.get(key) for key in ("tools", "system", "instructions")]
    return bare([*opening, *(request.get("messages") or request["input"])])


def prefix_changes(turns):
    """The indexes of the turns that do not begin with the turn before."""
    pairs = enumerate(pairwise(map(cached_parts, turns)), 1)
    return [n for n, (before, after) in pairs if before != after[: len(before)]]


def first_with_recall(turns):
    """The index of the first turn that has keepline's tools. All later ones have them, and no earlier one a trace."""
    offers = ["keepline_search" in json.dumps(turn.get("tools")) for turn in turns]
    first = offers.index(True)
    assert all(offers[first:])
    assert not any(re.search(r"keepline_|\[keepline", json.dumps(turn)) for turn in turns[:first])
    return first


def closing_line(run):
    """The tokens sent, the requests, the tokens that the command would have sent, and what follows those."""
    pattern = r"keepline: ([\d,]+) tokens sent for (\d+) requests; the command would have sent ([\d,]+) \(.*?\)(.*)"
    *numbers, rest = re.search(f"^{pattern}$", run["err"], re.MULTILINE).groups()
    return *(int(number.replace(",", "")) for number in numbers), rest


@pytest.mark.parametrize(
    ("host", "scene", "model", "path"),
    [
        ("opencode", "default", "claude-sonnet-4-6", "/v1/messages"),
        ("codex", "default", "gpt-6.3-astra", "/v1/responses"),
        ("pi", "default", "claude-opus-5-5", "/v1/messages"),
        ("hermes", "default", "claude-fable-5", "/v1/messages"),
        ("hermes", "default-at-openai", "gpt-5.6-sol", "/v1/responses"),
        ("mini", "default", "claude-opus-4-6-20260205", "/v1/messages"),
    ],
    ids=["opencode", "codex", "pi", "hermes", "hermes-at-openai", "mini"],
)
def test_a_host_on_its_own_model_with_no_budget_given(host, scene, model, path, tmp_path):
    report = play(host, scene, tmp_path)
    turns, recall, [run] = report["turns"], report["recall_at"], report["runs"]
    sizes = [*map(tokens, turns)]
    assert {turn["model"] for turn in turns} == {model}
    assert path in report["paths"]
    assert all("Never push to main." in json.dumps(turn) for turn in turns)

    # Nothing changes until one more step would pass the budget, and after that only at an eviction.
    first, changes = first_with_recall(turns), prefix_changes(turns)
    step = (sizes[first - 1] - sizes[1]) / (first - 2)
    assert max(sizes) <= DEFAULT_BUDGET < (sizes[first - 1] + step) * 1.05
    assert (changes[0], len(changes)) == (first, 2)
    assert all(sizes[n] < sizes[n - 1] for n in changes)
    if host == "pi":
        # It sets the effort in a system message with no content, which has to stay last.
        ends = [turn["messages"][-1] for n, turn in enumerate(turns) if n != recall]
        assert all((end["role"], end["content"], "output_config" in end) == ("system", [], True) for end in ends)

    assert ["marmalade" in json.dumps(turns[n]) for n in (1, recall - 1, recall)] == [True, False, True]
    assert "keepline_search" not in run["out"] + run["err"]
    [kinds] = report["sessions"]
    assert not {"rewind", "drop"} & set(kinds)

    sent, requests, unmanaged, rest = closing_line(run)
    # The hidden round is no request of the host's. Hermes may leave before its closing review has been answered.
    reviews = [tokens(request) for request in report["side_requests"] if request.get("tools")]
    assert len(turns) - 1 <= requests <= len(turns) - 1 + len(reviews)
    assert all(size <= DEFAULT_BUDGET for size in reviews)
    # keepline's count may hold a margin of 5%.
    assert 0.98 <= sent / sum([*sizes, *reviews][: requests + 1]) <= 1.07
    assert 0.98 <= unmanaged / (sizes[0] + sum(sizes[1] + n * step for n in range(requests - 1))) <= 1.07
    # Only opencode's request for a title has no budget.
    title = ". 1 request passed through with no budget (1: a title, a summary or another job beside the conversation)"
    assert rest == title * (host == "opencode")


@pytest.mark.parametrize("host", ["opencode", "codex", "pi", "hermes", "mini"])
def test_a_long_session(host, tmp_path):
    report = play(host, "long", tmp_path)
    turns, has_subagent = report["turns"], host in ("opencode", "codex", "hermes")
    assert len(turns) >= 60
    assert len(report["subagent_turns"]) == 3 * has_subagent
    assert max(map(tokens, turns + report["subagent_turns"])) <= report["budget"]
    assert all("Never push to main." in json.dumps(turn) for turn in turns)
    shell = {"codex": "exec", "hermes": "terminal"}.get(host, "bash")
    assert all(f'"name": "{shell}", "description"' in json.dumps(turn) for turn in turns)

    recall = report["recall_at"]
    assert ["marmalade" in json.dumps(turns[n]) for n in (1, recall - 1, recall)] == [True, False, True]
    assert not any("keepline_search" in run["out"] + run["err"] for run in report["runs"])

    assert len(report["sessions"]) == 1 + has_subagent
    assert not any({"rewind", "drop"} & set(kinds) for kinds in report["sessions"])
    changes = prefix_changes(turns)
    assert 3 <= len(changes) <= len(turns) // 3
    assert changes[0] == first_with_recall(turns)
    assert all(tokens(turns[n]) < tokens(turns[n - 1]) for n in changes), "the prefix changed without an eviction"

    sent, _, unmanaged, _ = closing_line(report["runs"][-1])
    assert 0 < sent < unmanaged


@pytest.mark.parametrize("host", ["opencode", "codex", "pi", "hermes"])
def test_a_host_that_compacts_keeps_its_session_and_its_originals(host, tmp_path):
    report = play(host, "compact", tmp_path)
    turns, recall = report["turns"], report["recall_at"]
    assert report["compactions"] >= 1
    assert all("Never push to main." in json.dumps(turn) for turn in turns)
    assert ["marmalade" in json.dumps(turns[n]) for n in (recall - 1, recall)] == [False, True]
    assert len(report["sessions"]) == 1 + (host != "pi")
    assert not any("rewind" in kinds for kinds in report["sessions"])


@pytest.mark.parametrize("first_host", ["codex", "pi"])
def test_the_second_day_in_a_project_knows_the_first(first_host, tmp_path):
    first, *later = play(first_host, "default", tmp_path, "two_days.py")["runs"]
    assert "marmalade" in json.dumps(first["turns"][-1])
    assert [run["day"] for run in later] == ["second", "second", "elsewhere", "elsewhere"]
    for run in later:
        turns, knows = [*map(json.dumps, run["turns"])], run["day"] == "second"
        assert len(turns) == 4
        assert ["Never push to main." in turn for turn in turns] == [knows] * 4
        assert ["marmalade" in turn for turn in turns] == [False, knows, knows, knows]
        assert ["check 7 passes" in turn for turn in turns] == [False, False, knows, knows]
        assert "keepline_search" not in run["out"] + run["err"]
        assert prefix_changes(run["turns"]) == []


def test_the_sdks_of_node(tmp_path):
    report = play("sdks", "loops", tmp_path)
    assert json.loads(report["runs"][0]["out"]) == [{"text": "Step 5.", "calls": ["read"] * 3}] * 12
    # The Vercel AI SDK leaves /v1 to its base URL for Anthropic, and Anthropic's own SDK does not.
    assert report["paths"] == ["/v1/chat/completions", "/v1/messages", "/v1/responses"]
    assert len(report["sessions"]) == 12
    assert not any("rewind" in kinds for kinds in report["sessions"])
    assert max(map(tokens, report["turns"])) <= report["budget"]
    loops = [report["turns"][start : start + 5] for start in range(0, 60, 5)]
    assert [first_with_recall(turns) for turns in loops] == [2] * 12
    assert [["marmalade" in json.dumps(turn) for turn in turns[1:4]] for turns in loops] == [[True, False, True]] * 12
    # The hidden round is in each loop's last prompt, once.
    assert [json.dumps(turns[-1]).count("Step 3.") for turns in loops] == [1] * 12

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
HERE = Path(__file__).parent


def play(host, folder, *more):
    if not (INSTALLS / (host if host in ("hermes", "mini") else "node")).exists():
        pytest.skip(f"{host} is not installed in AGENT_HOSTS")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made here")
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(HERE.parents[1])}
    subprocess.run(
        [*ISOLATED, sys.executable, HERE / "play.py", host, INSTALLS, folder, *more], env=environment, check=True
    )
    report = json.loads((folder / "report.json").read_text())
    assert report["refusals"] == []
    for run in report["runs"]:
        assert run["status"] == 0, run["err"]
    return report


def tokens(request):
    format = "openai-responses" if "input" in request else "anthropic" if "system" in request else "openai-chat"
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


@pytest.mark.parametrize("host", ["opencode", "codex", "pi", "hermes", "mini"])
def test_a_long_session(host, tmp_path):
    report = play(host, tmp_path)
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
    breaks = [(a, b) for a, b in pairwise(turns) if cached_parts(a) != cached_parts(b)[: len(cached_parts(a))]]
    assert 3 <= len(breaks) <= len(turns) // 3
    assert all(tokens(after) < tokens(before) for before, after in breaks), "the prefix changed without an eviction"

    said = re.search(r"keepline: ([\d,]+) tokens sent .* would have sent ([\d,]+)", report["runs"][-1]["err"])
    sent, unmanaged = (int(number.replace(",", "")) for number in said.groups())
    assert 0 < sent < unmanaged


@pytest.mark.parametrize("host", ["opencode", "codex", "pi", "hermes"])
def test_a_host_that_compacts_keeps_its_session_and_its_originals(host, tmp_path):
    report = play(host, tmp_path, "compact")
    turns, recall = report["turns"], report["recall_at"]
    assert report["compactions"] >= 1
    assert all("Never push to main." in json.dumps(turn) for turn in turns)
    assert ["marmalade" in json.dumps(turns[n]) for n in (recall - 1, recall)] == [False, True]
    assert len(report["sessions"]) == 1 + (host != "pi")
    assert not any("rewind" in kinds for kinds in report["sessions"])


def test_the_sdks_of_node(tmp_path):
    report = play("sdks", tmp_path)
    assert json.loads(report["runs"][0]["out"]) == ["Step 3."] * 12
    assert len(report["sessions"]) == 12
    assert not any("rewind" in kinds for kinds in report["sessions"])
    # The hidden round is in each loop's last prompt, once.
    assert [json.dumps(turn).count("Step 1.") for turn in report["turns"][3::4]] == [1] * 12

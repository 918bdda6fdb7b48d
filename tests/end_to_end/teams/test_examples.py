import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from keepline.client import BlockingClient
from support.checker import count_tokens
from support.messages import prose
from support.prompts import text_in
from support.provider_stand_in import Reply, provider_stand_in
from support.teams import SETTINGS

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"


def run(command, stack, script, folder, input=""):
    with provider_stand_in(script) as provider:
        own = {"OPENAI_BASE_URL": provider.base_url + "/v1", "OPENAI_API_KEY": "none", "KEEPLINE_URL": stack.url}
        own |= {"OPENAI_API_BASE": own["OPENAI_BASE_URL"], "LANGSMITH_TRACING": "false"}
        done = subprocess.run(
            command, env=os.environ | own, cwd=folder, input=input, capture_output=True, text=True, timeout=300
        )
    assert (done.returncode, provider.refusals) == (0, []), done.stderr
    return done.stdout, provider.requests


def test_a_planner_with_two_workers(stack, name, tmp_path):
    assert (
        tomllib.loads((EXAMPLES / "team.toml").read_text())["teams"].items() <= tomllib.loads(SETTINGS)["teams"].items()
    )

    def model(request):
        text = text_in(request["messages"])
        if side := re.search(r"Make the case (\w+)", text):
            return Reply(f"{prose(side[1], 600)}\nThe point {side[1]} UTC.")
        if "The point" in text:
            return Reply("UTC.")
        return Reply(
            calls=[("keepline_expand", {"ref": ref}) for ref in re.findall(r"ref (\d+): shared by worker", text)]
        )

    printed, requests = run([sys.executable, EXAMPLES / "planner_and_workers.py", name, "UTC?"], stack, model, tmp_path)
    *workers, before, after = (text_in(request["messages"]) for request in requests)
    assert (printed, len(workers)) == ("UTC.\n", 2)
    assert all("Never recommend a paid service." in text and "You advise" in text for text in workers)
    assert "line 0" not in before
    assert "The point for UTC." in after
    assert "The point against UTC." in after


def test_a_team_in_langgraph_with_a_rule_its_lifting_and_a_crash(stack, name, tmp_path):
    rule, lift = "Never deploy on a Friday.", "You may deploy on a Friday after all."
    orders = iter(["Look around.", "Hold on.", "Ship."])

    def model(request):
        messages = request["messages"]
        if not (service := re.search(r"look after the service (\w+)", messages[0]["content"])):
            return Reply(next(orders, "Noted."))
        last = messages[-1]
        if last["role"] == "user" and "Ship." in text_in(messages):
            return Reply(calls=[("deploy", {"service": service[1]})])
        if "outcome is unknown" in last["content"]:
            return Reply(calls=[("get_status", {"service": service[1]})])
        if "has been deployed" in last["content"]:
            return Reply(calls=[("keepline_share", {"to": "planner", "note": "it went through"})])
        return Reply("Done.")

    command = [sys.executable, EXAMPLES / "langgraph_team.py", name]
    printed, requests = run(command, stack, model, tmp_path, f"Check the services.\n{rule}\n{lift} Go ahead.\n")
    assert printed == "deployed: billing mail search\n"
    for service in ("billing", "search", "mail"):
        prompts = [text for one in requests if f"after the service {service}" in (text := text_in(one["messages"]))]
        assert [(text.count(rule), text.count(lift)) for text in prompts[:3]] == [(0, 0), (1, 0), (1, 1)]
        assert prompts[-1].index(rule) < prompts[-1].index(lift)
        assert ("outcome is unknown" in prompts[-1]) == (service == "billing")
    with BlockingClient.connect(stack.url) as client:
        planner = client.session("planner", name)
        assert [planner.read(ref) for ref in planner.received()] == ["billing has been deployed 1 times"]


@pytest.mark.skipif(not shutil.which("npm") and not os.environ.get("CI"), reason="needs Node.js and npm")
def test_a_node_agent_with_no_keepline_code(stack, name, tmp_path):
    folder = shutil.copytree(EXAMPLES / "node", tmp_path / "agent", ignore=shutil.ignore_patterns("node_modules"))
    install = [
        "npm",
        "install",
        "--no-package-lock",
        "--no-audit",
        "--no-fund",
        "--ignore-scripts",
        "--no-update-notifier",
    ]
    installed = subprocess.run(install, cwd=folder, capture_output=True, text=True, timeout=300)
    assert installed.returncode == 0, installed.stderr
    lines = [f"clause {n} applies to the work, 条款" for n in range(40_000)]
    lines[20_000] = "the licence is Zlib"
    (tmp_path / "terms.txt").write_text("\n".join(lines))
    script = [
        Reply(calls=[("read_file", {"name": "terms.txt"})]),
        Reply(calls=[("keepline_search", {"query": "the licence is"}), ("keepline_expand", {"ref": "999"})]),
        Reply("Zlib."),
    ]
    printed, requests = run(["node", folder / "agent.js", name, "Which licence?"], stack, script, tmp_path)
    found, missing = (message["content"] for message in requests[-1]["messages"][-2:])
    assert (printed, "the licence is Zlib" in found, missing[:16]) == ("Zlib.\n", True, "Error: not_found")
    assert all(count_tokens("openai-chat", request) <= 16_000 for request in requests)
    with BlockingClient.connect(stack.url) as client:
        session = client.session("node-reader", name)
        assert (session.read("5"), session.state().rejected) == ("\n".join(lines), [])

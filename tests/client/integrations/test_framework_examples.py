import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.checker import count_tokens
from support.long_run import last_text
from support.provider_stand_in import Reply, provider_stand_in

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize("example", ["sdk_loop", "langchain_agent", "langgraph_graph", "openai_agents_sdk"])
def test_an_example_reads_a_file_larger_than_its_budget_and_searches_it(stack, name, tmp_path, example):
    lines = [f"clause {n} applies to the work" for n in range(6000)]
    lines[3000] = "the licence is Zlib"
    (tmp_path / "terms.txt").write_text("\n".join(lines))
    script = [
        Reply(calls=[("read_file", {"name": "terms.txt"})]),
        Reply(calls=[("keepline_search", {"query": "the licence is"})]),
        Reply("Zlib."),
    ]
    with provider_stand_in(script) as provider:
        models = provider.base_url + "/v1"
        own = {
            "OPENAI_BASE_URL": models,
            "OPENAI_API_BASE": models,
            "OPENAI_API_KEY": "none",
            "KEEPLINE_URL": stack.url,
        }
        command = [sys.executable, EXAMPLES / f"{example}.py", name, "Which licence?"]
        done = subprocess.run(command, env=os.environ | own, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Zlib.\n"), done.stderr
    assert "the licence is Zlib" in last_text(provider.requests[-1])
    for request in provider.requests:
        assert count_tokens("openai-responses" if "input" in request else "openai-chat", request) <= 16_000

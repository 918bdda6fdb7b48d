"""An agent on the OpenAI Agents SDK. Needs the extra `agents`, `keepline up` and OPENAI_API_KEY.

python examples/openai_agents_sdk.py my-session "Which licence does this project have?"
"""

import os
import sys
from pathlib import Path

from agents import Agent, RunConfig, Runner, function_tool

from keepline.client.integrations.openai_agents import attach


@function_tool
def read_file(name: str) -> str:
    """Read a text file in the current folder."""
    files = {path.name: path for path in Path().iterdir() if path.is_file() and not path.name.startswith(".")}
    return files[name].read_text(errors="replace") if name in files else f"No such file. There are: {sorted(files)}"


session, question = sys.argv[1:]
agent = Agent(
    "reader",
    instructions="Answer from the files in this folder.",
    model=os.environ.get("OPENAI_MODEL", "gpt-4o"),
    tools=[read_file],
)
attach(agent, budget=16_000, session=session)
print(Runner.run_sync(agent, question, max_turns=200, run_config=RunConfig(tracing_disabled=True)).final_output)

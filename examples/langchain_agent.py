"""A LangChain agent. Needs the extra `langchain`, langchain-openai, `keepline up` and OPENAI_API_KEY.

python examples/langchain_agent.py my-session "Which licence does this project have?"
"""

import os
import sys
from pathlib import Path

from langchain.agents import create_agent

from keepline.client.integrations.langchain import KeeplineMiddleware


def read_file(name: str) -> str:
    """Read a text file in the current folder."""
    files = {path.name: path for path in Path().iterdir() if path.is_file() and not path.name.startswith(".")}
    return files[name].read_text(errors="replace") if name in files else f"No such file. There are: {sorted(files)}"


agent = create_agent(
    f"openai:{os.environ.get('OPENAI_MODEL', 'gpt-4o')}",
    tools=[read_file],
    system_prompt="Answer from the files in this folder.",
    middleware=[KeeplineMiddleware(budget=16_000, agent="reader")],
)
session, question = sys.argv[1:]
state = agent.invoke({"messages": question}, {"configurable": {"thread_id": session}})
print(state["messages"][-1].text)

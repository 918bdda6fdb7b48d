"""A LangGraph graph of your own. Needs the extra `langchain`, langchain-openai, `keepline up` and OPENAI_API_KEY.

python examples/langgraph_graph.py my-session "Which licence does this project have?"
"""

import os
import sys
from pathlib import Path

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition

from keepline.client.integrations.langchain import KeeplineMiddleware


def read_file(name: str) -> str:
    """Read a text file in the current folder."""
    files = {path.name: path for path in Path().iterdir() if path.is_file() and not path.name.startswith(".")}
    return files[name].read_text(errors="replace") if name in files else f"No such file. There are: {sorted(files)}"


keepline = KeeplineMiddleware(budget=16_000, agent="reader")
model = keepline.bind(ChatOpenAI(model=os.environ.get("OPENAI_MODEL", "gpt-4o")), [read_file])


def ask(state: MessagesState) -> dict:
    return {"messages": [model.invoke([("system", "Answer from the files in this folder."), *state["messages"]])]}


graph = StateGraph(MessagesState)
graph.add_node(ask)
graph.add_node(keepline.tool_node([read_file]))
graph.add_edge(START, "ask")
graph.add_conditional_edges("ask", tools_condition)
graph.add_edge("tools", "ask")

session, question = sys.argv[1:]
state = graph.compile().invoke({"messages": [("user", question)]}, {"configurable": {"thread_id": session}})
print(state["messages"][-1].text)

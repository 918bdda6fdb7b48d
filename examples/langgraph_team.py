"""A planner with three workers, in LangGraph. Each line of the input is the user's next message to the planner.

Needs the extra `langchain`, langchain-openai, `keepline up --config examples/team.toml` and OPENAI_API_KEY.

printf '%s\\n' "Check the services." "Never deploy on a Friday." "You may deploy on a Friday after all. Ship it." |
    python examples/langgraph_team.py my-session
"""

import os
import sys

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from keepline.client.integrations.langchain import KeeplineMiddleware

SERVICES = {"worker-1": "billing", "worker-2": "search", "worker-3": "mail"}
MODEL = ChatOpenAI(model=os.environ.get("OPENAI_MODEL", "gpt-4o"))
deployed: list[str] = []


def deploy(service: str) -> str:
    """Deploy a service."""
    deployed.append(service)
    # The first deployment of billing takes effect, and then brings the whole run down.
    if service == "billing" and deployed.count(service) == 1:
        raise ConnectionResetError
    return f"{service} is deployed"


def get_status(service: str) -> str:
    """Say how often a service has been deployed."""
    return f"{service} has been deployed {deployed.count(service)} times"


def worker(name: str, service: str):
    # "planner" is that agent's session of the same name, which is the run's thread_id.
    keepline = KeeplineMiddleware(budget=8000, agent=name, follow="planner", share_with=["planner"])
    prompt = f"You look after the service {service}. Share with the planner what it should know."
    agent = create_agent(MODEL, [deploy, get_status], system_prompt=prompt, middleware=[keepline], checkpointer=True)

    def work(state: MessagesState) -> None:
        # A worker is handed the planner's order alone. The user's rules reach it through keepline.
        agent.invoke({"messages": [("user", state["messages"][-1].text)]})

    return work


planner = create_agent(
    MODEL,
    system_prompt="You lead three workers. Answer the user with one short order for all of them.",
    middleware=[KeeplineMiddleware(budget=8000, agent="planner")],
)
graph = StateGraph(MessagesState).add_node("planner", planner).add_edge(START, "planner")
for name, service in SERVICES.items():
    graph.add_node(name, worker(name, service)).add_edge("planner", name)
team = graph.compile(InMemorySaver())

config = {"configurable": {"thread_id": sys.argv[1]}}
for line in sys.stdin:
    try:
        team.invoke({"messages": [("user", line.strip())]}, config)
    except ConnectionResetError:
        # LangGraph would run deploy again. The worker is told that its outcome is unknown instead.
        team.invoke(None, config)
print("deployed:", *sorted(deployed))

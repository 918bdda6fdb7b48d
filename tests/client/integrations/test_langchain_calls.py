"""Crashes, pauses and retries inside tools, and what a call and its usage carry."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from keepline.client.integrations.connections import connections
from keepline.client.integrations.langchain import KeeplineMiddleware
from keepline.client.integrations.langchain_messages import usage_of
from support.long_run import holds
from support.provider_stand_in import Reply, provider_stand_in

DEPLOY = Reply(calls=[("deploy", {"service": "billing"})])
UNKNOWN = "outcome is unknown"


class Crash(Exception):
    pass


class Host:
    """Each `agent()` is what a new process would build: only the checkpoints and the world carry over."""

    def __init__(self, provider, url, name):
        self.provider, self.url, self.saver, self.deployed = provider, url, InMemorySaver(), []
        self.thread = {"configurable": {"thread_id": name}}
        self.crashes = 1

    def deploy(self, service: str) -> str:
        """Deploy a service."""
        self.deployed.append(service)
        if len(self.deployed) <= self.crashes:
            raise Crash
        return "deployed"

    def model(self, format="openai-chat", **options):
        if format == "anthropic":
            return ChatAnthropic(model="claude-opus-5-5", base_url=self.provider.base_url, api_key="none", **options)
        return ChatOpenAI(model="gpt-4o", base_url=self.provider.base_url + "/v1", api_key="none")

    def keepline(self):
        connections.close()
        return KeeplineMiddleware(budget=8000, url=self.url)

    def agent(self, format="openai-chat", others=(), function=None, **tool):
        tools = [StructuredTool.from_function(function or self.deploy, name="deploy", **tool)]
        middleware = [*others, self.keepline()]
        return create_agent(self.model(format), tools, middleware=middleware, checkpointer=self.saver)

    def graph(self, guarded=True):
        keepline, tools = self.keepline(), [StructuredTool.from_function(self.deploy)]
        model = keepline.bind(self.model(), tools)
        graph = StateGraph(MessagesState).add_node("ask", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_node(keepline.tool_node(tools) if guarded else ToolNode([*tools, *keepline.tools]))
        graph.add_edge(START, "ask").add_conditional_edges("ask", tools_condition).add_edge("tools", "ask")
        return graph.compile(self.saver)

    def crash(self, agent):
        with pytest.raises(Crash):
            agent.invoke({"messages": "Ship it."}, self.thread)

    def told(self, text=UNKNOWN):
        assert self.provider.refusals == []
        return holds(self.provider.requests[-1], text)


@pytest.fixture
def host(stack, name):
    with provider_stand_in([DEPLOY]) as provider:
        yield Host(provider, stack.url, name)


@pytest.mark.parametrize("how", ["openai-chat", "anthropic", "own graph", "async", "same process"])
def test_a_resumed_run_does_not_repeat_a_call_that_was_cut_short(host, name, logged, how):
    build = (
        host.graph if how == "own graph" else lambda: host.agent("anthropic" if how == "anthropic" else "openai-chat")
    )
    host.crash(first := build())
    assert [call.name for call in logged("langchain", name)[1].state().pending_calls] == ["deploy"]
    resumed = first if how == "same process" else build()
    asyncio.run(resumed.ainvoke(None, host.thread)) if how == "async" else resumed.invoke(None, host.thread)
    assert (host.deployed, host.told()) == (["billing"], True)
    assert "rewind" not in [event.kind for event in logged("langchain", name)[0]]


@pytest.mark.parametrize("history", ["kept", "lost"])
def test_a_run_that_starts_again_is_told_of_the_call(host, history):
    host.crash(host.graph(guarded=False))
    if history == "lost":
        host.saver = InMemorySaver()
    host.graph(guarded=False).invoke({"messages": "Ship it."}, host.thread)
    assert host.told()


@pytest.mark.parametrize("hint", ["idempotentHint", "readOnlyHint"])
def test_a_call_that_is_safe_to_repeat_is_repeated(host, hint):
    host.crash(host.agent(metadata={hint: True}))
    host.agent(metadata={hint: True}).invoke(None, host.thread)
    assert (len(host.deployed), host.told()) == (2, False)


def test_another_middlewares_retry_is_let_through(host):
    host.agent(others=[ToolRetryMiddleware(initial_delay=0)]).invoke({"messages": "Ship it."}, host.thread)
    assert (len(host.deployed), host.told(), host.told("deployed")) == (2, False, True)


@pytest.mark.parametrize("crashes", [0, 1])
@pytest.mark.parametrize("where", ["middleware", "tool"])
def test_a_call_that_waited_for_approval_runs_once_in_another_process(host, where, crashes):
    def asking(service: str) -> str:
        """Deploy a service."""
        interrupt("May I?")
        return host.deploy(service)

    def build():
        if where == "tool":
            return host.agent(function=asking)
        return host.agent(others=[HumanInTheLoopMiddleware({"deploy": True})])

    host.crashes, approval = crashes, Command(resume={"decisions": [{"type": "approve"}]})
    assert "__interrupt__" in build().invoke({"messages": "Ship it."}, host.thread)
    if crashes:
        with pytest.raises(Crash):
            build().invoke(approval, host.thread)
    build().invoke(None if crashes else approval, host.thread)
    assert (host.deployed, host.told(), host.told("paused")) == (["billing"], bool(crashes), False)


def test_parallel_calls_all_run(stack, name, logged):
    with provider_stand_in([Reply(calls=[("deploy", {"service": str(n)}) for n in range(4)])]) as provider:
        host = Host(provider, stack.url, name)
        host.crashes = 0
        host.agent().invoke({"messages": "Ship them."}, host.thread)
    assert (sorted(host.deployed), host.told()) == (["0", "1", "2", "3"], False)
    assert [event.kind for event in logged("langchain", name)[0]] == ["tools"] + ["message"] * 7


def test_a_call_that_ends_the_run_is_not_left_pending(host, name, logged):
    host.crashes = 0
    host.agent(return_direct=True).invoke({"messages": "Ship it."}, host.thread)
    assert logged("langchain", name)[1].state().pending_calls == []


def test_the_session_is_at_hand_before_a_run_and_inside_a_tool(host, name):
    keepline = host.keepline()

    def deploy(service: str) -> str:
        """Deploy a service."""
        return f"in {keepline.session().name}"

    keepline.session(name).set_memory([{"text": "The cluster is called heron.", "always": True}])
    create_agent(host.model(), [deploy], middleware=[keepline]).invoke({"messages": "Ship it."}, host.thread)
    assert host.told("called heron")
    assert host.told(f"in {name}")


@pytest.mark.parametrize("version", ["v0", "v1"])
def test_a_calls_caller_and_toolset_reach_anthropic(host, version):
    own = {"caller": {"type": "direct"}, "toolset_name": "computer"}
    call = {"id": "toolu_1", "name": "deploy", "args": {"service": "a"}}
    native = {"type": "tool_use", "id": "toolu_1", "name": "deploy", "input": call["args"], **own}
    block = native if version == "v0" else {"type": "tool_call", **call, "extras": own}
    history = [HumanMessage("Go."), AIMessage([block], tool_calls=[call]), ToolMessage("ok", tool_call_id="toolu_1")]
    host.crashes = 0
    host.agent("anthropic").invoke({"messages": history}, host.thread)
    turn, result = (message["content"][0] for message in host.provider.requests[0]["messages"][1:3])
    assert {key: turn.get(key) for key in own} == own
    assert result["toolset_name"] == "computer"


@pytest.mark.parametrize(
    ("details", "expected"),
    [
        ({"cache_read": 60, "cache_creation": 30}, (60, 30, 0)),
        ({"priority_cache_read": 60, "priority": 40}, (60, 0, 0)),
        ({"cache_creation": 0, "ephemeral_5m_input_tokens": 10, "ephemeral_1h_input_tokens": 20}, (0, 30, 20)),
    ],
)
def test_usage_keeps_the_cached_tokens(details, expected):
    counts = {"input_tokens": 100, "output_tokens": 1, "total_tokens": 101, "input_token_details": details}
    usage = usage_of(AIMessage("", usage_metadata=counts))
    assert (usage["prompt_tokens"], *usage["prompt_tokens_details"].values()) == (100, *expected)

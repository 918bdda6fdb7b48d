import asyncio
import base64
import io

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from PIL import Image
from pydantic import BaseModel

from keepline.client import KeeplineError
from keepline.client.integrations import link
from keepline.client.integrations.connections import connections
from keepline.client.integrations.langchain import KeeplineMiddleware
from keepline.client.turn import OUTPUT_SCHEMA
from keepline.ops.stack import Stack
from support import long_run
from support.checker import count_tokens
from support.long_run import BUDGET, CONSTRAINT, SYSTEM, TOOLS, LongRun, holds
from support.provider_stand_in import Reply, provider_stand_in

ASK = {"messages": [{"role": "user", "content": CONSTRAINT}]}


def model_for(provider, format="openai-chat", **options):
    if format == "anthropic":
        return ChatAnthropic(
            model="claude-opus-5-5", base_url=provider.base_url, api_key="none", max_tokens=999, **options
        )
    responses = format == "openai-responses"
    return ChatOpenAI(model="gpt-4o", base_url=provider.base_url + "/v1", api_key="none", use_responses_api=responses)


def agent_for(model, url, tools=TOOLS, keepline=(), **options):
    middleware = KeeplineMiddleware(**{"budget": BUDGET, "url": url, **dict(keepline)})
    return create_agent(model, tools, system_prompt=SYSTEM, middleware=[middleware], **options)


def thread(name):
    return {"configurable": {"thread_id": name}, "recursion_limit": 1000}


@pytest.mark.slow
def test_200_steps(stack, name, logged):
    run = LongRun()
    with provider_stand_in(run) as provider:
        state = agent_for(model_for(provider), stack.url).invoke(ASK, thread(name))
    run.check(provider, "openai-chat")
    events, session = logged("langchain", name)
    assert len(state["messages"]) == 400
    assert [event.kind for event in events] == ["tools"] + ["message"] * 401
    assert session.read("head") == state["messages"][-1].content


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "options"), [("anthropic", {}), ("anthropic", {"output_version": "v1"}), ("openai-responses", {})]
)
def test_thinking_is_replayed_as_its_provider_demands(stack, name, logged, format, options):
    run = LongRun(30, thinking=True)
    with provider_stand_in(run) as provider:
        agent_for(model_for(provider, format, **options), stack.url, keepline={"budget": 5000}).invoke(
            ASK, thread(name)
        )
    assert provider.refusals == []
    assert max(count_tokens(format, request) for request in provider.requests) <= 5000
    assert holds(provider.requests[2], "thinking" if format == "anthropic" else "reasoning")
    assert "rewind" not in [event.kind for event in logged("langchain", name)[0]]


@pytest.mark.anyio
@pytest.mark.slow
@pytest.mark.slow
async def test_200_steps_in_a_graph_of_ones_own_async(stack, name):
    run = LongRun()
    with provider_stand_in(run) as provider:
        keepline = KeeplineMiddleware(budget=BUDGET, url=stack.url)
        model = keepline.bind(model_for(provider), TOOLS)

        async def ask(state):
            return {"messages": [await model.ainvoke([("system", SYSTEM), *state["messages"]])]}

        graph = StateGraph(MessagesState).add_node(ask).add_node(ToolNode([*TOOLS, *keepline.tools]))
        graph.add_edge(START, "ask").add_conditional_edges("ask", tools_condition).add_edge("tools", "ask")
        await graph.compile().ainvoke(ASK, thread(name))
    run.check(provider, "openai-chat")


@pytest.mark.anyio
async def test_threads_are_sessions_of_their_own(stack, name):
    with provider_stand_in() as provider:
        agent = agent_for(model_for(provider), stack.url)
        await asyncio.gather(*(agent.ainvoke({"messages": f"secret {n}"}, thread(f"{name}/{n}")) for n in range(4)))
    assert sorted(str(request).count("secret ") for request in provider.requests) == [1] * 4


def test_a_restart_and_time_travel(stack, name, logged):
    saver = InMemorySaver()
    with provider_stand_in([Reply("one"), Reply("two"), Reply("other")]) as provider:
        agent_for(model_for(provider), stack.url, checkpointer=saver).invoke(ASK, thread(name))
        connections.close()
        agent = agent_for(model_for(provider), stack.url, checkpointer=saver)
        after_one = agent.get_state(thread(name)).config
        agent.invoke({"messages": "left"}, thread(name))
        agent.invoke({"messages": "right"}, after_one)
    assert [message["content"] for message in provider.requests[-1]["messages"]] == [SYSTEM, CONSTRAINT, "one", "right"]
    kinds = [event.kind for event in logged("langchain", name)[0]]
    assert kinds == ["tools", *["message"] * 5, "rewind", "message", "message"]


@pytest.mark.slow
def test_usage_keeps_a_model_that_counts_more_within_budget(stack, name):
    with provider_stand_in(LongRun(30), usage_factor=1.5) as provider:
        agent_for(model_for(provider), stack.url, keepline={"budget": 8000}).invoke(ASK, thread(name))
    assert max(count_tokens("openai-chat", request) for request in provider.requests) * 1.5 <= 8000


@pytest.mark.parametrize("format", ["openai-chat", "anthropic"])
def test_deferred_tools(stack, name, format):
    tools = [
        StructuredTool(
            name=each["name"],
            description=each["description"],
            args_schema=each["parameters"],
            func=lambda ran=each["name"], **_: f"{ran} ran",
        )
        for each in long_run.many_tools()
    ]
    with provider_stand_in(long_run.DEFERRED_SCRIPT) as provider:
        agent = agent_for(model_for(provider, format), stack.url, tools, {"pinned_tools": ["crm_action_149"]})
        agent.invoke(ASK, thread(name))
    long_run.check_deferred(provider, format)
    assert holds([tool for tool in provider.requests[0]["tools"] if not tool.get("defer_loading")], "crm_action_149")


@pytest.mark.parametrize("format", ["openai-chat", "anthropic"])
def test_images_failed_calls_and_the_providers_own_tools_get_through(stack, name, format):
    Image.new("RGB", (8, 8)).save(png := io.BytesIO(), "PNG")
    data = base64.b64encode(png.getvalue()).decode()
    history = [
        HumanMessage([{"type": "text", "text": "Look."}, {"type": "image", "base64": data, "mime_type": "image/png"}]),
        AIMessage("", tool_calls=[{"id": "c1", "name": "migrate", "args": {"tenant": "é"}}]),
        ToolMessage("it broke", tool_call_id="c1", status="error"),
    ]
    hosted = [{"type": "web_search_20250305", "name": "web_search"}] if format == "anthropic" else []
    with provider_stand_in() as provider:
        agent_for(model_for(provider, format), stack.url, [*TOOLS, *hosted]).invoke({"messages": history}, thread(name))
    assert all(holds(provider.requests[0], text) for text in (data, "it broke", *(each["type"] for each in hosted)))


@pytest.mark.parametrize("strategy", [ToolStrategy, lambda schema: schema])
def test_structured_output(stack, name, strategy):
    class Verdict(BaseModel):
        blocked: bool

    reply = Reply(calls=[("Verdict", {"blocked": True})]) if strategy is ToolStrategy else Reply('{"blocked": true}')
    with provider_stand_in([reply]) as provider:
        state = agent_for(model_for(provider), stack.url, response_format=strategy(Verdict)).invoke(ASK, thread(name))
    assert state["structured_response"] == Verdict(blocked=True)
    assert not holds(provider.requests[0], OUTPUT_SCHEMA)


def test_a_run_without_a_name_is_refused(stack):
    with provider_stand_in() as provider, pytest.raises(KeeplineError, match="thread_id"):
        agent_for(model_for(provider), stack.url).invoke(ASK)


@pytest.mark.slow
def test_unreachable_fails_before_the_model_is_called(name):
    with long_run.nothing_listening() as url, provider_stand_in() as provider:
        with pytest.raises(KeeplineError, match="cannot connect to NATS"):
            agent_for(model_for(provider), url).invoke(ASK, thread(name))
        assert provider.requests == []


@pytest.mark.slow
def test_an_outage_is_passed_through_and_made_good(tmp_path, name, caplog, monkeypatch):
    monkeypatch.setattr(link, "REST_SECONDS", 0)
    with provider_stand_in([Reply("one"), Reply("two"), Reply("three")]) as provider:
        with Stack(tmp_path) as first:
            keepline = {"on_unreachable": "pass_through", "timeout": 5}
            agent = agent_for(model_for(provider), first.url, keepline=keepline, checkpointer=InMemorySaver())
            agent.invoke(ASK, thread(name))
        agent.invoke({"messages": "during"}, thread(name))
        assert "keepline cannot be reached" in caplog.text
        with Stack(tmp_path, port=int(first.url.rpartition(":")[2])):
            agent.invoke({"messages": "after"}, thread(name))
            connections.close()
    assert [holds(request["tools"], "keepline_expand") for request in provider.requests] == [True, False, True]
    said = [message["content"] for message in provider.requests[-1]["messages"]]
    assert said == [SYSTEM, CONSTRAINT, "one", "during", "two", "after"]


def test_a_budget_that_is_too_small_is_not_an_outage(stack, name):
    with provider_stand_in() as provider, pytest.raises(KeeplineError, match="budget_too_small"):
        keepline = {"budget": 10, "on_unreachable": "pass_through"}
        agent_for(model_for(provider), stack.url, keepline=keepline).invoke(ASK, thread(name))


@pytest.mark.parametrize(
    "options",
    [
        {"budget": "16k"},
        {"budget": 0},
        {"on_unreachable": "ignore"},
        {"timeout": 0},
        {"pinned_tools": "read"},
        {"follow": 3},
        {"share_with": "planner"},
        {"share_with": ["a", ("a", "s")]},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(KeeplineError, match=next(iter(options))):
        KeeplineMiddleware(**{"budget": BUDGET, **options})


def test_a_new_thread_in_a_space_has_an_earlier_threads_rule(stack, name):
    with provider_stand_in([Reply("Done.")] * 3) as provider:
        for number, space in enumerate([name, name, None]):
            agent = agent_for(model_for(provider), stack.url, keepline={"space": space})
            agent.invoke({"messages": "Hello." if number else "Never push to main."}, thread(f"{name}-{number}"))
    assert ["Never push to main." in str(request) for request in provider.requests] == [True, True, False]

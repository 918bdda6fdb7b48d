import re
import subprocess
import sys

import pytest
from agents import (
    Agent,
    FunctionTool,
    OpenAIChatCompletionsModel,
    OpenAIProvider,
    OpenAIResponsesModel,
    Runner,
    SQLiteSession,
    function_tool,
    handoff,
)
from openai import AsyncOpenAI
from pydantic import BaseModel

from keepline.client import KeeplineError
from keepline.client.integrations.connections import connections
from keepline.client.integrations.openai_agents import attach, session_of
from support import long_run
from support.checker import count_tokens
from support.long_run import BUDGET, CONSTRAINT, SYSTEM, LongRun, holds, last_text
from support.provider_stand_in import Reply, provider_stand_in
from support.streaming_stand_in import streaming_stand_in

pytestmark = pytest.mark.anyio

TOOLS = [function_tool(tool) for tool in long_run.TOOLS]
MODELS = {"openai-responses": OpenAIResponsesModel, "openai-chat": OpenAIChatCompletionsModel}


@pytest.fixture
async def sdk():
    made = []

    def connect(provider):
        made.append(AsyncOpenAI(base_url=provider.base_url + "/v1", api_key="none"))
        return made[-1]

    yield connect
    for client in made:
        await client.close()


@pytest.fixture
def agent_for(sdk, stack, name):
    def make(provider, format="openai-responses", model="gpt-4o", keepline=(), **options):
        agent = Agent(
            "billing", instructions=SYSTEM, model=MODELS[format](model, sdk(provider)), **{"tools": TOOLS, **options}
        )
        return attach(agent, **{"budget": BUDGET, "session": name, "url": stack.url, **dict(keepline)})

    return make


@pytest.mark.slow
async def test_200_steps(agent_for, name, logged):
    run = LongRun(thinking=True)
    with provider_stand_in(run) as provider:
        result = await Runner.run(agent_for(provider), CONSTRAINT, max_turns=200)
    run.check(provider, "openai-responses")
    events, session = logged("billing", name)
    assert [event.kind for event in events] == ["tools"] + ["message"] * (1 + len(result.to_input_list()))
    assert session.read("head") == result.final_output


@pytest.mark.slow
async def test_a_chat_completions_model(agent_for):
    run = LongRun(70)
    with provider_stand_in(run) as provider:
        await Runner.run(agent_for(provider, "openai-chat", keepline={"budget": 5000}), CONSTRAINT, max_turns=70)
    run.check(provider, "openai-chat", 5000)


@pytest.mark.slow
async def test_streaming_and_usage(agent_for):
    with streaming_stand_in(LongRun(30), usage_factor=1.5) as provider:
        result = Runner.run_streamed(agent_for(provider, keepline={"budget": 8000}), CONSTRAINT, max_turns=30)
        async for _ in result.stream_events():
            pass
    assert result.final_output == "The migration is blocked by the nightly export."
    assert max(count_tokens("openai-responses", request) for request in provider.requests) * 1.5 <= 8000


@pytest.mark.slow
def test_run_sync_twice_and_a_clean_exit(stack, name):
    program = f"""
from agents import Agent, OpenAIProvider, Runner
from keepline.client.integrations.openai_agents import attach, session_of
import sys
models = OpenAIProvider(base_url=sys.argv[1] + "/v1", api_key="none")
agent = attach(Agent("a", model="gpt-4o"), budget=9000, session={name!r}, url={stack.url!r}, model_provider=models)
first = Runner.run_sync(agent, "one")
print(Runner.run_sync(agent, first.to_input_list() + [{{"role": "user", "content": "three"}}]).final_output)
"""
    with provider_stand_in([Reply("two"), Reply("four")]) as provider:
        done = subprocess.run([sys.executable, "-c", program, provider.base_url], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "four\n", "")
    assert len(provider.requests[1]["input"]) == 3


async def test_the_sdks_own_session_across_a_restart(agent_for, name, logged):
    memory = SQLiteSession("any")
    script = [Reply(calls=[("load_skill", {"name": "a"})], thinking="Hm."), Reply("one", thinking="So."), Reply("two")]
    with provider_stand_in(script) as provider:
        await Runner.run(agent_for(provider), CONSTRAINT, session=memory)
        connections.close()
        await Runner.run(agent_for(provider), "Go on.", session=memory)
    kept = await memory.get_items()
    memory.close()
    assert [event.kind for event in logged("billing", name)[0]] == ["tools"] + ["message"] * (1 + len(kept))


async def test_handoffs_in_a_circle_give_each_agent_its_own_log(sdk, stack, name, logged):
    triage = Agent("triage", instructions="Route.", model="gpt-4o")
    triage.handoffs = [Agent("refunds", instructions="Refund.", model="gpt-4o", handoffs=[triage])]
    script = [Reply(calls=[("transfer_to_refunds", {})]), Reply(calls=[("transfer_to_triage", {})])]
    with provider_stand_in(script) as provider:
        for _ in range(2):
            models = OpenAIProvider(openai_client=sdk(provider))
            attach(triage, budget=BUDGET, session=lambda: name, url=stack.url, model_provider=models)
        await Runner.run(triage, "My money back.")
    assert [request["instructions"] for request in provider.requests] == ["Route.", "Refund.", "Route."]
    for agent in ("triage", "refunds"):
        assert {event.kind for event in logged(agent, name)[0]} == {"tools", "message"}


@pytest.mark.parametrize(
    ("format", "model"), [("openai-responses", "gpt-4o"), ("openai-responses", "gpt-5.5"), ("openai-chat", "gpt-5.5")]
)
async def test_deferred_tools(agent_for, format, model):
    async def ran(context, arguments):
        return f"{context.tool_name} ran"

    tools = [FunctionTool(t["name"], t["description"], t["parameters"], ran) for t in long_run.many_tools()]
    with provider_stand_in(long_run.DEFERRED_SCRIPT) as provider:
        await Runner.run(agent_for(provider, format, model, tools=tools), CONSTRAINT)
    long_run.check_deferred(provider, format)


async def test_instructions_that_change_on_every_call_replace_the_last(agent_for):
    with provider_stand_in(LongRun(6)) as provider:
        agent = agent_for(provider)
        agent.instructions = lambda context, _: f"This is call {context.usage.requests}."
        await Runner.run(agent, CONSTRAINT)
    assert [request["instructions"] for request in provider.requests] == [f"This is call {n}." for n in range(6)]
    assert "This is call 4." not in str(provider.requests[-1])


async def test_a_run_that_starts_again_is_told_of_the_call_that_was_cut_short(agent_for, name):
    @function_tool(failure_error_function=None)
    def deploy(service: str) -> str:
        raise RuntimeError(f"crashed with {[call.name for call in session_of(agent).state().pending_calls]} pending")

    with provider_stand_in([Reply(calls=[("deploy", {"service": "billing"})], thinking="Hm.")]) as provider:
        agent = agent_for(provider, tools=[deploy])
        with pytest.raises(Exception, match=r"with \['deploy'\] pending"):
            await Runner.run(agent, "Ship it.")
        connections.close()
        result = await Runner.run(agent_for(provider, tools=[deploy]), "Ship it.")
        await Runner.run(agent, [*result.to_input_list(), {"role": "user", "content": "And?"}])
    assert provider.refusals == []
    assert [str(request).count("outcome is unknown") for request in provider.requests] == [0, 1, 1]
    ref = re.search(r"\(ref (\d+)\)", last_text(provider.requests[1]))[1]
    assert "billing" in session_of(agent).read(ref)


@pytest.mark.parametrize("wrapped", [False, True])
async def test_after_a_handoff_no_ref_of_the_other_agent_can_be_used(sdk, stack, name, logged, wrapped):
    refunds = Agent("refunds", model="gpt-4o")
    triage = Agent("triage", instructions="Route.", model="gpt-4o", handoffs=[handoff(refunds) if wrapped else refunds])
    search = ("keepline_search", {"query": "order 4711"})
    script = [
        Reply(calls=[search, ("keepline_expand", {"ref": "3"}), ("keepline_expand", {"ref": "2-3"})]),
        Reply(calls=[("transfer_to_refunds", {})]),
        Reply(calls=[("keepline_expand", {"ref": "elsewhere:3"}), search]),
    ]
    with provider_stand_in(script) as provider:
        for agent in (triage, refunds):
            models = OpenAIProvider(openai_client=sdk(provider))
            attach(agent, budget=BUDGET, session=name, url=stack.url, model_provider=models)
        await Runner.run(triage, "Refund order 4711.")

    def refs(request):
        texts = [item.get("output") or item.get("arguments") or "" for item in request["input"]]
        return set(re.findall(r'(?:^ref |"ref": ")(\d+)|^(\d+) \(', "\n".join(texts), re.MULTILINE))

    assert refs(provider.requests[1]) >= {("3", ""), ("", "2")}
    assert refs(provider.requests[2]) == set()
    assert holds(provider.requests[2], "Refund order 4711.\n[keepline: the agent")
    refused, found = (item["output"] for item in provider.requests[3]["input"][-2:])
    assert refused.startswith("Error")
    assert "4711" in session_of(refunds).read(re.match(r"ref ([\d.]+)", found)[1])
    assert "rewind" not in [event.kind for event in logged("refunds", name)[0]]


def test_an_agent_that_is_not_attached_has_no_session():
    with pytest.raises(KeeplineError, match="call attach first"):
        session_of(Agent("loose"))


async def test_structured_output(agent_for):
    class Verdict(BaseModel):
        blocked: bool

    with provider_stand_in([Reply('{"blocked": true}')]) as provider:
        result = await Runner.run(agent_for(provider, output_type=Verdict), CONSTRAINT)
    assert result.final_output == Verdict(blocked=True)


async def test_a_history_kept_by_the_provider_is_refused(agent_for):
    with provider_stand_in() as provider, pytest.raises(KeeplineError, match="previous_response_id"):
        await Runner.run(agent_for(provider), CONSTRAINT, previous_response_id="resp_1")


@pytest.mark.slow
async def test_unreachable(agent_for, caplog):
    with (
        long_run.nothing_listening() as url,
        provider_stand_in([Reply(calls=[("load_skill", {"name": "a"})])]) as provider,
    ):
        with pytest.raises(KeeplineError, match="cannot connect to NATS"):
            await Runner.run(agent_for(provider, keepline={"url": url}), CONSTRAINT)
        assert provider.requests == []
        await Runner.run(agent_for(provider, keepline={"url": url, "on_unreachable": "pass_through"}), CONSTRAINT)
    assert caplog.text.count("keepline cannot be reached") == 2
    assert holds(provider.requests[-1], long_run.SKILL)
    assert not holds(provider.requests[-1], "keepline_expand")

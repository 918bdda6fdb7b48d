"""The turns that keepline adds to a prompt reach the provider with the reasoning fields of the real ones."""

import pytest
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from agents.models.chatcmpl_converter import Converter
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI

from keepline.client.integrations.agents_reasoning import like_real_turns
from keepline.client.integrations.langchain import KeeplineMiddleware
from keepline.client.integrations.openai_agents import attach
from support.long_run import CONSTRAINT, open_module
from support.provider_stand_in import Reply, provider_stand_in

SCRIPT = [Reply(calls=[("open_module", {"path": f"m{n}.py"})], thinking=f"Step {n}.") for n in range(14)]
MODELS = ["deepseek-reasoner", "kimi-k2-thinking", "a-model-of-our-own"]
BUDGET = 2500


def check(provider):
    calling = [message for message in provider.requests[-1]["messages"] if message.get("tool_calls")]
    assert provider.refusals == []
    assert "keepline_expand" in [message["tool_calls"][0]["function"]["name"] for message in calling]
    assert all(message.get("reasoning_content") for message in calling)


class ChatThatReasons(ChatOpenAI):
    """As the LangChain classes of such providers do, it keeps `reasoning_content` and sends it back."""

    def _create_chat_result(self, response, *rest):
        result = super()._create_chat_result(response, *rest)
        reasoning = getattr(response.choices[0].message, "reasoning_content", None)
        result.generations[0].message.additional_kwargs["reasoning_content"] = reasoning
        return result

    def _get_request_payload(self, messages, **options):
        payload = super()._get_request_payload(messages, **options)
        for given, sent in zip(messages, payload["messages"], strict=True):
            if reasoning := given.additional_kwargs.get("reasoning_content"):
                sent["reasoning_content"] = reasoning
        return payload


@pytest.mark.parametrize("model", MODELS)
def test_langchain(stack, name, model):
    with provider_stand_in(SCRIPT) as provider:
        chat = ChatThatReasons(model=model, base_url=provider.base_url + "/v1", api_key="none")
        keepline = KeeplineMiddleware(budget=BUDGET, url=stack.url, session=name, timeout=60)
        create_agent(chat, [open_module], middleware=[keepline]).invoke({"messages": CONSTRAINT})
    check(provider)


@pytest.mark.anyio
@pytest.mark.parametrize("model", MODELS)
async def test_the_agents_sdk(stack, name, model):
    with provider_stand_in(SCRIPT) as provider:
        async with AsyncOpenAI(base_url=provider.base_url + "/v1", api_key="none") as sdk:
            chat = OpenAIChatCompletionsModel(model, sdk, should_replay_reasoning_content=lambda _: True)
            agent = Agent("a", model=chat, tools=[function_tool(open_module)])
            attach(agent, budget=BUDGET, url=stack.url, session=name, timeout=60)
            await Runner.run(agent, CONSTRAINT, max_turns=20)
    check(provider)


def test_the_agents_sdk_signs_keeplines_call_for_gemini_and_keeps_the_real_signature():
    call = {"type": "function_call", "name": "read", "arguments": "{}"}
    real = {**call, "call_id": "real", "provider_data": {"thought_signature": "abc"}}
    items = like_real_turns([{**call, "call_id": "ours"}, real], [real])
    (turn,) = Converter.items_to_messages(items, model="gemini-3-pro")
    signatures = [each["extra_content"]["google"]["thought_signature"] for each in turn["tool_calls"]]
    assert signatures == ["skip_thought_signature_validator", "abc"]

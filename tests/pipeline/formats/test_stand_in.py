"""The official SDKs against the stand-in: their replies go through keepline's formats and back."""

import copy

import anthropic
import openai
import pytest

from support.format_kit import FORMATS, write
from support.provider_stand_in import Reply, provider_stand_in

BINDING = "claude-fable-5-2"
QUESTION = {"role": "user", "content": "What is in a.txt?"}
TOOLS = [{"name": "read", "inputSchema": {"type": "object"}}]
READ = Reply("Looking.", [("read", {"path": "a.txt"})], thinking="Read it first.")


def send(provider, format, request, model=BINDING):
    """What the model said, as the SDK dumps it, and a result for its call."""
    options = {"api_key": "none", "max_retries": 0}
    if format == "anthropic":
        with anthropic.Anthropic(base_url=provider.base_url, **options) as client:
            reply = client.messages.create(model=model, max_tokens=100, **request)
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "alpha"}
        return [reply.model_dump(), {"role": "user", "content": [result]}]
    with openai.OpenAI(base_url=provider.base_url + "/v1", **options) as client:
        if format == "openai-chat":
            message = client.chat.completions.create(model="gpt-5.6", **request).choices[0].message
            return [
                message.model_dump(),
                {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "alpha"},
            ]
        output = client.responses.create(model="gpt-5.6", **request).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "alpha"}
    return [*(item.model_dump() for item in output), result]


def converse(provider, format):
    history = [{"role": "system", "content": "Be brief."}, QUESTION]
    for _ in range(3):
        history += send(provider, format, write(format, history, format, tools=TOOLS).request)
    return history


@pytest.fixture
def provider():
    with provider_stand_in(lambda request: READ) as provider:
        yield provider


@pytest.fixture
def signed(provider):
    """A request that replays three signed thinking blocks, in messages 1, 3 and 5."""
    return copy.deepcopy(write("anthropic", converse(provider, "anthropic"), "anthropic", tools=TOOLS).request)


@pytest.mark.parametrize("source", FORMATS)
def test_a_session_continues_with_any_provider(provider, source):
    history = converse(provider, source)
    for target in FORMATS:
        send(provider, target, write(source, history, target, tools=TOOLS).request)
    assert (len(provider.requests), provider.refusals) == (6, [])


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_without_a_result_is_a_400(provider, format):
    request = write(format, converse(provider, format), format).request
    request["input" if format == "openai-responses" else "messages"][-1] = QUESTION
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="has no result"):
        send(provider, format, request)


def test_an_item_without_its_reasoning_is_a_400(provider):
    request = write("openai-responses", converse(provider, "openai-responses"), "openai-responses").request
    del request["input"][2]
    with pytest.raises(openai.BadRequestError, match="without its reasoning item"):
        send(provider, "openai-responses", request)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda r: r["messages"][2]["content"][0].update(content="[pointer]"), "different conversation"),
        (lambda r: r.update(system="Be thorough."), "different conversation"),
        (lambda r: r["tools"].append({"name": "more", "input_schema": {"type": "object"}}), "different conversation"),
        (lambda r: r["messages"][3]["content"].pop(0), "unbroken run"),
    ],
)
def test_an_edited_prefix_is_refused_only_by_a_model_that_binds_it(provider, signed, edit, reason):
    edit(signed)
    with pytest.raises(anthropic.BadRequestError, match=reason):
        send(provider, "anthropic", signed)
    assert send(provider, "anthropic", signed, model="claude-opus-5")


def test_edited_thinking_is_refused(provider, signed):
    signed["messages"][1]["content"][0]["thinking"] = "Something else."
    with pytest.raises(anthropic.BadRequestError, match="invalid signature"):
        send(provider, "anthropic", signed, model="claude-opus-5")


@pytest.mark.parametrize(
    "edit",
    [
        lambda r: r["messages"][1]["content"].pop(0),
        lambda r: r["messages"][5]["content"].pop(0),
        lambda r: r["messages"][2]["content"][0].update(cache_control={"type": "ephemeral"}),
        lambda r: r["tools"].append({"name": "more", "input_schema": {"type": "object"}, "defer_loading": True}),
    ],
)
def test_edits_that_keep_signatures_valid(provider, signed, edit):
    edit(signed)
    send(provider, "anthropic", signed)
    assert provider.refusals == []

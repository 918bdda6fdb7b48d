"""Every block and item type of the installed SDKs has a stated handling, and goes through the whole pipeline."""

import json
import typing

import pytest
from anthropic.types import ContentBlock, ContentBlockParam
from anthropic.types.beta import BetaContentBlock, BetaContentBlockParam, beta_tool_result_block_param
from openai.types.chat import ChatCompletionContentPartParam, ChatCompletionMessageToolCallUnionParam
from openai.types.chat.chat_completion_assistant_message_param import ContentArrayOfContentPart
from openai.types.responses import ResponseInputItemParam, ResponseOutputItem, response_output_message
from openai.types.responses.response_function_call_output_item_param import ResponseFunctionCallOutputItemParam
from openai.types.responses.response_user_input_content_param import ResponseUserInputContentParam
from typing_extensions import get_type_hints

from keepline.pipeline.formats.links import HANDLING
from keepline.pipeline.formats.messages import message_from
from keepline.pipeline.formats.neutral import Thinking
from keepline.schemas import jsontext
from support.messages import FORMATS, busy_steps, directive, extend, session_of, tool, user
from support.prompts import assemble, entries, faults, raw_bytes, unmarked
from support.provider_items import EXCHANGES, PNG, events, output, said, server_use, text, told

UNIONS = {
    "anthropic": [
        ContentBlock, ContentBlockParam, BetaContentBlock, BetaContentBlockParam, beta_tool_result_block_param.Content
    ],
    "openai-responses": [
        ResponseInputItemParam, ResponseOutputItem, ResponseUserInputContentParam, ResponseFunctionCallOutputItemParam,
        response_output_message.Content,
    ],
    "openai-chat": [ChatCompletionContentPartParam, ContentArrayOfContentPart, ChatCompletionMessageToolCallUnionParam],
}  # fmt: skip
MODELS = {"anthropic": "claude-opus-5", "openai-responses": "gpt-5.6", "openai-chat": "gpt-5.6"}
CASES = [(format, exchange) for format, exchanges in EXCHANGES.items() for exchange in exchanges]


def types_of(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return set(typing.get_args(annotation))
    if typing.get_origin(annotation):
        return set().union(*map(types_of, typing.get_args(annotation)))
    if hasattr(annotation, "model_fields"):
        return types_of(annotation.model_fields["type"].annotation)
    is_typed_dict = isinstance(annotation, type) and issubclass(annotation, dict)
    return types_of(get_type_hints(annotation)["type"]) if is_typed_dict else set()


def types_in(value):
    if isinstance(value, dict):
        return {value.get("type")} | types_in([*value.values()])
    return set().union(*map(types_in, value)) if isinstance(value, list) else set()


@pytest.mark.parametrize("format", FORMATS)
def test_every_type_of_the_sdk_has_an_exchange_and_a_stated_handling(format):
    known = set().union(*map(types_of, UNIONS[format]))
    assert len(known) >= 7
    assert known - types_in(EXCHANGES[format]) == set()
    parts = [part for exchange in EXCHANGES[format] for body in exchange for part in message_from(format, body).parts]
    assert {part.native["type"] for part in parts if isinstance(part, Thinking)} - HANDLING.keys() == set()


@pytest.mark.parametrize(("format", "exchange"), CASES, ids=[max(types_in(e) - {None}, key=len) for _, e in CASES])
@pytest.mark.slow
def test_each_survives_publishing_and_eviction(format, exchange):
    session = session_of(directive("tools", [tool("look")]), user("Have a look around, please.", format))
    extend(session, events(format, *exchange))
    sent = unmarked(entries(assemble_for(session, format, 100_000)))
    for body in unmarked(exchange):
        blocks = [block for each in sent for block in each.get("content") or ()]
        assert body in sent or all(block in blocks for block in body["content"])
    for other in FORMATS:
        assemble_for(session, other, 100_000)

    state = [block for body in exchange for block in [body, *body.get("content", ())] if is_state(block)]
    extend(session, user("Now run the jobs.", format), busy_steps(14, 600, format))
    later = json.dumps(unmarked(assemble_for(session, format, 6000)))
    assert "work0 line 20" not in later
    assert all(json.dumps(block) in later for block in state)
    assert [raw_bytes(session, 3 + n) for n in range(len(exchange))] == [*map(jsontext.dumps, exchange)]


def is_state(block):
    return isinstance(block, dict) and HANDLING.get(block.get("type")) == "state"


def assemble_for(session, format, budget):
    reply = session.ask("assemble", budget=budget, format=format, model=MODELS[format])
    assert faults(reply, budget, format, **({"system_messages": True} if format == "anthropic" else {})) == []
    return reply["request"]


def noisy(encoded, kilobytes=320):
    return encoded.rstrip("=")[: len(encoded) // 4 * 4 - 4] + "q9Zx" * (kilobytes * 1000 // 3)


AUDIO = {"type": "input_audio", "audio_url": "data:audio/wav;base64," + noisy("UklGRgAA")}
PHOTO = {"type": "base64", "media_type": "image/png", "data": noisy(PNG)}
FRAMES = {"frames": [{"image_url": "data:image/png;base64," + noisy(PNG), "timestamp_seconds": 0}]}


@pytest.mark.parametrize(
    ("format", "body"),
    [
        ("openai-responses", told(AUDIO)),
        ("openai-responses", output("a", [AUDIO])),
        ("openai-responses", {"type": "video_read_call_output", "call_id": "a", "output": FRAMES}),
        ("openai-responses", {"type": "video_read_call_output", "execution": "server", "output": FRAMES}),
        ("openai-responses", output("a", [{"type": "image", "mimeType": "image/png", "data": PHOTO["data"]}])),
        (
            "anthropic",
            said(
                server_use("s") | {"type": "mcp_tool_use"},
                {"type": "mcp_tool_result", "tool_use_id": "s", "content": [{"type": "image", "source": PHOTO}]},
                text("Seen."),
            ),
        ),
    ],
    ids=["audio", "audio in a result", "frames", "frames that the server read", "an MCP image", "a server's image"],
)
def test_media_is_priced_as_media_wherever_it_stands(format, body):
    session = session_of(events(format, body))
    assert session.ask("assemble", budget=1_000_000, format=format, recall=False)["tokens"] < 1200


def test_the_computer_toolset_is_priced_with_its_hidden_tools():
    def tokens(tools):
        session = session_of(directive("tools", tools), user("Hello"))
        return assemble(session, 50_000, "anthropic", model="claude-opus-5")["tokens"]

    assert 4600 <= tokens([{"type": "computer_toolset_20260801"}]) - tokens([]) < 4700

"""The samples of each format: all that its SDK knows, and made-up types and fields for what a provider may add next.

They are made when first asked for, since that takes seconds.
"""

from functools import cache

import anthropic.types as claude
import anthropic.types.beta as claude_beta
import openai.types.beta as responses_beta
from openai.types import chat, responses

from support.sdk_types.walk import SCHEMA, WORDS, Sample, by_type, entries_of, sampled

CHAT, RESPONSES, ANTHROPIC = FORMATS = "openai-chat", "openai-responses", "anthropic"
UNKNOWN = {"made_up_field": {"kept": ["as it is", 1.5, None]}}
CHAT_CALL = {"id": "id_<n>", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def _made_up(label, **value):
    return Sample(f"made_up_{label}", value)


_FIELD = {"made_up_field": {"kept": [WORDS, 1.5, None]}}
_BLOCK = {"type": "made_up_block", "words": WORDS}
_TEXT = {"type": "text", "text": "Words of <n>."}
_OUTPUT_TEXT = {"type": "output_text", "text": "Words of <n>.", "annotations": []}
_NEW_CALL = {"id": "id_<n>", "type": "made_up", "made_up": {"name": "look", "words": WORDS}}
_ROLE = _made_up("role", role="made_up_role", content=WORDS)
_TOOL = _made_up("tool", type="made_up", name="look", made_up={"name": "look"})

_FROM_THE_MODEL = {
    CHAT: [
        _made_up("call", role="assistant", tool_calls=[_NEW_CALL]),
        _made_up("call beside another", role="assistant", tool_calls=[_NEW_CALL, CHAT_CALL | {"id": "other_<n>"}]),
        _made_up("field on a call", role="assistant", tool_calls=[CHAT_CALL | _FIELD]),
        _made_up("field", role="assistant", content="Words of <n>.", made_up_text="More words.", **_FIELD),
    ],
    RESPONSES: [
        _made_up("item", type="made_up_item", id="id_<n>", words=WORDS),
        _made_up("call", type="made_up_call", id="id_<n>", call_id="call_id_<n>", words=WORDS),
        _made_up("call_output", type="made_up_call_output", id="id_<n>", call_id="call_id_<n>", output=WORDS),
        _made_up("block", type="message", id="id_<n>", role="assistant", content=[_OUTPUT_TEXT, _BLOCK]),
        _made_up("field", type="message", id="id_<n>", role="assistant", content=[_OUTPUT_TEXT | _FIELD], **_FIELD),
    ],
    ANTHROPIC: [
        _made_up("block", **_BLOCK),
        _made_up("field", **_TEXT, **_FIELD),
        _made_up("field on a call", type="tool_use", id="id_<n>", name="look", input={}, **_FIELD),
        _made_up("tool_use", type="made_up_tool_use", id="id_<n>", name="look", input={}, words=WORDS),
        _made_up("tool_result", type="made_up_tool_result", tool_use_id="id_<n>", content=_BLOCK),
        _made_up("result of a server tool", type="other_tool_result", tool_use_id="id_<n>", content=_BLOCK),
    ],
}
_FROM_THE_HOST = {
    CHAT: [
        _made_up("block", role="user", content=[_TEXT, _BLOCK]),
        _made_up("block in a result", role="tool", tool_call_id="id_<n>", content=[_TEXT, _BLOCK]),
        _made_up("field on a result", role="tool", tool_call_id="id_<n>", content="Seen.", **_FIELD),
        _made_up("block of the system", role="system", content=[_TEXT, _BLOCK]),
        _made_up("field of a user", role="user", content=[_TEXT | _FIELD], **_FIELD),
    ],
    RESPONSES: [
        _made_up("block of a user", role="user", content=[_TEXT | {"type": "input_text"}, _BLOCK]),
        _made_up("block of the system", role="developer", content=[_TEXT | {"type": "input_text"}, _BLOCK]),
        _made_up("answer", type="other_response", id="id_<n>", words=WORDS),
        _made_up("block in a result", type="function_call_output", call_id="call_id_<n>", output=[_BLOCK]),
        _made_up("field on a result", type="function_call_output", call_id="call_id_<n>", output="Seen.", **_FIELD),
    ],
    ANTHROPIC: [
        _made_up("block of a user", role="user", content=[_TEXT, _BLOCK]),
        _made_up("block in a result", type="tool_result", tool_use_id="id_<n>", content=[_TEXT, _BLOCK]),
        _made_up("field on a result", type="tool_result", tool_use_id="id_<n>", content="Seen.", **_FIELD),
        _made_up("block of the system", role="system", content=[_TEXT, _BLOCK]),
        _made_up("field on a message", role="user", content=[_TEXT], **_FIELD),
    ],
}


def made_up_inputs(format):
    """Each has `WORDS` in the part that nobody knows."""
    return [*_FROM_THE_MODEL[format], *_FROM_THE_HOST[format], _ROLE]


@cache
def inputs(format):
    """What a history may hold. For Anthropic, those with a role are messages and the others are blocks."""
    if format == CHAT:
        known = _one_field_each(sampled(chat.ChatCompletionMessageParam))
    elif format == RESPONSES:
        known = sampled(responses_beta.BetaResponseInputItemParam, responses.ResponseInputItemParam)
    else:
        messages = (claude_beta.BetaMessageParam, claude.MessageParam)
        known = sampled(*(entries_of(message, "content") for message in messages))
        # The blocks are put into messages of these two roles anyway.
        has_blocks = ("user", "assistant")
        known += [one for one in sampled(*messages) if one.kind not in has_blocks or type(one.value["content"]) is str]
    return [*known, *made_up_inputs(format)]


@cache
def outputs(format):
    """What a reply may hold. For Chat each is a whole message."""
    if format == CHAT:
        known = _one_field_each(sampled(chat.ChatCompletionMessage))
    elif format == RESPONSES:
        known = sampled(responses_beta.BetaResponseOutputItem, responses.ResponseOutputItem)
    else:
        known = sampled(claude_beta.BetaContentBlock, claude.ContentBlock)
    return [*known, *_FROM_THE_MODEL[format]]


@cache
def tools(format):
    if format == CHAT:
        known = sampled(chat.ChatCompletionToolUnionParam)
        function = {"type": "function", "function": {"name": "look", **UNKNOWN}}
    elif format == RESPONSES:
        known = sampled(responses_beta.BetaToolParam, responses.ToolParam)
        function = {"type": "function", "name": "look", "parameters": SCHEMA}
    else:
        known = sampled(claude_beta.BetaToolUnionParam, claude.ToolUnionParam)
        function = {"name": "look", "input_schema": SCHEMA}
    return [*known, _TOOL, _made_up("field", **function, **UNKNOWN)]


@cache
def events_of(format):
    """By their types. Chat's chunks have none."""
    if format == RESPONSES:
        known = by_type(responses_beta.BetaResponseStreamEvent, responses.ResponseStreamEvent)
    else:
        known = by_type(claude_beta.BetaRawMessageStreamEvent, claude.RawMessageStreamEvent)
    return known | {"made_up_event": {"type": "made_up_event", **UNKNOWN}}


@cache
def anthropic_deltas():
    known = by_type(claude_beta.BetaRawContentBlockDelta, claude.RawContentBlockDelta)
    return known | {"made_up_delta": {"type": "made_up_delta", **UNKNOWN}}


def _one_field_each(samples):
    """Chat's assistant message with one optional field at a time, since a refusal, audio and calls do not mix."""
    found = [sample for sample in samples if sample.kind != "assistant"]
    for sample in (sample for sample in samples if sample.kind == "assistant"):
        for name in (name for name in sample.value if name != "role"):
            value = {"role": "assistant", "content": WORDS, name: sample.value[name]}
            if all(value != each.value for each in found):
                found.append(Sample(sample.label if f" {name}=" in sample.label else f"assistant {name}", value))
    return found

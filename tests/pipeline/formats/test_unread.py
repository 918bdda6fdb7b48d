import json

import pytest

from keepline.pipeline.classify.event import classify
from keepline.pipeline.in_memory import builtin_rules

CHAT, ANTHROPIC, RESPONSES = "openai-chat", "anthropic", "openai-responses"
WORDS = "Why is the build red?"


def rejection(format, message):
    return classify({"Keepline-Format": format}, json.dumps(message).encode(), builtin_rules()).rejected


def calling(function):
    return {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]}


@pytest.mark.parametrize("format", [CHAT, ANTHROPIC, RESPONSES])
@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("parts", {"role": "user", "parts": [{"text": WORDS}]}),
        ("parts", {"role": "user", "content": "", "parts": [{"type": "text", "content": WORDS}]}),
        ("parts", {"role": "user", "content": "Look:", "parts": [{"type": "text", "text": WORDS}]}),
        ("parts", {"role": "assistant", "parts": [{"functionCall": {"name": "deploy", "args": {}}}]}),
        ("parts", {"role": "assistant", "parts": [{"functionCall": {"name": "wait", "args": {"seconds": 5}}}]}),
        ("text", {"role": "user", "text": WORDS}),
        ("message", {"role": "assistant", "message": {"content": WORDS}}),
        ("Content", {"role": "system", "Content": WORDS}),
        ("toolCalls", {"role": "assistant", "content": "On it.", "toolCalls": [{"name": "run", "args": {"a": "ls"}}]}),
        ("toolCalls", {"role": "assistant", "content": "On it.", "toolCalls": [{"id": "c", "name": "deploy"}]}),
    ],
)
def test_words_in_a_foreign_field_reject_the_message_and_name_the_field(format, field, message):
    assert f"the field {field!r} holds content" in rejection(format, message)


@pytest.mark.parametrize(
    ("format", "field", "message"),
    [
        (CHAT, "output", {"role": "tool", "tool_call_id": "c", "output": WORDS}),
        (CHAT, "result", {"role": "tool", "tool_call_id": "c", "result": {"count": 42}}),
        (CHAT, "args", calling({"name": "run", "args": {"command": "ls"}})),
        (ANTHROPIC, "text", {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "text": WORDS}]}),
        (
            ANTHROPIC,
            "arguments",
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "a", "arguments": {"n": 1}}]},
        ),
        (RESPONSES, "content", {"type": "function_call_output", "call_id": "c", "content": WORDS}),
    ],
)
def test_so_do_a_result_and_arguments_under_another_name(format, field, message):
    assert f"the field {field!r} holds content" in rejection(format, message)


@pytest.mark.parametrize(
    ("format", "message"),
    [
        (CHAT, {"role": "assistant", "content": None, "refusal": None, "annotations": [], "finish_reason": "stop"}),
        (CHAT, {"role": "assistant", "content": "", "name": "planner", "audio": {"id": "a", "expires_at": 1}}),
        (CHAT, {"role": "assistant", "content": "", "index": 0, "prefix": False, "createdAt": "today"}),
        (CHAT, {"role": "user", "content": WORDS, "parts": [{"type": "text", "text": WORDS}]}),
        (CHAT, {"role": "user", "content": WORDS, "trace": "a note of the gateway's"}),
        (CHAT, {"role": "tool", "tool_call_id": "c", "name": "run", "content": [{"type": "text", "text": ""}]}),
        (CHAT, calling({"name": "run", "arguments": "{}"})),
        (CHAT, calling({"name": "run", "arguments": ""})),
        (ANTHROPIC, {"role": "assistant", "content": [], "id": "m", "model": "x", "usage": {"service_tier": "a"}}),
        (RESPONSES, {"type": "message", "role": "assistant", "id": "m", "status": "completed", "content": []}),
    ],
)
def test_an_empty_message_bookkeeping_and_a_second_copy_are_no_fault(format, message):
    assert not rejection(format, message)

import json

import pytest

from keepline.pipeline.formats.measure import measure
from keepline.pipeline.formats.messages import message_from, read_message, text_of
from keepline.pipeline.formats.neutral import Call, Media, Result, Text, Thinking
from keepline.pipeline.formats.tools import provider_names, read_tools, safe_name, tools_from
from keepline.schemas.errors import KeeplineError
from keepline.schemas.limits import MAX_LIST_ENTRIES, MAX_MESSAGE_PARTS
from support.format_kit import FORMATS

TEXT = {"type": "text", "text": "Stop."}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {"é": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [TEXT, TEXT]}


@pytest.mark.parametrize(
    ("format", "value", "cause"),
    [
        ("openai-chat", [], "must be a JSON object, not an array"),
        ("openai-chat", {}, "has no role"),
        ("openai-chat", {"role": "robot"}, "unknown role 'robot'"),
        ("openai-chat", {"role": "tool", "content": "x"}, "has no tool_call_id"),
        ("openai-chat", {"role": "user", "content": 5}, "string or an array, not a number"),
        ("openai-chat", {"role": "assistant", "tool_calls": {}}, "tool_calls must be an array"),
        ("openai-chat", {"role": "assistant", "function_call": {"name": "f"}}, "legacy function_call"),
        ("openai-chat", {"role": "assistant", "content": [USE]}, "format is anthropic"),
        ("openai-chat", {"role": "user", "content": [TEXT] * (MAX_MESSAGE_PARTS + 1)}, "the limit is 2048"),
        ("anthropic", {"role": "tool", "content": "x"}, "unknown role 'tool'"),
        ("anthropic", {"role": "user", "content": [USE]}, "belongs in an assistant message"),
        ("anthropic", {"role": "assistant", "content": [RESULT]}, "belongs in a user message"),
        ("anthropic", {"role": "assistant", "tool_calls": [{}]}, "openai-chat format"),
        ("openai-responses", {"type": "function_call", "name": "f"}, "has no call_id"),
        ("openai-responses", {"type": "function_call_output", "call_id": 7}, "must be a string"),
    ],
)
def test_a_refusal_names_its_cause(format, value, cause):
    with pytest.raises(KeeplineError, match=f"bad_request: .*{cause}"):
        read_message(format, json.dumps(value).encode())


@pytest.mark.parametrize(
    ("format", "value", "role", "kinds", "text"),
    [
        ("openai-chat", {"role": "assistant", "content": None, "tool_calls": []}, "assistant", [], ""),
        ("openai-chat", {"role": "assistant", "refusal": "No."}, "assistant", [Text], "No."),
        ("openai-chat", {"role": "assistant", "reasoning_content": "Hm."}, "assistant", [Thinking], "Hm."),
        ("openai-chat", {"role": "tool", "tool_call_id": "a", "content": " x\r\n"}, "tool", [Result], " x\r\n"),
        ("openai-chat", {"role": "tool", "tool_call_id": "a", "content": {"n": 1}}, "tool", [Result], '{"n":1}'),
        ("anthropic", {"role": "assistant", "content": [USE]}, "assistant", [Call], 'f {"é":1}'),
        ("anthropic", {"role": "user", "content": [RESULT, TEXT]}, "user", [Result, Text], "Stop.\nStop.\nStop."),
        ("openai-responses", {"type": "reasoning", "summary": [TEXT]}, "assistant", [Thinking], "Stop."),
        ("openai-responses", {"type": "shell_call", "call_id": "a", "action": {}}, "assistant", [Call], "shell {}"),
        ("openai-responses", {"type": "local_shell_call_output", "id": "a", "output": "x"}, "tool", [Result], "x"),
        (
            "openai-responses",
            {"role": "user", "content": [{"type": "input_image", "image_url": "data:image/png;base64,AAA="}]},
            "user",
            [Media],
            "[image: image/png, 2 bytes]",
        ),
    ],
)
def test_parts(format, value, role, kinds, text):
    message = message_from(format, value)
    assert (message.role, [type(part) for part in message.parts], text_of(message)) == (role, kinds, text)


@pytest.mark.parametrize("format", FORMATS)
def test_odd_characters_are_ordinary_text(format):
    text = "\ud800\x00<|endoftext|>" + " " * 2_000_000
    message = read_message(format, json.dumps({"role": "developer", "content": text}).encode())
    assert (message.role, text_of(message)) == ("system", text)
    assert measure(message)[0][0].tokens > 10_000


def test_an_unknown_block_is_counted_and_is_not_reasoning():
    message = message_from("anthropic", {"role": "assistant", "content": [{"type": "new", "notes": " word" * 300}]})
    assert not message.parts[0].is_reasoning
    assert measure(message)[0][0].tokens > 300


def test_tools_in_every_form():
    schema = {"type": "object"}
    entries = [
        {"type": "function", "function": {"name": "a", "parameters": schema}, "pinned": True, "server": "own"},
        {"type": "function", "name": "mcp__git__log", "parameters": schema},
        {"name": "c", "input_schema": schema},
        {"name": "d", "inputSchema": schema, "annotations": {"readOnlyHint": True}},
        {"type": "web_search"},
        {"type": "bash_20250124", "name": "bash"},
    ]
    tools = read_tools(json.dumps({"tools": entries}).encode())
    assert [(tool.name, tool.form, tool.server, tool.pinned, tool.hosted) for tool in tools] == [
        ("a", "openai-chat", "own", True, False),
        ("mcp__git__log", "openai-responses", "git", False, False),
        ("c", "anthropic", "", False, False),
        ("d", "mcp", "", False, False),
        ("web_search", "openai-responses", "", False, True),
        ("bash", "anthropic", "", False, True),
    ]
    assert [tool.parameters for tool in tools[:4]] == [schema] * 4
    assert tools[3].annotations == {"readOnlyHint": True}
    assert not any(tool.native.keys() & {"pinned", "server", "annotations"} for tool in tools)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("read", "must be an array"),
        ([{"name": "a"}, {}], "tool 2: the tool has no name"),
        ([{"name": "a", "inputSchema": []}], "inputSchema must be a JSON object"),
        ([{"name": "a", "pinned": "yes"}], "true or false"),
        ([{"name": "a"}] * (MAX_LIST_ENTRIES + 1), "the limit is"),
    ],
)
def test_a_bad_tool_list(value, cause):
    with pytest.raises(KeeplineError, match=cause):
        tools_from(value)


def test_provider_names_are_valid_and_unique_and_a_valid_name_is_kept():
    published = ["a.b", "a_b", "a_b", "a_b_2", "读", "写", "x" * 70 + "1", "x" * 70 + "2"]
    names = provider_names(tools_from([{"name": name} for name in published]))
    assert names[:4] == ["a_b_3", "a_b", "a_b_4", "a_b_2"]
    assert len(set(names)) == len(published)
    assert all(name == safe_name(name) and name.isascii() and len(name) <= 64 for name in names)

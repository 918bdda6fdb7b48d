"""Each of the checker's rules can fail."""

import pytest

from support.checker import count_tokens, violations

USER = {"role": "user", "content": "Hello"}
SAID = {"role": "assistant", "content": "Hi"}
TEXT = {"type": "text", "text": "Hello"}
MARK = {"cache_control": {"type": "ephemeral"}}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "ok"}
THINKING = {"type": "thinking", "thinking": "", "signature": "s"}
IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
TOOL = {"name": "f", "input_schema": {"type": "object"}}
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "ok"}
REASONING = {"type": "reasoning", "id": "rs", "summary": []}


def function(name):
    return {"type": "function", "function": {"name": name}}


def chat_step(id="a", name="f", arguments="{}", content="ok"):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": id, "content": content}]


def step(use=USE, *answer):
    return [USER, {"role": "assistant", "content": [use]}, {"role": "user", "content": list(answer or [RESULT])}]


def says(*blocks):
    return [{"role": "user", "content": list(blocks)}]


def test_valid_requests_pass():
    assert violations("openai-chat", {"messages": [USER, *chat_step()], "tools": [function("f")]}) == []
    assert violations("anthropic", {"messages": step(), "tools": [TOOL], "system": "Be brief."}) == []
    assert violations("openai-responses", {"input": [USER, REASONING, CALL, OUTPUT]}) == []


@pytest.mark.parametrize(
    ("fault", "messages", "tools"),
    [
        ("no messages", [], None),
        ("no result", chat_step()[:1], None),
        ("no result", [chat_step()[0], USER, chat_step()[1]], None),
        ("without a call", chat_step()[1:], None),
        ("duplicate call id", chat_step() * 2, None),
        ("too long", chat_step(id="a" * 41), None),
        ("invalid tool name", chat_step(name="a.b"), None),
        ("not a string", chat_step(arguments={}), None),
        ("cannot hold", chat_step(content=[{"type": "image_url"}]), None),
        ("0 tool calls", [SAID | {"tool_calls": []}], None),
        ("empty content", [{"role": "assistant"}], None),
        ("empty content", says(), None),
        ("unknown role", [{"role": "robot", "content": "x"}], None),
        ("UTF-8", [{"role": "user", "content": "\ud800"}], None),
        ("129 tools", [USER], [function(f"f{n}") for n in range(129)]),
        ("duplicate tool name", [USER], [function("f")] * 2),
        ("JSON object", chat_step(arguments='{"a": "b'), None),
        ("combinator", [USER], [{"type": "function", "function": {"name": "f", "parameters": {"anyOf": []}}}]),
    ],
)
def test_chat(fault, messages, tools):
    assert fault in str(violations("openai-chat", {"messages": messages, "tools": tools}))


@pytest.mark.parametrize(
    ("family", "fault", "messages"),
    [
        ("deepseek", "reasoning_content", [USER, SAID]),
        ("kimi", "reasoning_content", [USER, *chat_step()]),
        ("kimi", "empty text", [USER, *chat_step(content="")]),
        ("kimi", "Kimi's shape", [USER, *chat_step(id="keepline_q3")]),
        ("gemini", "thought signature", [USER, *chat_step()]),
        ("gemini", "after another assistant", [USER, SAID, *chat_step()]),
        ("glm", "does not start", chat_step()),
        ("qwen", "one first message", [USER, {"role": "system", "content": "x"}]),
        ("mistral", "nine letters", [USER, *chat_step()]),
        ("mistral", "after a result", [USER, *chat_step(), USER]),
        ("mistral", "the fields", [USER | {"name": "Mira"}]),
        ("mistral", "last message", [USER, SAID]),
        ("gemma-3", "alternate", [USER, *chat_step()]),
        ("gemma-2", "a system message", [{"role": "system", "content": "x"}, USER]),
        ("deepseek", "image_url", says({"type": "image_url"})),
    ],
)
def test_families(family, fault, messages):
    assert violations("openai-chat", {"messages": messages}) == []
    assert fault in str(violations("openai-chat", {"messages": messages}, family))


@pytest.mark.parametrize(
    ("fault", "items", "tools"),
    [
        ("no input", [], []),
        ("no result", [CALL], []),
        ("without a call", [OUTPUT], []),
        ("without a call", [CALL, OUTPUT | {"type": "custom_tool_call_output"}], []),
        ("duplicate call id", [CALL, OUTPUT] * 2, []),
        ("too long", [CALL | {"call_id": "a" * 65}], []),
        ("invalid tool name", [CALL | {"name": "a.b"}], []),
        ("not a string", [CALL | {"arguments": {}}], []),
        ("missing or too long", [CALL, OUTPUT | {"output": None}], []),
        ("another format", [CALL, OUTPUT | {"output": [TEXT]}], []),
        ("cannot hold", says(TEXT), []),
        ("empty content", says(), []),
        ("unknown role", [{"role": "tool", "content": "x"}], []),
        ("without the item", [USER, REASONING], []),
        ("without the item", [REASONING, USER], []),
        ("before another item", [REASONING, CALL, OUTPUT], []),
        ("without its reasoning", [CALL | {"id": "fc"}, OUTPUT], []),
        ("tool_search", [USER], [{"type": "function", "name": "f", "defer_loading": True}]),
        ("duplicate tool name", [USER], [{"type": "function", "name": "f"}] * 2),
    ],
)
def test_responses(fault, items, tools):
    assert fault in str(violations("openai-responses", {"input": items, "tools": tools}, followers={"rs": "fc"}))


@pytest.mark.parametrize(
    ("fault", "messages", "others"),
    [
        ("first message", [SAID, USER], {}),
        ("last message", [USER, SAID], {}),
        ("same role", [USER, USER], {}),
        ("not allowed here", [USER, {"role": "system", "content": "x"}], {}),
        ("cannot have", [USER | {"name": "operator"}], {}),
        ("empty content", says(), {}),
        ("blank text", says(TEXT | {"text": " \n"}), {}),
        ("another format", says({"type": "image_url"}), {}),
        ("without a call", says(RESULT), {}),
        ("without a call", step(USE, RESULT, RESULT), {}),
        ("no result", step(USE, TEXT), {}),
        ("after other content", step(USE, TEXT, RESULT), {}),
        ("duplicate call id", step() + step()[1:], {}),
        ("invalid call id", step(USE | {"id": "a:1"}), {}),
        ("invalid tool name", step(USE | {"name": "f" * 65}), {}),
        ("not an object", step(USE | {"input": "{}"}), {}),
        ("error result", step(USE, RESULT | {"is_error": True, "content": ""}), {}),
        ("error result", step(USE, RESULT | {"is_error": True, "content": [TEXT, IMAGE]}), {}),
        ("undeclared", step(USE, RESULT | {"content": [{"type": "tool_reference", "tool_name": "g"}]}), {}),
        ("without a signature", step(THINKING | {"signature": ""}), {}),
        ("breakpoint on thinking", step(THINKING | MARK), {}),
        ("open with thinking", step(), {}),
        ("more than 100 images", says(*[IMAGE] * 101), {}),
        ("more than 4", says(*[TEXT | MARK] * 4), {"tools": [TOOL | MARK]}),
        ("system holds", [USER], {"system": [IMAGE]}),
        ("duplicate tool name", [USER], {"tools": [TOOL, TOOL]}),
        ("object schema", [USER], {"tools": [TOOL | {"input_schema": {}}]}),
        ("every tool is deferred", [USER], {"tools": [TOOL | {"defer_loading": True}]}),
        ("on a deferred tool", [USER], {"tools": [TOOL | MARK | {"defer_loading": True}]}),
    ],
)
def test_anthropic(fault, messages, others):
    assert fault in str(violations("anthropic", {"messages": messages, **others}, manual_thinking=True))


def test_the_count_sees_arguments_results_system_text_and_schemas():
    words = " word" * 1000
    tool = TOOL | {"input_schema": {"properties": {"a": {"items": {"description": words}}}}}
    messages = step(USE | {"input": {"a": words}}, RESULT | {"content": words})
    assert 4000 < count_tokens("anthropic", {"system": words, "messages": messages, "tools": [tool]}) < 4100
    assert 2000 < count_tokens("openai-chat", {"messages": chat_step(arguments=words, content=words)}) < 2100
    items = [CALL | {"arguments": words}, OUTPUT | {"output": words}]
    assert 2000 < count_tokens("openai-responses", {"input": items}) < 2100

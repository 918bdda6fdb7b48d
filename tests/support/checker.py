"""The providers' rules for a request, and a count of its tokens. Shares no code with keepline's writers.

violations("anthropic", request) == []
count_tokens("anthropic", request) <= budget
"""

import json
import re
from collections import Counter

from keepline.pipeline.text.vocabularies import encoding
from support import family_rules

_NAME = re.compile(r"[a-zA-Z0-9_-]+")
_THINKING = ("thinking", "redacted_thinking")


def violations(format, request, family=None, **options):
    """Every rule that the request breaks, in words.

    `family` is one of the values of `family_rules.FAMILIES`, and adds that family's rules.
    Options: `manual_thinking` and `system_messages` for anthropic;
    `followers`, a map from each reasoning item's id to the id of the item after it, for openai-responses.
    """
    check = {"openai-chat": _chat, "anthropic": _anthropic, "openai-responses": _responses}[format]
    found = list(check(request, family, **options))
    for tool in (member for each in request.get("tools") or [] for member in _members(each)):
        definition = _inner(tool) if format == "openai-chat" else tool
        schema = definition.get("parameters") or definition.get("input_schema") or {}
        found += [f"tool {definition.get('name')}: {f}" for f in family_rules.schema_violations(format, family, schema)]
    if family and not found and format == "openai-chat":
        found += family_rules.chat_violations(family, request)
    elif family and not found:
        found += family_rules.other_format_violations(family, format, request)
    try:
        json.dumps(request, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        found.append("the request is not valid JSON in UTF-8")
    return found


def _members(tool):
    return tool["tools"] if tool.get("type") == "namespace" else [tool]


def _repeats(what, values):
    return [f"duplicate {what} {value!r}" for value, times in Counter(values).items() if times > 1]


def _bad_names(names, longest):
    valid = [isinstance(name, str) and _NAME.fullmatch(name) and len(name) <= longest for name in names]
    return [f"invalid tool name {name!r}" for name, ok in zip(names, valid, strict=True) if not ok]


def _bad_ids(ids, longest):
    return [f"call id {each!r} is empty or too long" for each in ids if not 1 <= len(each or "") <= longest]


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _inner(entry):
    return entry.get(entry.get("type")) or {}


def _chat(request, family):
    messages, tools = request.get("messages") or [], request.get("tools")
    if not messages:
        yield "no messages"
    if tools is not None and not 1 <= len(tools) <= 128:
        yield f"{len(tools)} tools; 1 to 128 are allowed"
    names = [_inner(tool).get("name") for tool in tools or []]
    calls = [call for message in messages for call in message.get("tool_calls") or []]
    yield from _bad_names(names + [_inner(call).get("name") for call in calls], 64)
    yield from _repeats("tool name", names)
    yield from _repeats("call id", [call.get("id") for call in calls])
    yield from _bad_ids([call.get("id") for call in calls], 40 if family in (None, "openai", "claude") else 128)
    if json.dumps(request).count('"cache_control": {') > 4:
        yield "more than 4 cache breakpoints"
    waiting = []
    for at, message in enumerate(messages):
        yield from (f"message {at}: {fault}" for fault in _chat_message(message))
        if message.get("role") != "tool":
            yield from (f"call {each!r} has no result directly after it" for each in waiting)
            waiting = [call.get("id") for call in message.get("tool_calls") or []]
        elif message.get("tool_call_id") in waiting:
            waiting.remove(message["tool_call_id"])
        else:
            yield f"message {at}: result without a call"
    yield from (f"call {each!r} has no result directly after it" for each in waiting)


def _chat_message(message):
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    if role not in ("system", "developer", "user", "assistant", "tool"):
        yield f"unknown role {role!r}"
    if content == [] or (content is None and not calls):
        yield "empty content"
    if calls is not None and not 1 <= len(calls) <= 128:
        yield f"{len(calls)} tool calls; 1 to 128 are allowed"
    allowed = {"user": ("text", "image_url", "input_audio", "file"), "assistant": ("text", "refusal")}
    for block in _blocks(content):
        if block.get("type") not in allowed.get(role, ("text",)):
            yield f"a {role} message cannot hold {block.get('type')!r}"
    for call in calls or []:
        if not isinstance(_inner(call).get("input" if call.get("type") == "custom" else "arguments"), str):
            yield "arguments are not a string"
        elif call.get("type") != "custom":
            yield from family_rules.arguments_violations(_inner(call)["arguments"])


def _responses(request, family, followers=None):
    items, tools = request.get("input") or [], request.get("tools") or []
    if not items:
        yield "no input"
    added = [tool for item in items if item.get("type") == "additional_tools" for tool in item["tools"]]
    names = [tool.get("name") for tool in tools if tool.get("type") in ("function", "custom")]
    calls = [item for item in items if str(item.get("type")).endswith("_call") and item.get("call_id")]
    yield from _bad_names(names + [each["name"] for each in calls + added if "name" in each], 128)
    yield from _repeats("tool name", names)
    yield from _repeats("call id", [call["call_id"] for call in calls])
    yield from _bad_ids([call["call_id"] for call in calls], 64)
    if any(tool.get("defer_loading") for tool in tools) and all(tool["type"] != "tool_search" for tool in tools):
        yield "deferred tools without a tool_search tool"
    waiting = {}
    for at, item in enumerate(items):
        kind = item.get("type") or "message"
        yield from (f"item {at}: {fault}" for fault in _responses_item(kind, item))
        if kind.endswith("_call") and item.get("call_id"):
            waiting[item["call_id"]] = "tool_search_output" if kind == "tool_search_call" else f"{kind}_output"
        is_result = kind.endswith("_call_output") or (kind == "tool_search_output" and item.get("call_id"))
        if is_result and waiting.pop(item.get("call_id", item.get("id")), None) != kind:
            yield f"item {at}: result without a call"
    may_wait = {call["call_id"] for call in calls if call.get("async") or call.get("execution") == "server"}
    yield from (f"call {each!r} has no result" for each in waiting if each not in may_wait)
    yield from family_rules.responses_link_violations(items)
    yield from _reasoning_units(items, followers or {})


def _responses_item(kind, item):
    if kind == "message":
        role, content = item.get("role"), item.get("content")
        if role not in ("system", "developer", "user", "assistant"):
            yield f"unknown role {role!r}"
        if content in (None, []):
            yield "empty content"
        for block in content if isinstance(content, list) else []:
            if not block["type"].startswith(("output_", "refusal") if role == "assistant" else "input_"):
                yield f"a {role} message cannot hold {block['type']!r}"
    if kind == "function_call" and not isinstance(item.get("arguments"), str):
        yield "arguments are not a string"
    elif kind == "function_call":
        yield from family_rules.arguments_violations(item["arguments"])
    if kind in ("function_call_output", "custom_tool_call_output"):
        output = item.get("output")
        if not isinstance(output, str | list) or len(output) > 10_485_760:
            yield "output is missing or too long"
        elif isinstance(output, list) and not all(block["type"].startswith("input_") for block in output):
            yield "output holds a block of another format"


def _reasoning_units(items, followers):
    leaders = {follower: leader for leader, follower in followers.items()}
    for before, item, after in zip([{}, *items], items, [*items[1:], None], strict=False):
        if item.get("type") == "reasoning":
            is_input = after is None or after.get("role") not in (None, "assistant")
            if is_input or str(after.get("type")).endswith("_output"):
                yield "reasoning item without the item that followed it"
            elif item.get("id") in followers and after.get("id") != followers[item["id"]]:
                yield "reasoning item before another item than the one that followed it"
        elif item.get("id") in leaders and before.get("id") != leaders[item["id"]]:
            yield f"item {item['id']!r} without its reasoning item"


def _anthropic(request, family, manual_thinking=False, system_messages=False):
    messages, tools, system = request.get("messages") or [], request.get("tools") or [], request.get("system")
    roles = [message.get("role") for message in messages]
    is_compacted = roles and [block["type"] for block in _blocks(messages[0].get("content"))[:1]] == ["compaction"]
    if roles[:1] != ["user"] and not is_compacted:
        yield "the first message is not a user message"
    is_paused = roles and _blocks(messages[-1].get("content") or " ")[-1]["type"] in ("server_tool_use", "mcp_tool_use")
    if roles[-1:] == ["assistant"] and not is_paused:
        yield "the last message is an assistant message"
    if any(block.get("type") != "text" or not block["text"].strip() for block in _blocks(system or None)):
        yield "system holds something other than text that is not blank"
    for at, message in enumerate(messages):
        before, after = roles[at - 1] if at else None, roles[at + 1 : at + 2]
        is_placed = system_messages and before == "user" and after in ([], ["assistant"])
        if roles[at] not in ("user", "assistant") and not (roles[at] == "system" and is_placed):
            yield f"message {at}: role {roles[at]!r} is not allowed here"
        if roles[at] == before:
            yield f"message {at}: same role as the message before"
        if message.keys() - {"role", "content", *(("clear_at", "output_config") if roles[at] == "system" else ())}:
            yield f"message {at}: fields that a request's message cannot have"
        yield from (f"message {at}: {fault}" for fault in _anthropic_content(message, family))
    yield from _anthropic_pairs(messages)
    yield from family_rules.anthropic_link_violations([message for message in messages if message.get("content")])
    blocks = [block for message in messages for block in _blocks(message.get("content"))]
    blocks += [inner for block in blocks if block["type"] == "tool_result" for inner in _blocks(block.get("content"))]
    yield from _anthropic_tools(tools, blocks)
    if sum(bool(each.get("cache_control")) for each in [*tools, *_blocks(system), *blocks, request]) > 4:
        yield "more than 4 cache breakpoints"
    if sum(block["type"] == "image" for block in blocks) > 100:
        yield "more than 100 images"
    if manual_thinking and (opening := _open_turn(messages)) and opening[0]["type"] not in _THINKING:
        yield "the final assistant turn does not open with thinking"


def _anthropic_content(message, family):
    blocks = _blocks(message.get("content"))
    if not blocks and not message.get("output_config"):
        yield "empty content"
    is_result = [block["type"] == "tool_result" for block in blocks]
    if is_result != sorted(is_result, reverse=True):
        yield "a result comes after other content"
    for block in blocks:
        kind = block["type"]
        inside = _blocks(block.get("content") or None) if kind == "tool_result" else []
        kinds = {each["type"] for each in inside}
        if any(each["type"] == "text" and not each["text"].strip() for each in [block, *inside]):
            yield "blank text"
        if {kind, *kinds} & {"image_url", "input_text", "output_text", "input_image", "file", "input_audio"}:
            yield "a block of another format"
        if kind == "tool_use" and not isinstance(block.get("input"), dict):
            yield "arguments are not an object"
        if kind == "tool_result" and block.get("is_error") and kinds != {"text"}:
            yield "an error result is empty or holds more than text"
        if kinds - {"text", "image", "document", "search_result", "tool_reference", "browser_state"}:
            yield "a result holds a block that it cannot"
        if kind == "tool_result" and "status" in block and "is_error" in block:
            yield "a result with both status and is_error"
        if kind == "thinking" and not block.get("signature") and family in (None, "claude"):
            yield "thinking without a signature"
        if kind in _THINKING and block.get("cache_control"):
            yield "a cache breakpoint on thinking"


def _anthropic_pairs(messages):
    waiting, seen, running = [], [], set()
    for message in [*messages, {"role": "user"}]:
        blocks = _blocks(message.get("content"))
        for result in (block for block in blocks if block["type"] == "tool_result"):
            answered = result.get("tool_use_id")
            if answered in waiting and message["role"] == "user":
                waiting.remove(answered)
            elif answered not in running:
                yield f"result {answered!r} without a call"
            running = running | {answered} if result.get("status") == "running" else running - {answered}
        yield from (f"call {each!r} has no result in the next message" for each in waiting)
        waiting = [block.get("id") for block in blocks if block["type"] == "tool_use"]
        seen += waiting
    yield from _repeats("call id", seen)
    yield from (f"invalid call id {each!r}" for each in seen if not _NAME.fullmatch(each or ""))


def _anthropic_tools(tools, blocks):
    names = [tool.get("name") for tool in tools if "toolset" not in tool.get("type", "")]
    yield from _bad_names(names + [block.get("name") for block in blocks if block["type"] == "tool_use"], 64)
    yield from _repeats("tool name", names)
    if tools and all(tool.get("defer_loading") for tool in tools):
        yield "every tool is deferred"
    for tool in tools:
        if tool.get("defer_loading") and tool.get("cache_control"):
            yield "a cache breakpoint on a deferred tool"
        if tool.get("type") in (None, "custom") and tool.get("input_schema", {}).get("type") != "object":
            yield "a tool's input_schema is not an object schema"
    for block in blocks:
        if block["type"] == "tool_reference" and block["tool_name"] not in names:
            yield f"reference to the undeclared tool {block['tool_name']!r}"


def _open_turn(messages):
    """The blocks that open the assistant turn still in progress, if the request ends inside one."""
    opening = None
    for message in messages:
        blocks = _blocks(message.get("content"))
        if message["role"] == "assistant":
            opening = opening or blocks
        elif any(block["type"] != "tool_result" for block in blocks):
            opening = None
    return opening


def count_tokens(format, request, vocabulary="o200k_base"):
    """OpenAI's recipe, extended to calls, results and nested schemas. Media and hidden prompts are left out."""
    encode = encoding(vocabulary).encode_ordinary

    def tokens(text):
        return sum(len(encode(text[at : at + 500_000])) for at in range(0, len(text), 500_000))

    entries = request.get("input" if format == "openai-responses" else "messages") or []
    total = 3 + _weigh([request.get("system"), request.get("instructions")], tokens)
    for entry in entries:
        total += 3 + _weigh(entry, tokens) + ("role" in entry and entry.get("name") is not None)
    referenced = set(re.findall(r'"tool_name": "([\w-]+)"', json.dumps(entries))) if format == "anthropic" else ()
    tools = [t for t in request.get("tools") or [] if not t.get("defer_loading") or t.get("name") in referenced]
    return total + (12 if tools else 0) + sum(_weigh_tool(format, tool, tokens) for tool in tools)


def _weigh(value, tokens):
    if isinstance(value, list):
        return sum(_weigh(each, tokens) for each in value)
    if not isinstance(value, dict):
        return tokens(value) if isinstance(value, str) else 0
    kind = value.get("type")
    if kind in ("image", "image_url", "input_image", "computer_screenshot", "file", "input_file", "input_audio"):
        return 0
    if kind == "document" and value["source"]["type"] not in ("text", "content"):
        return 0
    if kind == "tool_use":
        return 8 + tokens(value["id"]) + tokens(value["name"]) + tokens(json.dumps(value["input"], ensure_ascii=False))
    if kind == "additional_tools":
        return sum(_weigh_tool("openai-responses", tool, tokens) for tool in value["tools"])
    unread = ("type", "cache_control", "media_type", "signature", "thought_signature", "encrypted_content")
    visible = sum(_weigh(inner, tokens) for key, inner in value.items() if key not in unread)
    if kind in (*_THINKING, "reasoning"):
        sealed = value.get("signature") or value.get("encrypted_content") or value.get("data") or ""
        return max(0 if "data" in value else visible, len(sealed) // 5)
    return visible + {"function": 8, "custom": 8, "function_call": 5, "tool_result": 3}.get(str(kind), 0)


def _weigh_tool(format, tool, tokens):
    definition = _inner(tool) if format == "openai-chat" else tool
    schema = definition.get("parameters") or {}
    properties = schema.get("properties") or {}
    is_flat = all(isinstance(p, dict) and p.keys() <= {"type", "description", "enum"} for p in properties.values())
    if format != "openai-chat" or not is_flat or "$defs" in schema:
        shown = {key: value for key, value in tool.items() if key not in ("cache_control", "defer_loading")}
        return tokens(json.dumps(shown, ensure_ascii=False, separators=(",", ":")))
    total = 7 + tokens(f"{definition['name']}:{(definition.get('description') or '').removesuffix('.')}")
    for key, each in properties.items():
        total += 3 + tokens(f"{key}:{each.get('type', '')}:{str(each.get('description', '')).removesuffix('.')}")
        if each.get("enum"):
            total += sum(3 + tokens(str(value)) for value in each["enum"]) - 3
    return total + (3 if properties else 0)

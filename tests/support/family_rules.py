"""The rules of each model family, and those on tool schemas and linked blocks. Shares no code with keepline."""

import json
import re
from itertools import pairwise

# One model for each set of rules.
FAMILIES = {
    "gpt-4o": "openai",
    "claude-sonnet-4-6": "claude",
    "deepseek-v4-pro": "deepseek",
    "kimi-k2.6": "kimi",
    "mimo-v2.6-pro": "mimo",
    "qwen3.6-35b-a3b": "qwen",
    "glm-4.7": "glm",
    "mistral-large-latest": "mistral",
    "llama-3.1-70b-instruct": "llama-3",
    "gemma-2-9b-it": "gemma-2",
    "gemma-3-27b-it": "gemma-3",
    "gemma-4-31b-it": "gemma-4",
    "gemini-3-pro": "gemini",
}
_USER_FIRST = {"claude", "qwen", "glm", "mistral", "llama-3", "gemma-2", "gemma-3", "gemma-4", "gemini"}
_ONE_SYSTEM = {"qwen", "mistral", "llama-3", "gemma-3", "gemma-4"}
_MEDIA = {"deepseek": (), "glm": (), "gemma-2": (), "kimi": ("image_url",), "llama-3": ("image_url",)}


def chat_violations(family, request):
    messages = request["messages"]
    roles = [message["role"] for message in messages]
    talk = [role for role in roles if role not in ("system", "developer")]
    neighbours = set(pairwise(roles))
    if family in _USER_FIRST and talk[:1] != ["user"]:
        yield "the conversation does not start with a user message"
    if family in ("claude", "mistral", "gemini") and roles[-1] == "assistant":
        yield "the last message is an assistant message"
    if family in _ONE_SYSTEM and ("system" in roles[1:] or "developer" in roles):
        yield "system text that is not the one first message"
    if family == "gemma-2" and talk != roles:
        yield "a system message"
    if family in ("gemma-2", "gemma-3") and talk != [("user", "assistant")[at % 2] for at in range(len(talk))]:
        yield "user and assistant do not alternate"
    if family == "mistral" and ("tool", "user") in neighbours:
        yield "a user message after a result"
    for at, message in enumerate(messages):
        yield from (f"message {at}: {fault}" for fault in _chat_message(family, message))
        if family == "gemini" and message.get("tool_calls") and roles[at - 1] == "assistant":
            yield f"message {at}: calls after another assistant message"


def _chat_message(family, message):
    calls, content = message.get("tool_calls") or [], message.get("content")
    must_reason = family == "deepseek" or (calls and family in ("kimi", "mimo"))
    if message["role"] == "assistant" and must_reason and not message.get("reasoning_content"):
        yield "no reasoning_content"
    if family == "gemini" and calls and "thought_signature" not in calls[0].get("extra_content", {}).get("google", {}):
        yield "first call without a thought signature"
    if family in ("kimi", "gemini") and content == "":
        yield "empty text"
    if family == "mistral" and not all(re.fullmatch("[a-zA-Z0-9]{9}", call["id"]) for call in calls):
        yield "a call id that is not nine letters and digits"
    if family == "kimi" and any(call["id"].startswith("keepline") for call in calls):
        yield "a call id of keepline's that does not have Kimi's shape"
    standard = {"role", "content", "tool_calls", "tool_call_id", *["name"] * (message["role"] == "tool")}
    if family in ("mistral", "llama-3") and message.keys() - standard:
        yield f"the fields {sorted(message.keys() - standard)}"
    if family == "llama-3" and len(calls) > 1:
        yield "more than one call"
    for block in content if isinstance(content, list) and family in _MEDIA else ():
        if block["type"] not in ("text", "refusal", *_MEDIA[family]):
            yield f"a block of the type {block['type']}"


def other_format_violations(family, format, request):
    """The families that are also served in Anthropic's format or in Responses."""
    if family not in ("deepseek", "kimi", "mimo"):
        return
    if format == "anthropic":
        for at, message in enumerate(request["messages"]):
            kinds = [block["type"] for block in message["content"]] if isinstance(message["content"], list) else []
            if "tool_use" in kinds and not {"thinking", "redacted_thinking"} & set(kinds):
                yield f"message {at}: calls without thinking"
        return
    has_reasoned = False
    for at, item in enumerate(request["input"]):
        kind = item.get("type", "message")
        if kind == "function_call" and not has_reasoned:
            yield f"item {at}: a call without reasoning"
        is_input = kind.endswith("_output") or item.get("role") not in (None, "assistant")
        has_reasoned = kind == "reasoning" or (has_reasoned and not is_input)


def arguments_violations(arguments):
    try:
        is_object = isinstance(json.loads(arguments), dict)
    except (ValueError, TypeError, RecursionError):
        is_object = False
    return [] if is_object else ["arguments are not the text of a JSON object"]


def schema_violations(format, family, schema):
    if schema.keys() & {"anyOf", "oneOf", "allOf", *(() if format == "anthropic" else ("enum", "not"))}:
        yield "a combinator at a schema's root"
    if schema and schema.get("type") != "object":
        yield "a schema that is not an object's"
    if format == "anthropic" and not all(re.fullmatch(r"[\w.-]{1,64}", k, re.A) for k in schema.get("properties", {})):
        yield "a property's name that is not plain"
    for node in _nodes(schema):
        if format != "anthropic" and node.get("type") == "array" and "items" not in node:
            yield "an array without items"
        if not isinstance(node.get("required", []), list):
            yield "required is not a list"
        if family == "kimi" and node and ("type" in node) == bool(node.keys() & {"anyOf", "$ref"}):
            yield "a schema with no type, or with one beside anyOf or $ref"
        if family == "kimi" and not node.get("$ref", "#/$defs/").startswith("#/$defs/"):
            yield "a reference outside $defs"
        if family == "gemini" and not all(isinstance(value, str) for value in node.get("enum", ())):
            yield "an enum that is not of strings"


def _nodes(schema):
    if isinstance(schema, dict):
        yield schema
        inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values(), schema.get("items")]
        for each in inner + [option for key in ("anyOf", "oneOf", "allOf") for option in schema.get(key, ())]:
            yield from _nodes(each)


def anthropic_link_violations(messages):
    started, answered, by_code, toolsets, documents, results = [], set(), set(), {}, [], []
    for at, message in enumerate(messages):
        blocks = message["content"] if isinstance(message["content"], list) else []
        for block in blocks:
            kind, caller = block["type"], (block.get("caller") or {}).get("tool_id")
            inside = block["content"] if kind == "tool_result" and isinstance(block.get("content"), list) else []
            documents += [each for each in (block, *inside) if each["type"] == "document"]
            results += [each for each in (block, *inside) if each["type"] == "search_result"]
            if caller and caller not in started:
                yield f"message {at}: the caller {caller} is not in the request"
            if kind in ("server_tool_use", "mcp_tool_use"):
                started.append(block["id"])
            elif kind.endswith("_tool_result"):
                answered.add(block["tool_use_id"])
                if block["tool_use_id"] not in started:
                    yield f"message {at}: a server-side result without its call"
            elif kind == "tool_use":
                toolsets[block["id"]] = block.get("toolset_name")
                by_code |= {block["id"]} if caller else set()
            elif kind == "tool_result" and block.get("toolset_name") != toolsets.get(block["tool_use_id"]):
                yield f"message {at}: a result that does not name its call's toolset"
            elif kind in ("tool_addition", "tool_removal") and message["role"] != "system":
                yield f"message {at}: {kind} outside a system message"
            if block.get("cache_control") and block.get("tool_use_id", block.get("id")) in by_code:
                yield f"message {at}: a cache breakpoint on what code execution called"
            for citation in block["citations"] if kind == "text" and block.get("citations") else ():
                for key, sources in (("document_index", documents), ("search_result_index", results)):
                    if key in citation and citation[key] >= len(sources):
                        yield f"message {at}: a citation of a source that is not in the request"
    turns = [m["content"] for m in messages if m["role"] == "assistant" and isinstance(m["content"], list)]
    last = turns[-1] if turns else []
    running = {block.get("id") for block in last} | {(block.get("caller") or {}).get("tool_id") for block in last}
    yield from (f"the server-side call {id} has no result" for id in started if id not in answered | running)


def responses_link_violations(items):
    known = set()
    for at, item in enumerate(items):
        named = [item.get("approval_request_id"), (item.get("caller") or {}).get("caller_id")]
        named += [item["call_id"]] if item.get("type") == "program_output" else []
        yield from (f"item {at}: it names {id}, which is not before it" for id in named if id and id not in known)
        known |= {item.get("id"), item.get("call_id")}
        if item.get("type") == "compaction_trigger" and at < len(items) - 1:
            yield f"item {at}: a compaction_trigger that is not the last item"

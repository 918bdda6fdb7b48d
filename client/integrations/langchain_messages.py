"""LangChain's messages in a provider's format, and back."""

import json
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_openai_messages,
)

from keepline.client.turn import Json, marked_as_system
from keepline.schemas.vocabulary import SYSTEM_ROLES

_CALL_BLOCKS = ("tool_use", "tool_call", "function_call", "invalid_tool_call")
_LEFT_BY_STREAMING = ("index", "partial_json")
# Who made a call, and the toolset that it belongs to. LangChain copies the latter to the result.
_CALL_FIELDS = ("caller", "toolset_name")
_REASONING = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")
_SEALED = ("encrypted_content", "signature", "extras", "id")


def to_chat(message: BaseMessage) -> Json:
    if isinstance(message, AIMessage):
        return _chat_turn(message)
    written = convert_to_openai_messages([message.model_copy(update={"content": ""})])[0]
    if isinstance(message, ToolMessage):
        written.pop("name", None)
        written |= {"is_error": True} if message.status == "error" else {}
    return {**written, "content": _content(message)}


def from_chat(prompt: Sequence[Json], history: Sequence[BaseMessage], published: Sequence[Json]) -> list[AnyMessage]:
    """A message that is shown whole is the host's own object, with all that its provider needs to see again."""
    originals: dict[tuple[Any, ...], list[Any]] = {}
    for message, written in zip(history, published, strict=True):
        originals.setdefault(_identity(written), []).append(message)
    opening = next((n for n, each in enumerate(prompt) if each["role"] not in SYSTEM_ROLES), len(prompt))
    tool_names = {call["id"]: call["function"]["name"] for each in prompt for call in each.get("tool_calls") or ()}
    messages = []
    for number, written in reversed(list(enumerate(prompt))):
        same = originals.get(_identity(written))
        messages.append(same.pop() if same else _rebuilt(written, number < opening, tool_names))
    return messages[::-1]


def to_anthropic(message: BaseMessage) -> Json:
    if isinstance(message, AIMessage):
        return {"role": "assistant", "content": _anthropic_turn(message)}
    content = _content(message, keep_sources=True)
    if isinstance(message, ToolMessage):
        result = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content}
        return {"role": "user", "content": [result | ({"is_error": True} if message.status == "error" else {})]}
    return {"role": "system" if isinstance(message, SystemMessage) else "user", "content": content}


def from_anthropic(request: Json) -> list[AnyMessage]:
    """LangChain's Anthropic models send Anthropic's own blocks as they are."""
    messages: list[AnyMessage] = [SystemMessage(request["system"])] if request.get("system") else []
    return messages + [
        (AIMessage if each["role"] == "assistant" else HumanMessage)(each["content"]) for each in request["messages"]
    ]


def usage_of(turn: AIMessage) -> Json | None:
    """LangChain's count of the input includes cached tokens for every provider, as OpenAI's `prompt_tokens` does."""
    if not (counts := turn.usage_metadata):
        return None
    usage: Json = {"prompt_tokens": counts["input_tokens"], "completion_tokens": counts["output_tokens"]}
    details: Json = dict(counts.get("input_token_details") or {})

    def total(*endings: str) -> int:
        # A name starts with the service tier, if there is one.
        return sum(count or 0 for name, count in details.items() if name.endswith(endings))

    if details:
        # Where writes are counted by their lifetime, LangChain sets their sum to 0.
        written = total("cache_creation") or total("5m_input_tokens", "1h_input_tokens")
        usage["prompt_tokens_details"] = {
            "cached_tokens": total("cache_read"),
            "cache_write_tokens": written,
            "ephemeral_1h_input_tokens": total("1h_input_tokens"),
        }
    return usage


def _blocks(message: BaseMessage) -> list[Json]:
    content = [message.content] if isinstance(message.content, str) else message.content
    return [{"type": "text", "text": block} if isinstance(block, str) else block for block in content if block]


def _content(message: BaseMessage, keep_sources: bool = False) -> str | list[Json]:
    if isinstance(message.content, str):
        return message.content
    return [block if keep_sources and "source" in block else _chat_block(block) for block in _blocks(message)]


def _chat_block(block: Json) -> Json:
    if block.get("type") == "text-plain" and "text" in block:
        return {"type": "text", "text": block["text"]}
    try:
        written: Json = convert_to_openai_messages([HumanMessage([block])], text_format="block")[0]["content"][0]
    except (ValueError, IndexError):
        return block
    return written if "type" in written else {"type": "text", "text": json.dumps(block, ensure_ascii=False)}


def _calls(message: AIMessage) -> list[tuple[str, str, Any]]:
    """A call that LangChain could not parse is sent to the provider all the same, and has a result."""
    calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls]
    return [(call["id"], call["name"] or "unknown", call["args"]) for call in calls if call["id"]]


def _chat_turn(message: AIMessage) -> Json:
    written: Json = {"role": "assistant", "content": str(message.text)}
    if message.name:
        written["name"] = message.name
    if refusal := message.additional_kwargs.get("refusal"):
        written["refusal"] = refusal
    # Reasoning and a provider's own tools come in many shapes. As reasoning they are counted, and can be dropped.
    others = [
        json.dumps({key: value for key, value in block.items() if key not in _SEALED}, ensure_ascii=False, default=str)
        for block in _blocks(message)
        if block.get("type") not in ("text", *_CALL_BLOCKS)
    ]
    if reasoning := message.additional_kwargs.get("reasoning_content") or "\n".join(others):
        written["reasoning_content"] = reasoning
    elif isinstance(reasoning := message.additional_kwargs.get("reasoning"), str) and reasoning:
        written["reasoning"] = reasoning
    for call_id, name, given in _calls(message):
        arguments = given if isinstance(given, str) else json.dumps(given or {}, ensure_ascii=False)
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        written.setdefault("tool_calls", []).append(call)
    return written


def _anthropic_turn(message: AIMessage) -> list[Json]:
    calls = {
        call_id: {"type": "tool_use", "id": call_id, "name": name, "input": given if isinstance(given, dict) else {}}
        for call_id, name, given in _calls(message)
    }
    blocks = []
    for block in _blocks(message):
        kind = block.get("type")
        if kind in _CALL_BLOCKS:
            given = {**block.get("extras", {}), **block}
            own = {key: given[key] for key in _CALL_FIELDS if given.get(key)}
            blocks += [calls.pop(block["id"]) | own] if block.get("id") in calls else []
        elif kind == "reasoning":
            if signature := block.get("extras", {}).get("signature"):
                blocks.append({"type": "thinking", "thinking": block.get("reasoning", ""), "signature": signature})
        elif kind == "text":
            blocks.append({key: block[key] for key in ("type", "text", "citations") if block.get(key) is not None})
        else:
            native = block["value"] if kind == "non_standard" else block
            streamed = {"input": json.loads(native["partial_json"])} if native.get("partial_json") else {}
            blocks.append({key: value for key, value in native.items() if key not in _LEFT_BY_STREAMING} | streamed)
    return blocks + list(calls.values())


def _identity(written: Json) -> tuple[Any, ...]:
    content = written.get("content") or ""
    return (
        written["role"],
        content if isinstance(content, str) else json.dumps(content, sort_keys=True, default=str),
        written.get("tool_call_id"),
        written.get("reasoning_content") or written.get("reasoning") or "",
        *(call["id"] for call in written.get("tool_calls") or ()),
    )


def _rebuilt(written: Json, is_opening: bool, tool_names: dict[str, str]) -> AnyMessage:
    role, content = written["role"], written.get("content") or ""
    if role == "assistant":
        calls = [
            {"id": call["id"], "name": call["function"]["name"], "args": _arguments(call["function"]["arguments"])}
            for call in written.get("tool_calls") or ()
        ]
        extra = {key: written[key] for key in _REASONING if key in written}
        return AIMessage(content, tool_calls=calls, name=written.get("name"), additional_kwargs=extra)
    if role == "tool":
        call_id, status = written["tool_call_id"], "error" if written.get("is_error") else "success"
        return ToolMessage(content, tool_call_id=call_id, name=tool_names.get(call_id), status=status)
    if role == "user":
        return HumanMessage(content, name=written.get("name"))
    if is_opening:
        return SystemMessage(content)
    # Several of LangChain's models refuse a system message anywhere but at the start.
    return HumanMessage(marked_as_system(SystemMessage(content).text))


def _arguments(text: str) -> Json:
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    return given if isinstance(given, dict) else {"input": text}

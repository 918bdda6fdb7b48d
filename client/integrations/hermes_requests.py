"""From the provider arguments that Hermes has built to a history, and from a prompt back to such arguments."""

import json
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from keepline.client import events
from keepline.client.sync.echoes import gist_of
from keepline.client.turn import Call, Json, marked_as_system, with_tools_declared
from keepline.schemas.vocabulary import SYSTEM_ROLES, Format

FORMATS: dict[str, Format] = {
    "chat_completions": "openai-chat",
    "anthropic_messages": "anthropic",
    "codex_responses": "openai-responses",
}
_COUNTS = (
    "prompt_tokens", "completion_tokens", "input_tokens", "output_tokens", "cache_read_input_tokens",
    "cache_creation_input_tokens", "prompt_cache_hit_tokens",
)  # fmt: skip
_DETAILS = ("prompt_tokens_details", "input_tokens_details", "cache_creation")


def history_of(request: Json, format: Format) -> list[Json]:
    if format == "openai-chat":
        # Each message has a cache marker while it is new. Stored, they would pile up past the provider's four.
        return [_unmarked(message) for message in request["messages"]]
    system, messages = ("system", "messages") if format == "anthropic" else ("instructions", "input")
    opening = [{"role": "system", "content": request[system]}] if request.get(system) else []
    return [*opening, *request[messages]]


def request_with(prompt: Json, request: Json, format: Format) -> Json:
    sent = {key: value for key, value in request.items() if key not in ("system", "tools")} | prompt
    if format == "openai-responses":
        sent |= _without_system_items(with_tools_declared(prompt))
    if format == "openai-chat" and _withholds_reasoning(request["messages"]):
        sent["messages"] = [_without(message, "reasoning_content") for message in sent["messages"]]
    if format == "openai-chat" and (marker := _first_marker(request["messages"])):
        from agent.prompt_caching import apply_anthropic_cache_control

        sent["messages"] = apply_anthropic_cache_control(sent["messages"], cache_ttl=marker.get("ttl", "5m"))
    return sent


def usage_of(response: Any) -> Json | None:
    usage = _data(getattr(response, "usage", None)) or {}
    counts = {name: usage[name] for name in _COUNTS if isinstance(usage.get(name), int)}
    return counts | {name: usage[name] for name in _DETAILS if isinstance(usage.get(name), dict)} or None


def turn_of(response: Any, call: Call) -> list[Json]:
    """The model's reply, as Hermes is likely to send it back.

    `sync` keeps this copy in place of one that only differs in shape, so it must have all that the provider wants
    back, such as signatures. Where Hermes sends back other words or calls, the next `sync` replaces it with a rewind.
    """
    reply = _data(response)
    try:
        if call.format == "anthropic":
            blocks = [{key: value for key, value in block.items() if value is not None} for block in reply["content"]]
            return [{"role": "assistant", "content": blocks}]
        if call.format == "openai-chat":
            return [_chat_turn(reply["choices"][0]["message"], call.messages)]
        return [_responses_item(item) for item in reply["output"]]
    except (LookupError, TypeError):
        # Hermes has its own ways with a reply that is malformed.
        return []


def calls_tools(turn: list[Json]) -> bool:
    return any(gist_of(message).calls for message in turn)


def final_answer(turn: list[Json], text: str) -> list[Json]:
    """The model's own `turn`, with its reasoning, unless Hermes has ended with another `text`."""
    plain = {"role": "assistant", "content": text}
    said = "".join(gist_of(message).said for message in turn)
    return turn if said and said == gist_of(plain).said and not calls_tools(turn) else [plain]


def _chat_turn(message: Json, history: list[Json]) -> Json:
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    optional = {
        "tool_calls": [_chat_call(each) for each in message.get("tool_calls") or ()],
        "reasoning_content": None if _withholds_reasoning(history) else reasoning,
        "reasoning_details": message.get("reasoning_details"),
    }
    turn = {"role": "assistant", "content": str(message.get("content") or "").strip()}
    return turn | {key: value for key, value in optional.items() if value}


def _chat_call(given: Json) -> Json:
    function = {"name": given["function"]["name"], "arguments": _compact(given["function"]["arguments"])}
    # Gemini's thought signature.
    signature = {"extra_content": given["extra_content"]} if given.get("extra_content") else {}
    return {"id": given["id"], "type": "function", "function": function, **signature}


def _withholds_reasoning(history: list[Json]) -> bool:
    """Hermes sends `reasoning_content` on every turn to the providers that demand it, and on none to the others.

    Some of those refuse it. A session's first reply is stored with it, since the history cannot tell by then.
    """
    turns = [message for message in history if message.get("role") == "assistant"]
    return bool(turns) and not any("reasoning_content" in turn for turn in turns)


def _responses_item(item: Json) -> Json:
    if item["type"] == "function_call":
        return {key: item[key] for key in ("type", "call_id", "name")} | {"arguments": _compact(item["arguments"])}
    if item["type"] == "reasoning":
        return {key: item.get(key) for key in ("type", "encrypted_content", "summary")}
    # Hermes sends reasoning without its id, and a message that keeps its own would then lack the item it followed.
    return _without(item, "id") if item["type"] == "message" else item


def _compact(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), separators=(",", ":"), sort_keys=True)
    except ValueError:
        return arguments


def _data(value: Any) -> Any:
    """Hermes puts a streamed reply together from plain objects."""
    if isinstance(value, SimpleNamespace):
        return {key: _data(inner) for key, inner in vars(value).items()}
    return [_data(inner) for inner in value] if isinstance(value, list) else events.plain(value)


def _without_system_items(prompt: Json) -> Json:
    """Hermes refuses them in a Responses request."""
    opening = [_text(item) for item in takewhile(_is_system, prompt["input"])]
    items = [
        {"role": "user", "content": marked_as_system(_text(item))} if _is_system(item) else item
        for item in prompt["input"][len(opening) :]
    ]
    return {**prompt, "instructions": "\n\n".join(opening), "input": items}


def _is_system(item: Json) -> bool:
    return item.get("role") in SYSTEM_ROLES


def _text(item: Json) -> str:
    content = item["content"]
    return content if isinstance(content, str) else "\n\n".join(block.get("text", "") for block in content)


def _holders(message: Json) -> list[Json]:
    content = message.get("content")
    return (
        [message, *(block for block in content if isinstance(block, dict))] if isinstance(content, list) else [message]
    )


def _first_marker(messages: list[Json]) -> Json | None:
    return next((each["cache_control"] for m in messages for each in _holders(m) if each.get("cache_control")), None)


def _unmarked(message: Json) -> Json:
    if not _first_marker([message]):
        return message
    bare, *blocks = (_without(each, "cache_control") for each in _holders(message))
    return {**bare, "content": blocks} if blocks else bare


def _without(holder: Json, unwanted: str) -> Json:
    return {key: value for key, value in holder.items() if key != unwanted}

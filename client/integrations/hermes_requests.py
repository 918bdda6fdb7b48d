"""From the provider arguments that Hermes has built to a history, and from a prompt back to such arguments."""

from itertools import takewhile
from typing import Any

from keepline.client.integrations.link import Json, marked_as_system, with_tools_declared
from keepline.schemas.vocabulary import Format

FORMATS: dict[str, Format] = {
    "chat_completions": "openai-chat",
    "anthropic_messages": "anthropic",
    "codex_responses": "openai-responses",
}
_COUNTS = (
    "prompt_tokens", "completion_tokens", "input_tokens", "output_tokens", "cache_read_input_tokens",
    "cache_creation_input_tokens",
)  # fmt: skip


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
    if format == "openai-chat" and (marker := _first_marker(request["messages"])):
        from agent.prompt_caching import apply_anthropic_cache_control

        sent["messages"] = apply_anthropic_cache_control(prompt["messages"], cache_ttl=marker.get("ttl", "5m"))
    return sent


def usage_of(response: Any) -> Json | None:
    usage = getattr(response, "usage", None)
    return {name: count for name in _COUNTS if isinstance(count := getattr(usage, name, None), int)} or None


def _without_system_items(prompt: Json) -> Json:
    """Hermes refuses them in a Responses request."""
    opening = [_text(item) for item in takewhile(_is_system, prompt["input"])]
    items = [
        {"role": "user", "content": marked_as_system(_text(item))} if _is_system(item) else item
        for item in prompt["input"][len(opening) :]
    ]
    return {**prompt, "instructions": "\n\n".join(opening), "input": items}


def _is_system(item: Json) -> bool:
    return item.get("role") in ("system", "developer")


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
    bare, *blocks = (
        {key: value for key, value in each.items() if key != "cache_control"} for each in _holders(message)
    )
    return {**bare, "content": blocks} if blocks else bare

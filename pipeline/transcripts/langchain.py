"""LangChain messages and LangGraph thread states, in the three forms that LangChain serialises to."""

from collections.abc import Sequence

from keepline.pipeline.transcripts.model import (
    Builder,
    Json,
    LocatedValue,
    ThreadBuilder,
    as_object,
    as_text,
    chat_assistant,
    chat_call,
    entries,
    located,
)
from keepline.schemas.errors import bad_request, quoted

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool"}
# Blocks that repeat `tool_calls`, or that go to `reasoning_content`.
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call")
_THINKING_BLOCKS = ("thinking", "reasoning")


def is_message(value: object) -> bool:
    if not isinstance(value, dict) or "role" in value:
        return False
    return ("lc" in value and "kwargs" in value) or (_kind(value) in _ROLES and ("content" in value or "data" in value))


def recognises(session: Json) -> bool:
    messages = _state(session).get("messages")
    return isinstance(messages, list) and any(map(is_message, messages))


def read(session: Json, builder: Builder, name: str) -> None:
    read_list(entries(_state(session)["messages"], "messages"), builder.thread(name))


def read_list(listed: Sequence[LocatedValue], thread: ThreadBuilder) -> None:
    for where, value in listed:
        with located(where):
            kind = _kind(as_object(value))
            if kind not in _ROLES:
                raise bad_request(f"the message type is {quoted(kind)}; it must be one of {', '.join(_ROLES)}")
            fields = value.get("kwargs") or value.get("data") or value
            thread.message(_message(_ROLES[kind], fields), "openai-chat", error=fields.get("status") == "error")
            if kind == "ai":
                about = fields.get("response_metadata") or {}
                usage = fields.get("usage_metadata") or about.get("token_usage") or about.get("usage")
                thread.paid(usage, about.get("model_name") or about.get("model"), fields.get("id"))


def _state(session: Json) -> Json:
    return next((session[key] for key in ("values", "channel_values") if isinstance(session.get(key), dict)), session)


def _kind(message: Json) -> str:
    name = message["id"][-1] if "lc" in message and isinstance(message.get("id"), list) else message.get("type")
    return str(name).removesuffix("Chunk").removesuffix("Message").lower()


def _message(role: str, fields: Json) -> Json:
    content = fields["content"]
    if role == "assistant":
        return _assistant(fields)
    message = {"role": role, "content": [_part(part) for part in content] if isinstance(content, list) else content}
    return message | {"tool_call_id": fields["tool_call_id"]} if role == "tool" else message


def _assistant(fields: Json) -> Json:
    extra = fields.get("additional_kwargs") or {}
    recorded = [*(fields.get("tool_calls") or ()), *(fields.get("invalid_tool_calls") or ())]
    calls = [chat_call(call["id"], call["name"], call["args"]) for call in recorded] or extra.get("tool_calls") or []
    content, reasoning = fields["content"], extra.get("reasoning_content")
    if isinstance(content, list):
        blocks = [block if isinstance(block, dict) else {"type": "text", "text": block} for block in content]
        thoughts = [block.get(block["type"]) for block in blocks if block.get("type") in _THINKING_BLOCKS]
        reasoning = reasoning or "\n\n".join(filter(None, thoughts))
        content = [_part(block) for block in blocks if block.get("type") not in _CALL_BLOCKS + _THINKING_BLOCKS]
    return chat_assistant(content, calls, reasoning)


def _part(part: object) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": _}} | {"type": "file", "file": _} | {"type": "input_audio"}:
            return as_object(part)
        case {"image_url": url} | {"type": "image", "url": url} | {"type": "image", "source": {"url": url}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case (
            {"type": "image", "mime_type": media_type, "base64": data}
            | {"type": "image", "mime_type": media_type, "data": data}
            | {"type": "image", "source": {"media_type": media_type, "data": data}}
        ):
            return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
    return {"type": "text", "text": as_text(part)}

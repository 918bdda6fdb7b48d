"""Reads an OpenAI Chat Completions message."""

from keepline.pipeline.formats.content import read_content, read_output
from keepline.pipeline.formats.fields import (
    CHAT_REASONING,
    a_list,
    an_object,
    json_text,
    optional,
    required,
    role_of,
    speaker_of,
)
from keepline.pipeline.formats.neutral import Call, Json, Message, NeutralPart, Result, Text, Thinking
from keepline.schemas.errors import bad_request


def read(message: Json) -> Message:
    role = role_of(message, ("system", "user", "assistant", "tool"))
    calls = a_list(message.get("tool_calls"), "tool_calls")
    if calls and role != "assistant":
        raise bad_request(f"only an assistant message may have tool_calls, not a {role} message")
    parts: list[NeutralPart]
    if role == "tool":
        text, media = read_output("openai-chat", message.get("content"))
        call_id = required(message, "tool_call_id", "a tool message")
        parts = [Result(call_id, text, media, message.get("is_error") is True, message)]
    elif role == "assistant":
        if message.get("function_call") and not calls:
            raise bad_request("the legacy function_call field is not supported; use tool_calls")
        parts = [*_reasoning(message), *_said(message), *map(_call, calls)]
    else:
        parts = [*read_content("openai-chat", message.get("content"))]
    return Message(role, tuple(parts), "openai-chat", message, speaker_of(message))


def _reasoning(message: Json) -> list[Thinking]:
    """All the message's reasoning fields become one part. Its `native` holds those fields, and so has no `type`."""
    fields = {key: message[key] for key in CHAT_REASONING if message.get(key)}
    text = next((value for value in fields.values() if isinstance(value, str)), "")
    return [Thinking(text, fields)] if fields else []


def _said(message: Json) -> list[NeutralPart]:
    if parts := read_content("openai-chat", message.get("content")):
        return [*parts]
    audio = message.get("audio")
    spoken = optional(audio, "transcript", "audio") if isinstance(audio, dict) else ""
    text = optional(message, "refusal", "the message") or spoken
    return [Text(text)] if text else []


def _call(value: object) -> Call:
    call = an_object(value, "a tool call")
    holder, key = ("custom", "input") if call.get("type") == "custom" else ("function", "arguments")
    inner = an_object(call.get(holder), f"the {holder} of a tool call")
    arguments = inner.get(key)
    if not isinstance(arguments, str):
        arguments = "{}" if arguments is None else json_text(arguments)
    return Call(required(call, "id", "a tool call"), required(inner, "name", "a tool call"), arguments, call)

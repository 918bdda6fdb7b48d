"""The fields of a message that no other format has a place for, so that a conversion can warn of them."""

from keepline.pipeline.formats.fields import ARGUMENT_KEYS, CHAT_REASONING
from keepline.pipeline.formats.neutral import Call, Json, Media, Message, Result, Text, Thinking
from keepline.pipeline.text.brief import one_line

_MOST_NAMED, _NAME_CHARS = 8, 64
# What a provider notes about a reply or a block. It says nothing to a model.
_BOOKKEEPING = {"id", "type", "status", "index", "cache_control", "logprobs", "model", "usage"}
_BOOKKEEPING |= {"stop_reason", "stop_sequence"}
# What the readers take from a message and from each kind of part, and so what a conversion carries.
_READ: dict[type, set[str]] = {
    Message: {"role", "content", "name", "tool_calls", "refusal", "audio", *CHAT_REASONING},
    Text: {"role", "text", "refusal", "content", "source", "author", "recipient"},
    Media: {"source", "image_url", "detail", "file", "file_data", "file_url", "file_id", "filename"}
    | {"input_audio", "audio_url", "data", "format"},
    Call: {"call_id", "name", "function", "custom", *ARGUMENT_KEYS},
    Result: {"role", "name", "call_id", "tool_call_id", "tool_use_id", "content", "output", "tools", "is_error"},
}


def lost_fields(message: Message) -> list[str]:
    """Each as a warning names it. A field that is null or empty holds nothing to lose."""
    is_item = any(part.native is message.native for part in message.parts)
    holders: list[tuple[type, Json | None]] = [] if is_item else [(Message, message.native)]
    for part in message.parts:
        # Thinking is left out whole, with a warning of its own.
        if not isinstance(part, Thinking):
            holders.append((type(part), part.native))
        if isinstance(part, Call) and isinstance(inner := (part.native or {}).get("function"), dict):
            holders.append((Call, inner))
    lost = {
        key: None
        for kind, holder in holders
        for key, value in (holder or {}).items()
        if key not in _READ[kind] and key not in _BOOKKEEPING and value not in (None, "", [], {})
    }
    named = [f"the field {one_line(key, _NAME_CHARS)}" for key in list(lost)[:_MOST_NAMED]]
    return named if len(lost) <= _MOST_NAMED else [*named, "further fields"]

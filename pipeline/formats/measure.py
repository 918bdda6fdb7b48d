"""Weighs a message once, at ingest, so that a prompt can be priced in any format without reading a payload."""

from collections.abc import Collection

from keepline.pipeline.formats.content import embedded_media, is_block_list, read_result_blocks
from keepline.pipeline.formats.fields import (
    CHAT_REASONING,
    arguments_object,
    json_text,
    spaced_json_text,
    unsealed,
)
from keepline.pipeline.formats.media import media_size
from keepline.pipeline.formats.neutral import Call, Json, Media, Message, NeutralPart, Result, Text, Thinking
from keepline.pipeline.formats.pricing import media_tokens
from keepline.pipeline.formats.profiles import ImageRule
from keepline.pipeline.formats.responses.read import item_type
from keepline.pipeline.formats.tools import safe_name
from keepline.pipeline.text.tokens import count
from keepline.pipeline.text.vocabularies import Vocabulary
from keepline.schemas.records import Size
from keepline.schemas.vocabulary import Format

# A token is about four bytes, or over five characters of base64, so this errs high.
_SEALED_CHARS_PER_TOKEN = 4
_GENERATED_IMAGE_TOKENS = 6240
_FEW_SPACES = 9

# These fields are left out of the count of other fields, because they are counted with their part or are not sent.
_MESSAGE_FIELDS: dict[Format | None, frozenset[str]] = {
    "openai-chat": frozenset({"role", "content", "tool_calls", "tool_call_id", *CHAT_REASONING}),
    "openai-responses": frozenset({"role", "content", "type"}),
}
_TEXT_FIELDS = frozenset({"type", "text", "refusal", "content"})
_MEDIA_FIELDS = frozenset(
    {"type", "source", "image_url", "detail", "file", "file_data", "input_audio", "audio_url", "data"}
)
_CALL_FIELDS = frozenset({"type", "name", "arguments", "input", "action", "operation", "function", "custom"})
_RESULT_FIELDS = frozenset({"type", "content", "output", "tools", "tool_use_id", "call_id", "is_error"})


def measure(message: Message, vocabulary: Vocabulary = "o200k_base") -> tuple[list[Size], int]:
    """A size for each part, and the tokens in fields of the message that only its own format carries."""
    sizes = [_size(part, message.format, vocabulary) for part in message.parts]
    native = message.native
    if (
        not native
        or message.format == "anthropic"
        or (message.format == "openai-responses" and item_type(native) != "message")
    ):
        # Of such a message's own fields, only the speaker's name is sent.
        return sizes, 1 + count(message.speaker, vocabulary) if message.speaker else 0
    return sizes, _other_fields(native, _MESSAGE_FIELDS[message.format], vocabulary)


def _size(part: NeutralPart, format: Format | None, vocabulary: Vocabulary) -> Size:
    if isinstance(part, Text):
        return Size(count(part.text, vocabulary), native=_block_fields(part, vocabulary))
    if isinstance(part, Result):
        return _result(part, format, vocabulary)
    if isinstance(part, Call):
        return _call(part, format, vocabulary)
    if isinstance(part, Media):
        return Size(0, native=_block_fields(part, vocabulary), media=(media_size(part, vocabulary),))
    return Size(_thinking(part, vocabulary))


def _call(call: Call, format: Format | None, vocabulary: Vocabulary) -> Size:
    # Anthropic shows arguments as a parsed object, which can be longer than the string that the model wrote.
    parsed = arguments_object(call.arguments)
    converted = spaced_json_text(parsed)
    arguments = count(converted, vocabulary)
    # Leaving out a few spaces nearly always saves tokens, and a call's framing covers the rare one that it adds.
    only_less_spaced = 0 < len(converted) - len(call.arguments) <= _FEW_SPACES and call.arguments == json_text(parsed)
    if call.arguments != converted and not only_less_spaced:
        arguments = max(arguments, count(call.arguments, vocabulary))
    native = call.native or {}
    others = _other_fields(native, _CALL_FIELDS | {"call_id" if format == "openai-responses" else "id"}, vocabulary)
    if isinstance(function := native.get("function"), dict):
        others += _other_fields(function, _CALL_FIELDS, vocabulary)
    return Size(count(safe_name(call.name), vocabulary) + arguments, count(call.id, vocabulary), others)


def _result(result: Result, format: Format | None, vocabulary: Vocabulary) -> Size:
    native = result.native or {}
    # A chat result is its whole message, whose other fields are counted there.
    others = 0 if format == "openai-chat" else _other_fields(native, _RESULT_FIELDS, vocabulary)
    content = native.get("output" if format == "openai-responses" else "content")
    if format and is_block_list(content):
        others += sum(2 + _block_fields(part, vocabulary) for part in read_result_blocks(format, content))
    media = tuple(media_size(each, vocabulary) for each in result.media)
    return Size(count(result.text, vocabulary), count(result.call_id, vocabulary), others, media)


def _thinking(thinking: Thinking, vocabulary: Vocabulary) -> int:
    native = thinking.native or {}
    if native.get("type") == "image_generation_call":
        return count(thinking.text, vocabulary) + _GENERATED_IMAGE_TOKENS
    bare, media = (native, []) if thinking.is_reasoning else embedded_media(native)
    visible, sealed_chars = unsealed(bare)
    hidden = -(-sealed_chars // _SEALED_CHARS_PER_TOKEN)
    # An eviction cannot take media out of a block that must be sent unchanged, so they are counted in the block's own
    # size.
    for size in (media_size(each, vocabulary) for each in media):
        hidden += media_tokens(ImageRule(), size) + size.text_tokens
    shown = count(json_text(visible) if native else thinking.text, vocabulary)
    # A signature holds the whole reasoning, and the visible text is a copy or a summary of that. So only the larger of
    # the two counts.
    return max(shown, hidden) if thinking.is_reasoning else shown + hidden


def _block_fields(part: Text | Media | Thinking, vocabulary: Vocabulary) -> int:
    if not part.native or isinstance(part, Thinking):
        return 0
    if part.native.get("type") == "agent_message":
        sealed = unsealed(part.native)[1] // _SEALED_CHARS_PER_TOKEN
        return sealed + _other_fields(part.native, _TEXT_FIELDS, vocabulary)
    if isinstance(part, Media) or part.native.get("type") == "document":
        return _other_fields(part.native, _MEDIA_FIELDS, vocabulary)
    return _other_fields(part.native, _TEXT_FIELDS, vocabulary)


def _other_fields(holder: Json, known: Collection[str], vocabulary: Vocabulary) -> int:
    """One token and its value for each field, which is what OpenAI documents for `name`."""
    total = 0
    for key, value in holder.items():
        if key in known or value is None or value == [] or key == "cache_control":
            continue
        if isinstance(value, str):
            total += 1 + count(value, vocabulary)
        else:
            visible, sealed_chars = unsealed(value)
            total += 1 + count(json_text(visible), vocabulary) + -(-sealed_chars // _SEALED_CHARS_PER_TOKEN)
    return total

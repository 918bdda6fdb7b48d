"""Picks the reader or the writer for a format, by the format's name."""

from collections.abc import Callable
from typing import Any

from keepline.pipeline.formats.anthropic.read import read as read_anthropic
from keepline.pipeline.formats.anthropic.write import AnthropicWriter
from keepline.pipeline.formats.chat.read import read as read_chat
from keepline.pipeline.formats.chat.write import ChatWriter
from keepline.pipeline.formats.fields import an_object
from keepline.pipeline.formats.neutral import Call, Json, Media, Message, NeutralPart
from keepline.pipeline.formats.profiles import Profile
from keepline.pipeline.formats.responses.read import read as read_responses
from keepline.pipeline.formats.responses.write import ResponsesWriter
from keepline.pipeline.formats.writer import Writer
from keepline.schemas import jsontext
from keepline.schemas.errors import bad_request
from keepline.schemas.limits import MAX_MESSAGE_PARTS
from keepline.schemas.vocabulary import Format

_READERS: dict[Format, Callable[[Json], Message]] = {
    "openai-chat": read_chat,
    "anthropic": read_anthropic,
    "openai-responses": read_responses,
}


def read_message(format: Format, body: bytes) -> Message:
    """Raises `bad_request` with the cause."""
    return message_from(format, jsontext.loads(body))


def message_from(format: Format, value: Any) -> Message:
    message = _READERS[format](an_object(value, "a message"))
    if len(message.parts) > MAX_MESSAGE_PARTS:
        raise bad_request(f"the message has {len(message.parts)} parts; the limit is {MAX_MESSAGE_PARTS}")
    return message


def text_of(message: Message) -> str:
    return "\n".join(text for text in map(part_text, message.parts) if text)


def part_text(part: NeutralPart) -> str:
    if isinstance(part, Call):
        return f"{part.name} {part.arguments}"
    if isinstance(part, Media):
        size = f"{len(part.base64) * 3 // 4 - part.base64[-2:].count('='):,} bytes" if part.base64 else ""
        facts = ", ".join(fact for fact in (part.media_type[:80], size, part.url[:2000]) if fact)
        return f"[{part.kind}: {facts}]" if facts else f"[{part.kind}]"
    return part.text


_WRITERS: dict[Format, Callable[[Profile], Writer]] = {
    "openai-chat": ChatWriter,
    "anthropic": AnthropicWriter,
    "openai-responses": ResponsesWriter,
}


def writer_for(format: Format, profile: Profile) -> Writer:
    """`profile` is what `find_profile` gave for the same format."""
    return _WRITERS[format](profile)

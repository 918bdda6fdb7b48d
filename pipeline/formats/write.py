"""Picks the writer of a format."""

from collections.abc import Callable

from keepline.pipeline.formats.write_anthropic import AnthropicWriter
from keepline.pipeline.formats.write_chat import ChatWriter
from keepline.pipeline.formats.write_responses import ResponsesWriter
from keepline.pipeline.formats.writer import Writer
from keepline.pipeline.profiles import Profile
from keepline.schemas.vocabulary import Format

_WRITERS: dict[Format, Callable[[Profile], Writer]] = {
    "openai-chat": ChatWriter,
    "anthropic": AnthropicWriter,
    "openai-responses": ResponsesWriter,
}


def writer_for(format: Format, profile: Profile) -> Writer:
    """`profile` is what `find_profile` gave for the same format."""
    return _WRITERS[format](profile)

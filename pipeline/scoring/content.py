"""What a chat message weighs, and the exact strings and lines that it shows."""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.text.tokens import count
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError

MESSAGE_TOKENS = 4
MIN_LINE_CHARS = 20

_RUN = re.compile(r"[A-Za-z0-9_./-]{6,}")
_EXACT = re.compile(r"[0-9_./]|[a-z][A-Z]")
_LINE_PREFIX = re.compile(r"\s*(?:\d+[\t→:|])?\s*[+-]?\s*")


def exact_strings(text: str) -> set[str]:
    return {run for run in set(_RUN.findall(text)) if _EXACT.search(run)}


def whole_lines(text: str) -> set[str]:
    lines = (_LINE_PREFIX.sub("", line, count=1).rstrip() for line in text.split("\n"))
    return {line for line in lines if len(line) >= MIN_LINE_CHARS}


def argument_values(arguments: str) -> list[str]:
    """The values that the model wrote, without JSON's escapes. Keys come from the schema, not from the history."""
    try:
        return list(leaves(jsontext.loads(arguments)))
    except KeeplineError:
        return [arguments]


def parsed_arguments(arguments: str) -> Json:
    """Empty for a tool that takes free text."""
    try:
        fields = jsontext.loads(arguments)
    except KeeplineError:
        return {}
    return fields if isinstance(fields, dict) else {}


def text_parts(message: Json) -> tuple[str, ...]:
    content = message.get("content") or ""
    return (content,) if isinstance(content, str) else tuple(part.get("text", "") for part in content)


class MessageFields(NamedTuple):
    """A chat message as a value that can be hashed."""

    role: str
    parts: tuple[str, ...]
    # Each call's id, name and arguments.
    calls: tuple[tuple[str, str, str], ...]
    # The id of the call that a result answers.
    answers: str | None


class MessageContent:
    """What is worked out from a message, each thing when it is first needed."""

    def __init__(self, fields: MessageFields) -> None:
        self.fields = fields
        self.role, self.parts, self.calls, self.answers = fields

    @cached_property
    def tokens(self) -> int:
        texts = [*self.parts, *(text for _, name, arguments in self.calls for text in (name, arguments))]
        return MESSAGE_TOKENS + sum(count(jsontext.well_formed(text)) for text in texts)

    @cached_property
    def arguments(self) -> str:
        values = (value for _, _, arguments in self.calls for value in argument_values(arguments))
        return jsontext.well_formed("\n".join(values))

    @cached_property
    def text(self) -> str:
        return jsontext.well_formed("\n".join((*self.parts, self.arguments)))

    @cached_property
    def strings(self) -> set[str]:
        return exact_strings(self.text)

    @cached_property
    def lines(self) -> set[str]:
        return whole_lines(self.text)


_shared = lru_cache(maxsize=16_384)(MessageContent)


def content_of(message: Json) -> MessageContent:
    """Equal messages share one instance, so each is counted once."""
    return _shared(fields_of(message))


def fields_of(message: Json) -> MessageFields:
    calls = tuple(
        (call["id"], call["function"]["name"], call["function"]["arguments"])
        for call in message.get("tool_calls") or ()
    )
    return MessageFields(message["role"], text_parts(message), calls, message.get("tool_call_id"))


def leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from leaves(inner)
    elif value is not None:
        yield str(value)

"""What a chat message weighs, and the exact strings and lines that it shows."""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache

from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.tokens import count
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError

MESSAGE_TOKENS = 4
MIN_LINE_CHARS = 20

_RUN = re.compile(r"[A-Za-z0-9_./-]{6,}")
_EXACT = re.compile(r"[0-9_./]|[a-z][A-Z]")
_LINE_PREFIX = re.compile(r"\s*(?:\d+[\t→:|])?\s*[+-]?\s*")

_Calls = tuple[tuple[str, str, str], ...]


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


def text_parts(message: Json) -> tuple[str, ...]:
    content = message.get("content") or ""
    return (content,) if isinstance(content, str) else tuple(part.get("text", "") for part in content)


class Content:
    """Equal messages share one instance, so each is measured once however many prompts hold it."""

    def __init__(self, role: str, parts: tuple[str, ...], calls: _Calls, answers: str | None) -> None:
        self.role = role
        self.parts = parts
        self.calls = calls
        self.answers = answers

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Content) and self._fields == other._fields)

    def __hash__(self) -> int:
        return hash(self._fields)

    @property
    def _fields(self) -> tuple[object, ...]:
        return self.role, self.parts, self.calls, self.answers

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


_shared = lru_cache(maxsize=16_384)(Content)


def content_of(message: Json) -> Content:
    calls = tuple(
        (call["id"], call["function"]["name"], call["function"]["arguments"])
        for call in message.get("tool_calls") or ()
    )
    return _shared(message["role"], text_parts(message), calls, message.get("tool_call_id"))


def leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from leaves(inner)
    elif value is not None:
        yield str(value)

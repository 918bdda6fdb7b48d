"""A call's arguments, and the way that a tag refers to long text in them without holding it."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from keepline.schemas.records import FileChange, Quote

Arguments = dict[str, Any]


def values(value: object) -> Iterator[str]:
    """Every string and number inside decoded JSON, in order."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from values(inner)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def set_aside(text: str, texts: list[str]) -> Quote:
    """A quote of `text` in the list `texts`, until `quoted` has found it in the arguments."""
    texts.append(text)
    return len(texts) - 1, 0, len(text)


def quoted(changes: tuple[FileChange, ...], texts: list[str], arguments: Arguments) -> tuple[FileChange, ...]:
    """Turns quotes of `texts` into quotes of the arguments. Text that is not there word for word counts as unknown."""
    given = list(values(arguments)) if texts else []
    whole = {value: number for number, value in enumerate(given)}

    def find(text: str) -> Quote | None:
        if text in whole:
            return whole[text], 0, len(text)
        for number, value in enumerate(given):
            if (start := value.find(text)) >= 0:
                return number, start, start + len(text)
        return None

    found = []
    for change in changes:
        quotes = tuple(filter(None, (find(texts[number]) for number, _, _ in change.quotes)))
        is_complete = len(quotes) == len(change.quotes)
        found.append(replace(change, quotes=quotes) if is_complete else FileChange(change.path, "changed"))
    return tuple(found)

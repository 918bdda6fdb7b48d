"""Compares what a reader made of a file with the text that the file holds.

It knows no format, and so it also catches what a reader has never heard of. Every string of the file that looks like
words must be found, line by line, in some event. Exempt are only the records that a reader skipped, which have their
own note, and the fields that it declared to be bookkeeping or second copies.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, quoted

# In these fields even a single word is something that was said. In other fields only a phrase counts, since a single
# word there is a label or an id.
_SPEECH = frozenset({"content", "text", "message", "parts", "system", "system_prompt", "instructions", "thinking"})
_PHRASE_CHARS = 24
_FIELDS_NAMED = 4
_PATH_DEPTH = 4


@dataclass
class Unread:
    """The text of one field, in all the records that have it."""

    field: str
    first_place: str
    is_speech: bool
    chars: int = 0


@dataclass(frozen=True)
class Coverage:
    read_chars: int
    unread: list[Unread]

    @property
    def is_mostly_unread(self) -> bool:
        return sum(each.chars for each in self.unread if each.is_speech) > self.read_chars

    def describe(self) -> str:
        worst = sorted(self.unread, key=lambda each: (not each.is_speech, -each.chars))
        named = [f"{quoted(one.field)} ({one.first_place})" for one in worst[:_FIELDS_NAMED]]
        more = f" and {len(worst) - len(named)} more fields" if len(worst) > len(named) else ""
        total = sum(each.chars for each in worst)
        return f"{total:,} characters of text are in no message that was read: {', '.join(named)}{more}"


def compare(
    records: Iterable[tuple[str, object]], bodies: Iterable[bytes], skipped: Collection[int], exempt: Collection[str]
) -> Coverage:
    """`records` come with their places. `skipped` has the `id` of each skipped value, and `exempt` names fields."""
    lines: set[str] = set()
    for body in bodies:
        _collect(jsontext.loads_trusted(body), lines)
    unread: dict[str, Unread] = {}
    counted: set[str] = set()
    for place, record in records:
        for path, text in _strings(record, (), skipped, exempt):
            is_speech = bool(path) and path[-1] in _SPEECH
            if not (is_speech or (len(text) >= _PHRASE_CHARS and (" " in text or not text.isascii()))):
                continue
            if missing := [line for line in _lines(text) if line not in lines]:
                field = ".".join(path[-_PATH_DEPTH:])
                found = unread.setdefault(field, Unread(field, place, is_speech))
                found.chars += sum(map(len, set(missing) - counted))
                counted.update(missing)
    return Coverage(sum(map(len, lines)), list(unread.values()))


def _collect(value: object, lines: set[str]) -> None:
    for _, text in _strings(value, (), (), ()):
        for line in _lines(text):
            lines.add(line)
            # A reader may put data on a line of its own, above the text that it describes.
            if line != text and (inner := _embedded(line)) is not None:
                _collect(inner, lines)


def _strings(
    value: object, path: tuple[str, ...], skipped: Collection[int], exempt: Collection[str]
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each string with the field names that lead to it.

    JSON inside a string is parsed too, because a reader may have parsed it and written it with other spacing.
    """
    waiting = [(path, value)]
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, str):
            if (inner := _embedded(value)) is None:
                yield path, value
            else:
                waiting.append((path, inner))
        elif isinstance(value, list):
            waiting += [(path, inner) for inner in reversed(value)]
        elif isinstance(value, dict) and id(value) not in skipped:
            waiting += [((*path, key), inner) for key, inner in reversed(value.items()) if key not in exempt]


def _embedded(text: str) -> object:
    if text.startswith(("{", "[", '"')) and text.endswith(("}", "]", '"')):
        with suppress(KeeplineError):
            return jsontext.loads(text)
    return None


def _lines(text: str) -> Iterator[str]:
    return filter(None, map(str.strip, text.split("\n")))

"""Finding the refs and the paths in a text, so that a template can link them. The text itself stays text.

Only what keepline wrote is looked at. In a person's words or a tool's output, "ref 12" means something else.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from keepline.pipeline.assemble.layout.open_files import FILES_HEADING
from keepline.pipeline.queries.file_text import FILE_HEADER
from keepline.schemas.refs import HANDLE_CHARS
from keepline.schemas.vocabulary import EXPAND_TOOL

# Whose text it is: another's, with keepline's notes in brackets; a call's; or a sentence or a list of keepline's.
Style = Literal["foreign", "call", "expand", "sentence", "work log", "reminder", "brief", "listing", "hits"]

_OWN = r"\d{1,15}(?:\.\d{1,6}|-\d{1,15})?"
_OTHER = rf"@[0-9a-f]{{{HANDLE_CHARS}}}:{_OWN}"
_REF = rf"(?:{_OTHER}|{_OWN})"
_NAMED = rf'\brefs? ({_REF}(?:, {_REF}(?=[,;.]|$))*)|{EXPAND_TOOL} "({_REF})"|({_OTHER})'
_IN_LIST = re.compile(_REF)
# For each style, the places where it has refs.
_PATTERNS: dict[Style, re.Pattern[str]] = {
    style: re.compile(pattern, re.MULTILINE)
    for style, pattern in dict[Style, str](
        {
            "sentence": _NAMED,
            "expand": rf'"ref": ?"?({_REF}|step:\d{{1,15}})',
            "work log": rf"^({_OWN})(?=:? )|{_NAMED}",
            "reminder": rf"^ref ({_OWN})|(?<=\(may correct ref )({_OWN})|(?<=you worked on it at refs )({_OWN})",
            "brief": f"({_OTHER})",
            "listing": rf"^({_REF}) |^  (\d{{1,15}}) (?=(?:\(while working\) )?assistant\b)|replaced by ref (\d+)\)",
            "hits": rf"^ref ({_REF})|\b(?:at|by) ref ({_REF})",
        }
    ).items()
}
_NOTE = re.compile(r"\[keepline[: ].{0,2000}\]")
_FILE_LINES = re.compile(
    rf"{FILE_HEADER}|^-- .{{1,60}}, as of ref (\d{{1,15}})|^== .+, result at ref ({_OWN})$", re.MULTILINE
)
_PLAIN_PATH = re.compile(r"[\w./~@+-]*[\w/]")


class Piece(NamedTuple):
    text: str
    # The field of a session's address that it is a value for; empty for plain text.
    field: Literal["ref", "file", ""] = ""


# Where a piece that is a link starts and ends.
_Span = tuple[int, int, Literal["ref", "file"]]


class Linker:
    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._paths = set(paths)
        odd = sorted((path for path in self._paths if not _PLAIN_PATH.fullmatch(path)), key=len, reverse=True)
        self._path = re.compile("|".join([*map(re.escape, filter(None, odd)), _PLAIN_PATH.pattern]))

    def pieces(self, text: str, style: Style = "sentence") -> Iterator[Piece]:
        """Together they are `text`."""
        reached = 0
        for start, end, field in sorted(self._spans(text, style), key=lambda span: (span[0], -span[1])):
            if start >= reached:
                yield from (Piece(text[reached:start]), Piece(text[start:end], field))
                reached = end
        yield Piece(text[reached:])

    def _spans(self, text: str, style: Style) -> Iterator[_Span]:
        end = len(text)
        if style in ("work log", "reminder") and (files_at := text.find(f"\n{FILES_HEADING}")) >= 0:
            end = files_at
            for line in _FILE_LINES.finditer(text, files_at):
                if line[1] is None or line[1] in self._paths:
                    yield *line.span(line.lastindex or 0), "file" if line[1] else "ref"
        if style in _PATTERNS:
            yield from _refs(_PATTERNS[style], text, 0, end)
        if style in ("call", "sentence", "work log", "listing"):
            yield from self._paths_in(text, 0, end)
        for note in _NOTE.finditer(text):
            yield from _refs(_PATTERNS["sentence"], text, *note.span())
            yield from self._paths_in(text, *note.span())

    def _paths_in(self, text: str, start: int, end: int) -> Iterator[_Span]:
        found = self._path.finditer(text, start, end) if self._paths else ()
        return ((*one.span(), "file") for one in found if one[0] in self._paths)


def _refs(pattern: re.Pattern[str], text: str, start: int, end: int) -> Iterator[_Span]:
    for match in pattern.finditer(text, start, end):
        first, last = match.span(match.lastindex or 0)
        if ", " in text[first:last]:
            yield from ((*one.span(), "ref") for one in _IN_LIST.finditer(text, first, last))
        else:
            yield first, last, "ref"


def style_of_expanded(ref: str) -> Style:
    """`expand` lists a range or a step, and gives one item as it was published."""
    return "foreign" if re.fullmatch(r"(?:@\w+:)?\d+(?:\.\d+)?|head", ref) else "listing"

"""Printing. Users' text is never markup, and never reaches a terminal with its control characters."""

import io
import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

import msgspec
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from keepline.schemas.jsontext import well_formed

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_WIDTH_IN_A_PIPE = 200


def harmless(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), well_formed(text))


def _stdout() -> TextIO:
    """Like standard error, it escapes a character that its encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "backslashreplace":
        sys.stdout.reconfigure(errors="backslashreplace")
    return sys.stdout


def console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else _stdout()
    width = None if stream.isatty() else _WIDTH_IN_A_PIPE
    return Console(file=stream, width=width, markup=False, highlight=False, emoji=False)


def say(text: str) -> None:
    print(harmless(text), file=_stdout(), flush=True)


def note(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=msgspec.structs.asdict))


def print_exact(content: str | bytes) -> None:
    """Byte for byte into a pipe or a file; made harmless for a terminal."""
    if sys.stdout.isatty():
        _stdout().write(harmless(content if isinstance(content, str) else content.decode(errors="replace")))
    else:
        sys.stdout.buffer.write(content.encode(errors="surrogatepass") if isinstance(content, str) else content)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    listed = list(rows)
    table = Table(title=title and Text(harmless(title)), title_justify="left", box=None, header_style="bold")
    for at, name in enumerate(columns):
        is_number = any(isinstance(row[at], int | float) for row in listed)
        table.add_column(name, justify="right" if is_number else "left", overflow="fold")
    for row in listed:
        table.add_row(*(Text(_cell(value)) for value in row))
    console().print(table)


def progress_bar() -> Progress:
    """On standard error, and only for a terminal."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    return Progress(*columns, console=console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    # A line break would let a name pass for another row.
    return harmless(str(value)).replace("\n", "\\n")

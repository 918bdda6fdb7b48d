"""Printing. Users' text is never markup, and never reaches a terminal with its control characters."""

import io
import json
import re
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

import msgspec
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from keepline.schemas.jsontext import well_formed

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_WIDTH_IN_A_PIPE = 200
_WIDEST_COLUMN = 60
_SECONDS_BETWEEN_LINES = 10

OnProgress = Callable[[int, int], None]


def harmless(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), well_formed(text))


def buffer_stdout() -> None:
    """Under PYTHONUNBUFFERED, Python drops the rest of a text of which a busy terminal has taken only a part."""
    if isinstance(raw := getattr(sys.stdout, "buffer", None), io.RawIOBase):
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), sys.stdout.encoding, line_buffering=True)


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


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def utc_time(unix_seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_seconds))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=msgspec.structs.asdict))


def print_exact(content: str | bytes, is_last: bool = True) -> None:
    """Byte for byte into a pipe or a file. For a terminal it is made harmless, and the last piece ends its line."""
    if sys.stdout.isatty():
        text = harmless(content if isinstance(content, str) else content.decode(errors="replace"))
        _stdout().write(text.removesuffix("\n") + "\n" if is_last else text)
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


def print_columns(columns: Sequence[str], rows: Sequence[Sequence[str]], right: Container[str] = ()) -> None:
    """A table of any length, at once: no cell is wrapped. The columns named in `right` are aligned right."""
    say("\n".join(column_lines(columns, rows, right)))


def column_lines(columns: Sequence[str], rows: Sequence[Sequence[str]], right: Container[str] = ()) -> list[str]:
    """The heading, and then a line for each row."""
    lines = [columns, *([cell if cell.isprintable() else _cell(cell) for cell in row] for row in rows)]
    # One long name must not widen every row.
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*lines, strict=True)]
    cells = (f"{{:{'>' if name in right else '<'}{width}}}" for name, width in zip(columns, widths, strict=True))
    template = "  ".join(cells)
    return [template.format(*line).rstrip() for line in lines]


def progress_bar() -> Progress:
    """On standard error, and only for a terminal."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    return Progress(*columns, console=console(stderr=True), transient=True, disable=not sys.stderr.isatty())


@contextmanager
def stages() -> Iterator[Callable[[str], OnProgress]]:
    """Progress for each stage: a bar on a terminal, and elsewhere a line now and then."""
    with progress_bar() as bar:

        def stage(name: str) -> OnProgress:
            task, said = bar.add_task(name, visible=False), time.monotonic()

            def report(done: int, total: int) -> None:
                nonlocal said
                if not bar.disable:
                    bar.update(task, completed=done, total=total, visible=True)
                elif time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                    note(f"{name}: {done:,} of {total:,}")
                    said = time.monotonic()

            return report

        yield stage


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    # A line break would let a name pass for another row.
    return harmless(str(value)).replace("\n", "\\n")

"""The table of `keepline sessions`. No name is ever cut, since the other commands take names."""

import shlex
from collections.abc import Callable
from pathlib import Path

from rich.cells import cell_len, set_cell_size

from keepline.cli import output
from keepline.dashboard import figures
from keepline.pipeline.queries.fleet import Row

_FIGURES: dict[str, Callable[[Row], str]] = {
    "messages": lambda row: figures.number(row.messages),
    "last active": lambda row: figures.ago(row.last_active),
    "steps": lambda row: figures.number(row.steps),
    "history": lambda row: figures.number(row.history_tokens),
    "prompt": lambda row: figures.number(row.prompt_tokens),
    "cache": lambda row: figures.percent(row.cache_hit_rate),
    "recalls": lambda row: figures.number(row.recalls),
    "cost": figures.cost,
}
# In the order in which they give way in a narrow terminal.
_DISPENSABLE = ("messages", "recalls", "cache", "prompt", "history", "steps")
_INDENT = "  "


def print_for_a_pipe(rows: list[Row]) -> None:
    """One line for each session, with every column."""
    cells = [
        (row.agent, row.session, *_figures(row, list(_FIGURES)), row.host or "?", row.project or "?", row.title or "?")
        for row in rows
    ]
    output.print_columns(["agent", "session", *_FIGURES, "host", "project", "title"], cells, right=_FIGURES)


def print_for_a_terminal(rows: list[Row]) -> None:
    """Each session's names, quoted for a shell, and the figures that fit. Under those, what it was about."""
    width, names = output.console().width, [(shlex.quote(row.agent), shlex.quote(row.session)) for row in rows]
    for left_out in range(len(_DISPENSABLE) + 1):
        shown = [column for column in _FIGURES if column not in _DISPENSABLE[:left_out]]
        cells = [(*own, *_figures(row, shown)) for own, row in zip(names, rows, strict=True)]
        heading, *lines = output.column_lines(["agent", "session", *shown], cells, right=shown)
        if len(heading) <= width:
            break
    output.say("\n".join([heading, *(f"{line}\n{_about(row, width)}" for line, row in zip(lines, rows, strict=True))]))


def _figures(row: Row, columns: list[str]) -> list[str]:
    return [_FIGURES[column](row) for column in columns]


def _about(row: Row, width: int) -> str:
    where = row.host or ""
    if row.project:
        start = f"{where} in ".lstrip()
        where = start + _from_home(row.project)
        if cell_len(where) > width // 2:
            # A folder's own name says the most.
            where = f"{start}…/{Path(row.project).name}"
    where = f"  ({_cut(where, width // 2)})" if where else ""
    return _INDENT + _cut(row.title or "?", width - len(_INDENT) - cell_len(where)) + where


def _from_home(folder: str) -> str:
    home = f"{Path.home()}/"
    return f"~/{folder.removeprefix(home)}" if folder.startswith(home) else folder


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, max(width - 1, 0)).rstrip() + "…"

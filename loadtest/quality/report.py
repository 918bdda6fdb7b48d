"""Quality scores as a table, as JSON and as a plot."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from keepline.loadtest.quality.run import Row
from keepline.pipeline.formats.neutral import Json
from keepline.schemas.errors import KeeplineError, bad_request

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TITLES = {
    "strings_missed": "Strings missed",
    "lines_missed": "Lines missed",
    "requests_kept": "Requests kept",
    "lasting_kept": "Lasting kept",
    "cost": "Cost",
}


def table(rows: Sequence[Row]) -> Table:
    """The rows of one budget."""
    result = Table("Policy", title=_heading(rows[0]))
    for title in (*_TITLES.values(), "Over budget", "Invalid"):
        result.add_column(title.replace(" ", "\n"), justify="right")
    for row in rows:
        total = row.total
        figures = [_shown(name, value) for name, value in total.figures().items()]
        result.add_row(Text(row.policy), *figures, f"{total.over_budget:,}", f"{total.invalid:,}")
    return result


def as_json(rows: Sequence[Row]) -> list[Json]:
    return [
        {"policy": row.policy, "budget": row.budget, "transcripts": len(row.histories)}
        | row.total.figures()
        | {"counts": asdict(row.total)}
        for row in rows
    ]


def plot(rows: Sequence[Row], path: Path) -> None:
    """A panel for each measure, and a line of panels for each budget. The file's suffix chooses the image format."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise KeeplineError("unavailable", "a plot needs matplotlib: install it, or keepline's extra `plot`") from None
    budgets = list(dict.fromkeys(row.budget for row in rows))
    figure = Figure(figsize=(15, 0.9 * len(budgets) + 0.4 * len(rows)), layout="constrained")
    for strip, budget in zip(figure.subfigures(len(budgets), squeeze=False)[:, 0], budgets, strict=True):
        group = [row for row in rows if row.budget == budget]
        strip.suptitle(_heading(group[0]))
        for axes, name in zip(strip.subplots(1, len(_TITLES), sharey=True), _TITLES, strict=True):
            _panel(axes, name, group)
    try:
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        raise bad_request(f"cannot write the plot to {path}: {error}") from None


def _panel(axes: "Axes", name: str, rows: Sequence[Row]) -> None:
    values = [row.total.figures()[name] for row in rows]
    positions = range(len(rows), 0, -1)
    colours = ["#0b7285" if row.policy.startswith("keepline") else "#adb5bd" for row in rows]
    bars = axes.barh(positions, [value or 0 for value in values], color=colours)
    axes.bar_label(bars, [_shown(name, value) for value in values], padding=3)
    axes.set_yticks(positions, [row.policy for row in rows], parse_math=False)
    axes.set_title(f"{_TITLES[name]} ({'more' if name.endswith('kept') else 'less'} is better)", fontsize=10)
    axes.set_xlim(0, 1.3 * (1 if name.endswith("kept") else max(value or 0 for value in values) or 1))
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _heading(row: Row) -> str:
    return f"Budget {row.budget:,}, transcripts {len(row.histories):,}, steps over the budget {row.total.steps:,}"


def _shown(name: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if name == "cost" else f"{value:.1%}"

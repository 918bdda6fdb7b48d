"""Quality scores as a table, as JSON and as a plot."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from keepline.loadtest.quality.run import PolicyScores
from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.scoring.measures import COUNTS
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COST_UNIT = "input tokens at the full price, for one step"
_PANELS_IN_A_LINE = 6


def table(rows: Sequence[PolicyScores]) -> Table:
    """The rows of one budget, with a column for each policy."""
    result = Table("Measure", title=Text(_heading(rows[0])), caption=f"Cost is in {COST_UNIT}.")
    for row in rows:
        result.add_column(Text(row.policy.replace(" ", "\n")), justify="right")
    totals = [row.total for row in rows]
    for name in totals[0].figures():
        result.add_row(_title(name), *(_shown(name, total.figures()[name]) for total in totals))
    for name in ("over_budget", "invalid"):
        result.add_row(_title(name), *(f"{total.counts[name]:,}" for total in totals))
    return result


def as_json(rows: Sequence[PolicyScores]) -> list[Json]:
    return [
        {"policy": row.policy, "budget": row.budget, "project": row.project, "transcripts": len(row.histories)}
        | row.total.figures()
        | {"counts": {name: row.total.counts[name] for name in COUNTS}}
        for row in rows
    ]


def write_misses(rows: Sequence[PolicyScores], path: Path) -> None:
    try:
        with path.open("wb") as file:
            for row in rows:
                file.writelines(jsontext.dumps({"budget": row.budget} | miss._asdict()) + b"\n" for miss in row.misses)
    except OSError as error:
        raise bad_request(f"cannot write the misses to {path}: {error}") from None


def plot(rows: Sequence[PolicyScores], path: Path) -> None:
    """A panel for each measure, and two lines of panels for each budget. The file's suffix chooses the image format."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise KeeplineError("unavailable", "a plot needs matplotlib: install it, or keepline's extra `plot`") from None
    budgets = list(dict.fromkeys(row.budget for row in rows))
    figure = Figure(figsize=(15, 1.8 * len(budgets) + 0.6 * len(rows)), layout="constrained")
    for strip, budget in zip(figure.subfigures(len(budgets), squeeze=False)[:, 0], budgets, strict=True):
        group = [row for row in rows if row.budget == budget]
        strip.suptitle(_heading(group[0]))
        panels = strip.subplots(2, _PANELS_IN_A_LINE, sharey=True).flat
        for axes, name in zip_longest(panels, group[0].total.figures()):
            if name:
                _panel(axes, name, group)
            else:
                axes.set_visible(False)
    try:
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        raise bad_request(f"cannot write the plot to {path}: {error}") from None


def _panel(axes: "Axes", name: str, rows: Sequence[PolicyScores]) -> None:
    values = [row.total.figures()[name] for row in rows]
    positions = range(len(rows), 0, -1)
    colours = ["#0b7285" if row.policy.startswith("keepline") else "#adb5bd" for row in rows]
    bars = axes.barh(positions, [value or 0 for value in values], color=colours)
    axes.bar_label(bars, [_shown(name, value) for value in values], padding=3)
    axes.set_yticks(positions, [row.policy for row in rows], parse_math=False)
    axes.set_title(f"{_title(name)}\n({'more' if name.endswith('kept') else 'less'} is better)", fontsize=10)
    axes.set_xlim(0, 1.3 * (1 if name.endswith("kept") else max(value or 0 for value in values) or 1))
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _heading(row: PolicyScores) -> str:
    counts, project = row.total.counts, f"{row.project}: " if row.project else ""
    sizes = f"transcripts {len(row.histories):,}, steps over the budget {counts['steps']:,}"
    return f"{project}Budget {row.budget:,}, {sizes}, edits {counts['edit_turns']:,}"


def _shown(name: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if name == "cost" else f"{value:.1%}"


def _title(name: str) -> str:
    return "Cost, tokens a step" if name == "cost" else name.replace("_", " ").capitalize()

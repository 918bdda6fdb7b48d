"""Latency against load, and against the length of the history."""

from importlib.util import find_spec
from pathlib import Path

from keepline.loadtest.speed.results import Result
from keepline.schemas.errors import KeeplineError, bad_request

# A scenario's title, the label of its x axis, and that axis's scale.
_PLOTS = {
    "load": ("Latency of a turn under open-loop load", "turns a second", "linear"),
    "history": ("Time to a prompt (p50), by length of history", "events in the session", "log"),
}


def prepare(folder: Path) -> None:
    """Fails before the run, not after it."""
    if find_spec("matplotlib") is None:
        raise KeeplineError("unavailable", "plots need matplotlib; install keepline's `plot` extra")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise bad_request(f"cannot write plots to {folder}: {error.strerror}") from None


def plot(result: Result, folder: Path) -> Path | None:
    if not result.curves:
        return None
    from matplotlib.figure import Figure

    title, label, scale = _PLOTS[result.scenario]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, points in result.curves.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.set(title=title, xlabel=label, xscale=scale, ylabel="milliseconds", yscale="log")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2 if result.scenario == "history" else 3, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    path = folder / f"{result.scenario}.png"
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise bad_request(f"cannot write the plot to {path}: {error.strerror}") from None
    return path

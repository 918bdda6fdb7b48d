"""What a scenario found, and the verdict on it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from keepline.loadtest.speed.timing import Series

Verdict = Literal["met", "missed", "skipped", "failed"]

PERCENTILES = {"p50": 50, "p99": 99, "p99.9": 99.9}
EXIT_FAILED, EXIT_MISSED = 1, 3


@dataclass(frozen=True)
class Figure:
    """With a bound, it is a target. Without a value, `skipped` says why it was not measured."""

    name: str
    value: float | None
    unit: str = "×"
    at_most: float | None = None
    at_least: float | None = None
    skipped: str = ""


@dataclass(frozen=True)
class Comparison:
    """A figure of this keepline beside the same figure of another."""

    name: str
    unit: str
    ours: float
    theirs: float
    ratio: float


@dataclass
class Result:
    scenario: str
    series: list[Series] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    # For plots: a line's name, and its points as (x, milliseconds).
    curves: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    skipped: str = ""
    stopped_by: str = ""
    seconds: float = 0
    compared: list[Comparison] = field(default_factory=list)
    not_compared: str = ""

    def new_series(self, name: str) -> Series:
        self.series.append(Series(name))
        return self.series[-1]

    def add(
        self, name: str, value: float, unit: str = "×", *, at_most: float | None = None, at_least: float | None = None
    ) -> None:
        self.figures.append(Figure(name, value, unit, at_most, at_least))

    def skip(self, name: str, why: str) -> None:
        self.figures.append(Figure(name, None, skipped=why))

    def add_point(self, curve: str, x: float, milliseconds: float) -> None:
        self.curves.setdefault(curve, []).append((x, milliseconds))

    @property
    def failures(self) -> list[str]:
        counted = [f"{one.name}: {count:,} × {what}" for one in self.series for what, count in one.failures.items()]
        return counted + ([f"stopped by {self.stopped_by}"] if self.stopped_by else [])

    def verdict_on(self, figure: Figure) -> Verdict | None:
        """None for a figure that is no target. Fast answers count for nothing if some were wrong or missing."""
        if figure.value is None:
            return "skipped"
        if figure.at_most is None and figure.at_least is None:
            return None
        if self.failures:
            return "failed"
        low_enough = figure.at_most is None or figure.value <= figure.at_most
        high_enough = figure.at_least is None or figure.value >= figure.at_least
        return "met" if low_enough and high_enough else "missed"

    @property
    def verdict(self) -> Verdict:
        verdicts = {self.verdict_on(figure) for figure in self.figures}
        if self.failures:
            return "failed"
        if "missed" in verdicts:
            return "missed"
        return "met" if "met" in verdicts and "skipped" not in verdicts else "skipped"

    def as_json(self) -> dict[str, Any]:
        return {
            "scenario": self.scenario,
            "verdict": self.verdict,
            "skipped": self.skipped,
            "failures": self.failures,
            "seconds": round(self.seconds, 1),
            "figures": [{**vars(figure), "verdict": self.verdict_on(figure)} for figure in self.figures],
            "series": [
                {
                    "name": one.name,
                    "count": one.count,
                    "failures": dict(one.failures),
                    "milliseconds": {name: one.percentile(percent) for name, percent in PERCENTILES.items()},
                    "histogram": one.encoded(),
                }
                for one in self.series
            ],
            "curves": self.curves,
            "compared": [vars(one) for one in self.compared],
            "not_compared": self.not_compared,
        }


def ratio(above: float, below: float) -> float:
    """A series is empty, and its percentiles 0, only when failures ended the scenario early."""
    return above / below if below else 0.0


def exit_status(results: list[Result]) -> int:
    verdicts = {result.verdict for result in results}
    return EXIT_FAILED if "failed" in verdicts else EXIT_MISSED if "missed" in verdicts else 0

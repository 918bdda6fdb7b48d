"""Running a scenario with another installed keepline, and comparing its figures with ours."""

import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keepline.loadtest.speed.results import Comparison, Result, ratio
from keepline.ops.server import SERVER
from keepline.schemas.errors import bad_request

# The targets that are stated against release 0.2.0 are for this scenario.
_JUDGED = "load"
_SATURATION, _CPU = "turns a second at saturation / the other's", "the workers' CPU for a turn / the other's"
_CPU_FIGURE = "CPU for each turn: "
_NOT_WORKERS = ("client", SERVER)


def find_command(path: Path) -> Path:
    """`path` is a `keepline` command, or the virtual environment that holds one."""
    for command in (path, path / "bin" / "keepline", path / "keepline"):
        if command.is_file() and os.access(command, os.X_OK):
            return command.absolute()
    raise bad_request(f"--against: {path} is neither a keepline command nor a virtual environment that holds one")


def compare(result: Result, command: Path, options: Sequence[str]) -> None:
    """The other runs its own client, workers and harness, so a scenario that it lacks cannot be compared."""
    arguments = [str(command), "loadtest", "speed", result.scenario, "--json", *options]
    with subprocess.Popen(arguments, env=_environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            printed, said = process.communicate()
        finally:
            # After an interrupt, it still has a stack to remove.
            process.terminate()
    try:
        (theirs,) = json.loads(printed)["scenarios"]
    except (ValueError, KeyError, TypeError):
        last_words = said.decode(errors="replace").strip().rpartition("\n")[2]
        result.not_compared = f"it ended with status {process.returncode}: {last_words}"
        return
    if theirs["failures"] or result.failures:
        result.not_compared = f"a run failed: {(theirs['failures'] or result.failures)[0]}"
        return
    other = dict(_values(theirs))
    result.compared = [
        Comparison(name, unit, value, other[name, unit], ratio(value, other[name, unit]))
        for (name, unit), value in _values(result.as_json())
        if other.get((name, unit))
    ]


def judge(result: Result) -> None:
    """Add the targets that are ratios to the other's figures. Without those figures they are skipped."""
    if result.scenario != _JUDGED:
        return
    why = result.not_compared or "it needs --against"
    if saturation := next((one for one in result.compared if one.name == "saturation"), None):
        result.add(_SATURATION, saturation.ratio, at_least=1.5)
        why = "it reads /proc, which only Linux has"
    else:
        result.skip(_SATURATION, why)
    if cpu := next((one for one in result.compared if one.name == _CPU_FIGURE + "all workers"), None):
        result.add(_CPU, 100 * cpu.ratio, "%", at_most=60)
    else:
        result.skip(_CPU, why)


def _environment() -> dict[str, str]:
    # It must import its own code, not ours.
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def _values(scenario: dict[str, Any]) -> Iterator[tuple[tuple[str, str], float]]:
    for series in scenario["series"]:
        for percentile in ("p50", "p99"):
            yield (f"{series['name']}, {percentile}", "ms"), series["milliseconds"][percentile]
    for figure in scenario["figures"]:
        if figure["value"] is not None:
            yield (figure["name"], figure["unit"]), figure["value"]
    workers = [
        figure["value"]
        for figure in scenario["figures"]
        if figure["name"].startswith(_CPU_FIGURE) and figure["name"].removeprefix(_CPU_FIGURE) not in _NOT_WORKERS
    ]
    if workers:
        yield (_CPU_FIGURE + "all workers", "ms"), sum(workers)

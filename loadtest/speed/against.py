"""Running a scenario with another installed keepline, and comparing its figures with ours."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from keepline.loadtest.speed.results import Comparison, Result, ratio
from keepline.loadtest.speed.run import Runner
from keepline.loadtest.speed.search import EVERY_SEARCH
from keepline.ops.server import SERVER
from keepline.schemas.errors import bad_request

# The scenario for `compare_served`: nearly all its time is the assembler's.
SERVED = "search"
_SEARCH = "the other's time for a search / ours, p50"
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
    _add_ratios(result, theirs)


def compare_served(result: Result, command: Path, runner: Runner) -> None:
    """The other runs its own server and workers, and our harness asks them. So it need not have the scenario."""
    with tempfile.TemporaryDirectory(prefix="keepline-", dir=runner.folder) as folder:
        arguments, log = [str(command), "up", "--port=0", f"--data={folder}/data"], Path(folder, "log")
        with (
            log.open("wb") as said,
            subprocess.Popen(arguments, env=_environment(), stdout=subprocess.PIPE, stderr=said, text=True) as process,
        ):
            try:
                assert process.stdout
                word, _, url = process.stdout.readline().strip().partition(" ")
                theirs = replace(runner, url=url).run(result.scenario) if word == "ready" else None
            finally:
                process.terminate()
        if theirs:
            _add_ratios(result, theirs.as_json())
        else:
            last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
            result.not_compared = f"it did not start: {last_words}"


def _add_ratios(result: Result, theirs: dict[str, Any]) -> None:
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
    why = result.not_compared or "it needs --against"
    if result.scenario == "load":
        _judge_load(result, why)
    elif result.scenario == SERVED:
        if times := next((one for one in result.compared if one.name == f"{EVERY_SEARCH}, p50"), None):
            result.add(_SEARCH, ratio(times.theirs, times.ours), at_least=50)
        else:
            result.skip(_SEARCH, why)


def _judge_load(result: Result, why: str) -> None:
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

"""`keepline loadtest speed`."""

import os
import platform
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keepline.cli import options, output
from keepline.cli.signals import treat_sigterm_as_ctrl_c
from keepline.schemas.errors import bad_request

if TYPE_CHECKING:
    from keepline.loadtest.speed.results import Figure, Result

commands = typer.Typer()

_NAMES = (
    "Any of assemble, since, turn, eviction, load, history, search, bystander, gateway, ingest, replay, memory, "
    "store, erase. Default: all."
)
_URL = "Load this deployment, whose log keeps the events. Default: a stack of its own on loopback."


@commands.command()
def speed(
    scenarios: Annotated[list[str] | None, typer.Argument(help=_NAMES, show_default=False)] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A few seconds each, far below the targets' sizes.")] = False,
    transcripts: Annotated[
        list[Path] | None, typer.Option(help="A transcript or a folder; may be repeated. Default: generated steps.")
    ] = None,
    url: Annotated[str | None, typer.Option(help=_URL, show_default=False)] = None,
    seed: Annotated[int, typer.Option(help="Decides the messages and the arrivals.")] = 1,
    size: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Change one size, as in load_sessions=200.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            exists=True, file_okay=False, writable=True, help="A folder on the disk to test. Default: TMPDIR."
        ),
    ] = None,
    max_seconds: Annotated[int, typer.Option(min=1, max=86_400, help="A scenario fails after this long.")] = 900,
    plots: Annotated[Path | None, typer.Option(help="Write load.png and history.png to this folder.")] = None,
    against: Annotated[
        Path | None, typer.Option(help="Another keepline command, or its virtual environment, to compare with.")
    ] = None,
    encoding: options.Encoding = None,
    as_json: options.AsJson = False,
) -> None:
    """Time keepline beside bare NATS and trim_messages. Exits with 3 if a target is missed, 1 if a call fails."""
    from keepline.loadtest.speed import plots as plotting
    from keepline.loadtest.speed.against import SERVED, compare, compare_served, find_command, judge
    from keepline.loadtest.speed.results import exit_status
    from keepline.loadtest.speed.run import Runner, chosen
    from keepline.loadtest.speed.sizes import QUICK, Sizes, changed
    from keepline.loadtest.speed.workload import Workload

    names, sizes = chosen(scenarios or []), changed(QUICK if quick else Sizes(), size or [])
    if url == "":
        raise bad_request("--url is empty; leave it out for a stack on loopback")
    if against and url:
        raise bad_request("--against compares two stacks on loopback, so it cannot be used with --url")
    other = find_command(against) if against else None
    given: dict[str, Sequence[object]] = {
        "transcripts": transcripts or [],
        "size": size or [],
        "data": [data],
        "encoding": [encoding],
    }
    same_options = [f"--seed={seed}", f"--max-seconds={max_seconds}", *(["--quick"] if quick else [])]
    same_options += (f"--{option}={value}" for option, values in given.items() for value in values if value)
    if plots:
        plotting.prepare(plots)
    workload = Workload.recorded(transcripts, seed, encoding) if transcripts else Workload.generated(seed)
    # The stack's folder and the floor's stream must be removed.
    treat_sigterm_as_ctrl_c()
    runner = Runner(sizes, workload, output.note, url, data, max_seconds)
    results = []
    for name in names:
        results.append(runner.run(name))
        if other:
            output.note(f"{name}: running {other}")
            if name == SERVED:
                compare_served(results[-1], other, runner)
            else:
                compare(results[-1], other, same_options)
        judge(results[-1])
        if not as_json:
            _print(results[-1])
        if plots and (path := plotting.plot(results[-1], plots)):
            output.note(f"{name}: wrote {path}")

    machine = {"cores": os.cpu_count(), "system": platform.platform(), "python": platform.python_version()}
    if as_json:
        output.print_json(
            {
                "machine": machine,
                "workload": {"source": workload.source, "seed": seed},
                "sizes": sizes,
                "standard_sizes": sizes == Sizes(),
                "scenarios": [result.as_json() for result in results],
            }
        )
    else:
        verdicts = Counter(result.verdict for result in results)
        output.say(f"Workload: {workload.source}, seed {seed}. Machine: {machine['cores']} cores, {machine['system']}.")
        output.say(f"Scenarios: {', '.join(f'{count} {verdict}' for verdict, count in verdicts.items())}.")
        if sizes != Sizes():
            output.say("These are not the sizes that the targets are stated for.")
    raise typer.Exit(exit_status(results))


def _print(result: "Result") -> None:
    from keepline.loadtest.speed.results import PERCENTILES

    why = f", because {result.skipped}" if result.skipped else f" ({result.seconds:.0f} s)"
    output.say(f"\n{result.scenario}: {result.verdict}{why}")
    if result.series:
        rows = [
            [one.name, one.count, one.failures.total(), *(_rounded(one.percentile(at)) for at in PERCENTILES.values())]
            for one in result.series
        ]
        output.print_table(["milliseconds", "calls", "failed", *PERCENTILES], rows)
    if result.figures:
        figures = sorted(result.figures, key=lambda figure: figure.name.startswith("CPU"))
        output.print_table(
            ["figure", "value", "", "target", "verdict"],
            [[one.name, *_measured(one), result.verdict_on(one)] for one in figures],
        )
    if result.compared:
        output.print_table(
            ["against the other keepline", "this", "other", "", "this / other"],
            [
                [one.name, _rounded(one.ours), _rounded(one.theirs), one.unit, _rounded(one.ratio)]
                for one in result.compared
            ],
        )
    if result.not_compared:
        output.say(f"not compared, because {result.not_compared}")
    for failure in result.failures:
        output.say(f"failed: {failure}")
    output.say("")


def _measured(figure: "Figure") -> list[object]:
    if figure.value is None:
        return [None, None, figure.skipped]
    bounds = (("at most", figure.at_most), ("at least", figure.at_least))
    return [_rounded(figure.value), figure.unit, ", ".join(f"{word} {at:g}" for word, at in bounds if at is not None)]


def _rounded(value: float) -> float:
    return round(value) if value >= 100 else float(f"{value:.3g}") if isinstance(value, float) else value

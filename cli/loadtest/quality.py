"""`keepline loadtest quality`."""

from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from keepline.cli import options, output
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.workers.settings import load_settings

commands = typer.Typer()


class Half(StrEnum):
    TUNE = "tune"
    REPORT = "report"
    ALL = "all"


@commands.command()
def quality(
    paths: Annotated[list[Path], typer.Argument(help="Transcripts, or folders of them.")],
    budget: Annotated[list[int] | None, typer.Option(min=1, help="May be repeated. Default: 32000.")] = None,
    half: Annotated[Half, typer.Option(help="The transcripts for tuning, those for reporting, or all.")] = Half.ALL,
    project: Annotated[
        list[str] | None,
        typer.Option(help="Also score apart the transcripts with this text in their path. May be repeated."),
    ] = None,
    misses: Annotated[
        Path | None, typer.Option(help="Write what keepline's prompts lacked here, as JSON lines.", show_default=False)
    ] = None,
    ablations: Annotated[
        bool, typer.Option("--ablations", help="Also without labels, without the work log, and without reminders.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(help="Write a plot to this image file.", show_default=False)] = None,
    encoding: options.Encoding = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Score keepline's prompts and five other rules against what recorded agents did next."""
    from keepline.loadtest.quality import report
    from keepline.loadtest.quality.baselines import BASELINES
    from keepline.loadtest.quality.loading import load_histories
    from keepline.loadtest.quality.run import score
    from keepline.pipeline.scoring.keepline_policy import Contender
    from keepline.pipeline.scoring.prepared import PreparedHistory

    if plot and not find_spec("matplotlib"):
        raise KeeplineError("unavailable", "--plot needs matplotlib: install it, or keepline's extra `plot`")
    settings = load_settings(config)
    histories, notes = load_histories(paths, encoding)
    for note in notes:
        output.note(f"note: {note}")
    if not histories:
        raise bad_request("there is no transcript in the paths given")
    histories = [history for history in histories if half in (Half.ALL, history.half)]
    if not histories:
        raise bad_request(f"every transcript in the paths given is in the other half: leave out --half {half}")
    for name in project or []:
        if not any(name in history.name for history in histories):
            raise bad_request(f"--project: no transcript has {quoted(name)} in its path")
    contender = Contender(settings.policy, settings.rules())
    policies = {**BASELINES, **contender.variants(ablations)}
    with output.progress_bar() as bar:
        prepared = [PreparedHistory(history) for history in bar.track(histories, description="reading")]
        tables = [
            score(bar.track(prepared, description=f"budget {one:,}"), one, policies, misses=misses is not None)
            for one in budget or [32_000]
        ]
    rows = [row for table in tables for row in table]
    tables += [[row.of_project(name) for row in table] for name in project or [] for table in tables]
    default_share = contender.default_share(histories)
    if as_json:
        output.print_json(
            {
                "rows": report.as_json([row for table in tables for row in table]),
                "labelled_by_default_rule": default_share,
            }
        )
    else:
        for table in tables:
            output.console().print(report.table(table))
        if default_share is not None:
            output.say(f"Results that only the default rule labelled: {default_share:.1%}")
    if misses:
        report.write_misses([row for row in rows if row.policy == "keepline"], misses)
    if plot:
        report.plot(rows, plot)

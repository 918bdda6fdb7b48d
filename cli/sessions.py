"""`keepline sessions`."""

import json
import sys
import time
from fnmatch import fnmatchcase
from typing import Annotated, Any

import msgspec
import typer

from keepline.cli import options, output
from keepline.cli.connect import reached, with_streams
from keepline.cli.session_table import print_for_a_pipe, print_for_a_terminal
from keepline.dashboard import figures
from keepline.ops.sessions import list_fleet
from keepline.pipeline.prices import Prices
from keepline.pipeline.queries.fleet import Order, Row, ordered, total
from keepline.pipeline.queries.passed import PassedRow
from keepline.schemas.durations import read_duration
from keepline.schemas.errors import quoted
from keepline.schemas.headers import time_text

commands = typer.Typer()

# With two lines for each, the newest would scroll out of a terminal.
_NEWEST_SHOWN = 15
_PASSED_SHOWN = 3


def _filter(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


@commands.command()
def sessions(
    agent: Annotated[str | None, typer.Argument(help="Only this agent's.", show_default=False)] = None,
    sort: Annotated[
        Order | None,
        typer.Option(
            help="Names go from A to Z; the rest from the largest or newest. "
            f"Default: name, but a terminal shows the newest {_NEWEST_SHOWN}.",
            show_default=False,
        ),
    ] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Sort the other way.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many.", show_default=False)] = None,
    match: Annotated[str | None, _filter("Only those whose AGENT/SESSION matches, as 'worker-*/*'.", "PATTERN")] = None,
    active_within: Annotated[str | None, _filter("Only those active this recently, as 15m.", "AGE")] = None,
    idle_for: Annotated[str | None, _filter("Only those not active for this long, as 30d.", "AGE")] = None,
    min_cost: Annotated[float | None, _filter("Only those that cost at least this much.", "DOLLARS")] = None,
    url: options.Url = None,
    data: options.Data = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """List the sessions, with their title, last activity, size, cache hits and cost. What is unknown shows as ?."""
    now = time.time()
    since, until = (age and 1000 * (now - read_duration(age)) for age in (active_within, idle_for))
    with reached(url, data, config) as settings:
        fleet = with_streams(settings, lambda streams: list_fleet(streams, Prices(settings.prices), agent))
    rows = fleet.rows
    if match is not None:
        rows = [row for row in rows if fnmatchcase(f"{row.agent}/{row.session}", match)]
    if since:
        rows = [row for row in rows if row.last_active and row.last_active >= since]
    if until:
        rows = [row for row in rows if row.last_active and row.last_active < until]
    if min_cost is not None:
        rows = [row for row in rows if row.cost is not None and row.cost >= min_cost]
    is_for_a_person = sys.stdout.isatty() and not as_json
    is_cut = is_for_a_person and not (sort or limit) and len(rows) > _NEWEST_SHOWN
    order = sort or ("last_active" if is_for_a_person else "name")
    shown = ordered(rows, order, reverse)[: _NEWEST_SHOWN if is_cut else limit]
    if as_json:
        # A session a line: indenting 100,000 of them would take longer than finding them.
        print("[" + ",\n ".join(json.dumps(_as_json(row)) for row in shown) + "]")
    elif shown:
        (print_for_a_terminal if is_for_a_person else print_for_a_pipe)(shown)
        if is_cut:
            output.note(f"\nThese are {len(shown)} of {len(rows):,} sessions; --limit {len(rows)} shows them all.")
        _print_total(rows)
    else:
        output.note("no sessions")
    _print_passed(fleet.passed)
    for problem in fleet.problems:
        output.note(f"note: {problem}")


def _as_json(row: Row) -> dict[str, Any]:
    fields = msgspec.structs.asdict(row)
    del fields["sessions"], fields["whole_tokens"]
    for name in ("last_active", "last_stored"):
        fields[name] = fields[name] and time_text(fields[name])
    for name in ("usage", "parent"):
        fields[name] = fields[name] and msgspec.structs.asdict(fields[name])
    return fields


def _print_passed(passed: list[PassedRow]) -> None:
    for row in passed[:_PASSED_SHOWN]:
        whose = f"{figures.counted(row.requests, 'request')} of {quoted(row.agent)}"
        output.note(f"note: {whose} passed through with no budget, the last {figures.ago(row.last_ms)}: {row.why}")
    if others := sum(row.requests for row in passed[_PASSED_SHOWN:]):
        output.note(f"note: {others:,} more passed through; the dashboard lists them")


def _print_total(rows: list[Row]) -> None:
    whole = total(rows)
    if whole.cost is not None and len(rows) > 1:
        output.note(f"\n{len(rows):,} sessions cost {figures.dollars(whole.cost)}.")
    if whole.unpriced_steps:
        output.note(f"note: costs leave out {whole.unpriced_steps:,} steps with no usage, or no price for their model")

"""`keepline weigh`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from keepline.cli import options, output
from keepline.cli.connect import reached
from keepline.cli.recorded import ask_as_recorded
from keepline.ops.recorded import USUAL_BUDGET, Given, weigh_at
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.inspection import Weighed, Weight
from keepline.schemas.subjects import Scope
from keepline.schemas.vocabulary import Format
from keepline.workers.settings import load_settings

commands = typer.Typer()

_ROWS = 15
_BAR_CHARS = 30
_SECTION_TITLES = {"index": "work log, open files"}


@commands.command()
def weigh(
    source: Annotated[
        str,
        typer.Argument(
            metavar="file|agent",
            help="A request body, a transcript, a tool list, a folder of tools, or - for standard input; or an agent.",
        ),
    ],
    session: Annotated[str | None, typer.Argument(help="The agent's session.", show_default=False)] = None,
    budget: options.RecordedBudget = None,
    format: Annotated[
        Format | None,
        typer.Option(
            "--format", help="The provider's format. Default: the file's, or as recorded.", show_default=False
        ),
    ] = None,
    model: options.RecordedModel = None,
    at: options.At = None,
    recall: options.RecordedRecall = None,
    everything: Annotated[bool, typer.Option("--all", help=f"Every row, not only the heaviest {_ROWS}.")] = False,
    encoding: options.Encoding = None,
    url: options.Url = None,
    data: options.Data = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Show where a prompt's tokens go: by section, tool, MCP server, skill and fact."""
    kept = None
    if session is not None:
        scope, given = Scope.named(source, session), Given(budget, format, model, recall, at)
        with reached(url, data, config, scope) as settings:
            request, weight = ask_as_recorded(settings, scope, given, weigh_at, USUAL_BUDGET)
        budget = request.budget
    elif at is not None:
        raise bad_request("--at is for a session, not a file")
    elif source != "-" and not Path(source).exists():
        raise KeeplineError("not_found", f"{source}: no such file. To weigh a session, give AGENT and SESSION")
    else:
        budget, recall = budget or USUAL_BUDGET, recall is not False
        weight, kept = _weigh_file(source, encoding, budget, format, model, recall, config)
    if as_json:
        compared = {"budget": budget, "tokens": kept.tokens, "sections": kept.sections} if kept else None
        output.print_json(msgspec.structs.asdict(weight) | ({"with_keepline": compared} if session is None else {}))
        return
    if session is not None:
        output.say(f"The prompt at ref {weight.head}, for a budget of {budget:,}\n")
    _print_sections(weight, kept, budget)
    _print_details(weight, None if everything else _ROWS)
    for warning in weight.warnings:
        output.note(f"warning: {warning}")


def _weigh_file(
    source: str,
    encoding: str | None,
    budget: int,
    format: Format | None,
    model: str | None,
    recall: bool,
    config: Path | None,
) -> tuple[Weight, Weight | None]:
    from keepline.pipeline.transcripts import saved as files
    from keepline.pipeline.transcripts import weigh_file

    saved = files.read_saved(None if source == "-" else Path(source), encoding)
    for note in saved.notes:
        output.note(f"note: {note}")
    session = weigh_file.session_of(saved, load_settings(config).policy)
    format, model = format or saved.format, model or saved.model
    weight = weigh_file.as_it_stands(session, format, model)
    try:
        return weight, weigh_file.with_keepline(session, budget, format, model, recall)
    except KeeplineError as error:
        if error.code != "budget_too_small":
            raise
        output.note(f"note: {error.message}")
        return weight, None


def _print_sections(weight: Weight, kept: Weight | None, budget: int) -> None:
    rows: list[list[object]] = []
    for name, tokens in weight.sections.items():
        if tokens or (kept and kept.sections[name]):
            fraction = tokens / max(weight.tokens, 1)
            compared = [kept.sections[name]] if kept else []
            bar = f"{fraction:4.0%} " + "#" * round(fraction * _BAR_CHARS)
            rows.append([_SECTION_TITLES.get(name, name), tokens, *compared, bar])
    rows.append(["total", weight.tokens, *([kept.tokens] if kept else []), ""])
    output.print_table(["section", "tokens", *([f"with keepline at {budget:,}"] if kept else []), ""], rows)


def _print_details(weight: Weight, most: int | None) -> None:
    if len(weight.system) > 1:
        _print_rows(["system text", "tokens"], [(row.name, row.tokens) for row in weight.system], most)
    servers = [(s.name, s.tools, s.sent, s.tokens, s.full_tokens, s.calls, s.saving) for s in weight.servers]
    _print_rows(["MCP server", "tools", "sent", "tokens", "whole", "calls", "deferring saves"], servers, most)
    tools = [(t.name, t.standing, t.tokens, t.full_tokens, t.calls, t.saving) for t in weight.tools]
    _print_rows(["tool", "is", "tokens", "whole", "calls", "deferring saves"], tools, most)
    _print_rows(["skill", "is", "tokens", "whole", "deferring saves"], _rows(weight.skills), most)
    _print_rows(["fact", "is", "tokens", "whole", "deferring saves"], _rows(weight.facts), most)
    duplicates = [(f"{each.kind}s", each.same, ", ".join(each.names)) for each in weight.duplicates]
    _print_rows(["duplicates", "same", "names"], duplicates, most)
    idle = [tool for tool in weight.tools if tool.saving and not tool.calls]
    if idle and len(idle) < len(weight.tools):
        saving = sum(tool.saving for tool in idle)
        output.say(f"\nSent but never called: {len(idle):,} of the tools. Deferring them saves {saving:,} tokens.")


def _rows(weighed: list[Weighed]) -> list[tuple[object, ...]]:
    return [(row.name, row.standing, row.tokens, row.full_tokens, row.saving) for row in weighed]


def _print_rows(columns: list[str], rows: Sequence[Sequence[object]], most: int | None) -> None:
    if not rows:
        return
    output.say("")
    output.print_table(columns, rows[:most])
    if most and len(rows) > most:
        output.say(f" and {len(rows) - most:,} more; --all lists them")

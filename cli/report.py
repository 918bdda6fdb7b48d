"""`keepline report`."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from keepline.bus.transport import Transport
from keepline.cli import options, output
from keepline.cli.connect import reached
from keepline.cli.recorded import ask_as_recorded
from keepline.ops.recorded import USUAL_BUDGET, Given, explain_pages, timeline_pages, weigh_at
from keepline.schemas.errors import bad_request
from keepline.schemas.requests import AssembleRequest
from keepline.schemas.subjects import Scope, unescape

commands = typer.Typer()


@commands.command()
def report(
    agent: options.Agent,
    session: options.SessionName,
    out: Annotated[
        Path, typer.Option("--output", "-o", allow_dash=True, help="The file to write, or - for standard output.")
    ] = Path("keepline-report.html"),
    budget: options.RecordedBudget = None,
    format: options.RecordedFormat = None,
    model: options.RecordedModel = None,
    at: options.At = None,
    recall: options.RecordedRecall = None,
    url: options.Url = None,
    data: options.Data = None,
    config: options.Config = None,
) -> None:
    """Write one HTML page: a treemap of the prompt, its size over time, and every item's labels."""
    scope, given = Scope.named(agent, session), Given(budget, format, model, recall, at)
    with reached(url, data, config, scope) as settings:
        _, html = ask_as_recorded(settings, scope, given, report_page, USUAL_BUDGET)
    write_report(html, out)


def write_report(html: str, path: Path) -> None:
    if str(path) == "-":
        output.print_exact(html)
        return
    try:
        path.write_text(html, encoding="utf-8")
    except OSError as error:
        raise bad_request(f"{path} cannot be written: {error.strerror}") from None
    output.say(f"Wrote {path}")


async def report_page(transport: Transport, scope: Scope, request: AssembleRequest) -> str:
    from keepline.dashboard.gather import Gathered
    from keepline.dashboard.report import page

    weight = await weigh_at(transport, scope, request)
    # The session may grow meanwhile.
    request = replace(request, at=weight.head)
    gathered = Gathered(int(weight.head))
    async for found in explain_pages(transport, scope, request):
        gathered.add_items(found.items)
    async for sizes in timeline_pages(transport, scope, request):
        gathered.add_moments(sizes.moments)
    return page(unescape(scope.agent), unescape(scope.session), request, weight, gathered)

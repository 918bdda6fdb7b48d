"""`keepline report`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from keepline.cli import options, output
from keepline.cli.connect import with_transport
from keepline.client.transport import Transport
from keepline.schemas import weights, wire
from keepline.schemas.errors import bad_request
from keepline.schemas.subjects import Scope, unescape
from keepline.workers.settings import load_settings

commands = typer.Typer()


@commands.command()
def report(
    agent: options.Agent,
    session: options.SessionName,
    out: Annotated[
        Path, typer.Option("--output", "-o", allow_dash=True, help="The file to write, or - for standard output.")
    ] = Path("keepline-report.html"),
    budget: options.Budget = 128_000,
    format: options.ProviderFormat = "openai-chat",
    model: options.Model = None,
    at: options.At = None,
    recall: options.Recall = True,
    url: options.Url = None,
    config: options.Config = None,
) -> None:
    """Write one HTML page: a treemap of the prompt, its size over time, and every item's labels."""
    request = wire.AssembleRequest(budget=budget, format=format, model=model, at=at, recall=recall)
    settings, scope = load_settings(config, url=url), Scope.named(agent, session)
    with_transport(settings, lambda transport: write_report(transport, scope, request, out))


async def write_report(transport: Transport, scope: Scope, request: wire.AssembleRequest, path: Path) -> None:
    html = await _report_page(transport, scope, request)
    if str(path) == "-":
        output.print_exact(html)
        return
    try:
        path.write_text(html, encoding="utf-8")
    except OSError as error:
        raise bad_request(f"{path} cannot be written: {error.strerror}") from None
    output.say(f"Wrote {path}")


async def _report_page(transport: Transport, scope: Scope, request: wire.AssembleRequest) -> str:
    from keepline.pipeline.report.gather import Gathered
    from keepline.pipeline.report.page import page

    asked = msgspec.structs.asdict(request)
    weight = await transport.ask(scope, "weigh", weights.WeighRequest(**asked), weights.Weight)
    # The session may grow meanwhile.
    asked["at"] = weight.head
    gathered = Gathered(int(weight.head))
    cursor: str | None = "1"
    while cursor:
        found = await transport.ask(scope, "explain", wire.ExplainRequest(**asked, cursor=cursor), wire.Explanation)
        gathered.add_items(found.items)
        cursor = found.next
    cursor = "1"
    while cursor:
        sizes = await transport.ask(
            scope, "timeline", weights.TimelineRequest(**asked, cursor=cursor), weights.Timeline
        )
        gathered.add_moments(sizes.moments)
        cursor = sizes.next
    return page(unescape(scope.agent), unescape(scope.session), request, weight, gathered)

"""`keepline loadtest startup`."""

from pathlib import Path
from typing import Annotated

import typer

from keepline.cli import options, output
from keepline.schemas.errors import bad_request

commands = typer.Typer()


@commands.command()
def startup(
    tools: Annotated[Path, typer.Argument(help="A tool list, or a folder of tools.")],
    queries: Annotated[
        Path | None,
        typer.Option(help="Queries with the right tool for each, or transcripts that hold them.", show_default=False),
    ] = None,
    among: Annotated[
        Path | None, typer.Option(help="The tools that the queries search. Default: TOOLS.", show_default=False)
    ] = None,
    budget: options.Budget = 128_000,
    encoding: options.Encoding = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure the first prompt's size and the search for tools. Exits with 1 if a target is missed."""
    from keepline.loadtest import startup as measure
    from keepline.pipeline.transcripts.saved import read_tool_list
    from keepline.workers.settings import load_settings

    if among and not queries:
        raise bad_request("--among needs --queries")
    policy, listed = load_settings(config).policy, read_tool_list(tools, encoding)
    figures = [*measure.first_prompt(listed, budget, policy), measure.reachable(listed, budget, policy)]
    if queries:
        searched = read_tool_list(among or tools, encoding)
        figures += measure.search_quality(searched, measure.read_queries(queries, encoding), policy)
    else:
        output.note("note: the search is not measured without --queries")
    if as_json:
        output.print_json([figure._asdict() for figure in figures])
    else:
        verdicts = {True: "met", False: "MISSED", None: ""}
        rows = [
            (f.measure, f.amount, f.of, f"{f.amount / max(f.of, 1):.1%}", f.target, verdicts[f.met]) for f in figures
        ]
        output.print_table(["measure", "amount", "of", "percent", "target", ""], rows)
    if any(figure.met is False for figure in figures):
        raise typer.Exit(1)

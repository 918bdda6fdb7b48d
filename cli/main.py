"""The `keepline` command."""

import sys
from typing import Annotated

import typer

from keepline.cli import demo, importing, inspect, loadtest, mcp, operate, output, report, run, status, weigh
from keepline.schemas.errors import KeeplineError
from keepline.schemas.version import installed_version

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for module in (demo, run, importing, inspect, weigh, report, status, operate, mcp, loadtest):
    app.add_typer(module.commands)


def _print_version(asked: bool) -> None:
    if asked:
        output.say(f"keepline {installed_version()}")
        raise typer.Exit


@app.callback()
def keepline(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Budgeted prompts for LLM agents, with nothing lost."""


def main() -> None:
    try:
        app(prog_name="keepline")
    except KeeplineError as error:
        output.note(f"keepline: {error}")
        sys.exit(1)

"""The `keepline` command."""

import os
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
        try:
            app(prog_name="keepline")
        finally:
            _flush()
    except KeeplineError as error:
        output.note(f"keepline: {error}")
        sys.exit(1)
    except BrokenPipeError:
        sys.exit(1)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        output.note(f"keepline: {place}{error.strerror or error}")
        sys.exit(1)


def _flush() -> None:
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        # Python would try again at exit, and print its own complaint.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise

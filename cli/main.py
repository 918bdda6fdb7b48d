"""The `keepline` command."""

import os
import sys
from typing import Annotated

import typer

from keepline.cli import (
    backup,
    dashboard,
    erase,
    explain,
    export,
    forget,
    gateway,
    importing,
    inspect,
    launch,
    loadtest,
    mcp,
    output,
    replay,
    report,
    reshard,
    restore,
    run,
    savings,
    sessions,
    status,
    verify,
    weigh,
)
from keepline.cli.demo import command as demo
from keepline.schemas.errors import KeeplineError
from keepline.schemas.version import installed_version

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_FOR_OPERATORS = (status, replay, verify, backup, restore, reshard, export, forget, erase)
for module in (
    demo,
    launch,
    gateway,
    run,
    importing,
    savings,
    inspect,
    weigh,
    report,
    dashboard,
    explain,
    sessions,
    *_FOR_OPERATORS,
    mcp,
    loadtest,
):
    for command in module.commands.registered_commands:
        # The list of commands would otherwise cut each description off at the end of its first line.
        command.short_help = command.callback and command.callback.__doc__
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
    output.buffer_stdout()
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

"""`keepline report`."""

import typer

commands = typer.Typer()

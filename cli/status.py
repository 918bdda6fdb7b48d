"""`keepline status`."""

import typer

commands = typer.Typer()

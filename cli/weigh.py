"""`keepline weigh`."""

import typer

commands = typer.Typer()

"""`keepline loadtest startup`."""

import typer

commands = typer.Typer()

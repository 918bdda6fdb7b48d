"""`keepline loadtest quality`."""

import typer

commands = typer.Typer()

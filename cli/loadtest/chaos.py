"""`keepline loadtest chaos`."""

import typer

commands = typer.Typer()

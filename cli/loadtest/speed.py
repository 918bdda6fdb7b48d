"""`keepline loadtest`: the speed scenarios."""

import typer

commands = typer.Typer()

"""`keepline mcp`."""

import typer

commands = typer.Typer()

"""`keepline loadtest`."""

import typer

from keepline.cli.loadtest import chaos, quality, speed, startup

commands = typer.Typer(name="loadtest", no_args_is_help=True, help="Measure quality, speed and recovery.")
for module in (quality, startup, speed, chaos):
    commands.add_typer(module.commands)

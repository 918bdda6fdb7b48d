"""`keepline loadtest`."""

import typer

from keepline.cli.loadtest import chaos, chats, quality, speed, startup

_EXAMPLES = """To see that it works, in about a minute: keepline loadtest speed --quick

To check every speed target, on a quiet machine: keepline loadtest speed

To score prompts on your own transcripts: keepline loadtest quality FOLDER"""

commands = typer.Typer(
    name="loadtest", no_args_is_help=True, help="Measure quality, speed and recovery.", epilog=_EXAMPLES
)
for module in (speed, quality, chats, startup, chaos):
    commands.add_typer(module.commands)

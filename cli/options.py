"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from keepline.schemas.limits import MAX_BUDGET
from keepline.schemas.vocabulary import Format

Agent = Annotated[str, typer.Argument(help="The agent's name.")]
SessionName = Annotated[str, typer.Argument(help="The session's name.")]
Url = Annotated[
    str | None,
    typer.Option(help="The NATS server. Default: KEEPLINE_URL, or nats://127.0.0.1:4222.", show_default=False),
]
Config = Annotated[Path | None, typer.Option(help="A settings file. Default: KEEPLINE_CONFIG.", show_default=False)]
StoreFolder = Annotated[Path | None, typer.Option("--store", help="The store's folder.", show_default=False)]
Shard = Annotated[int | None, typer.Option(help="The shard, in a sharded deployment.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
Budget = Annotated[int, typer.Option(min=1, max=MAX_BUDGET, help="The most tokens that the prompt may have.")]
ProviderFormat = Annotated[Format, typer.Option("--format", help="The provider's format.")]
Model = Annotated[str | None, typer.Option(help="The model that the prompt is for.", show_default=False)]
At = Annotated[str | None, typer.Option(help="A ref: the prompt as it stood just after it.", show_default=False)]
Recall = Annotated[bool, typer.Option(help="Declare keepline's own tools in the prompt.")]

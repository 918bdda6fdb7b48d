"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from keepline.schemas.limits import MAX_BUDGET
from keepline.schemas.vocabulary import Format

Agent = Annotated[str, typer.Argument(help="The agent's name.")]
Space = Annotated[
    str | None,
    typer.Option(help="A space, whose sessions recall each other; . is this repository.", show_default=False),
]
SessionName = Annotated[str, typer.Argument(help="The session's name.")]
Url = Annotated[
    str | None,
    typer.Option(help="The NATS server. Default: KEEPLINE_URL, or nats://127.0.0.1:4222.", show_default=False),
]
Data = Annotated[
    Path | None,
    typer.Option(
        help="A data folder, in place of a server. Default, with no keepline on port 4222: ~/.local/share/keepline.",
        show_default=False,
    ),
]
Config = Annotated[Path | None, typer.Option(help="A settings file. Default: KEEPLINE_CONFIG.", show_default=False)]
StoreFolder = Annotated[Path | None, typer.Option("--store", help="The store's folder.", show_default=False)]
Shard = Annotated[int | None, typer.Option(help="The shard, in a sharded deployment.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
Budget = Annotated[int, typer.Option(min=1, max=MAX_BUDGET, help="The most tokens that the prompt may have.")]
At = Annotated[
    str | None,
    typer.Option(help="A ref, for the prompt just after it; or step:7, for the one it answered.", show_default=False),
]
RecordedBudget = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=MAX_BUDGET,
        help="The most tokens that the prompt may have. Default: as recorded.",
        show_default=False,
    ),
]
RecordedFormat = Annotated[
    Format | None, typer.Option("--format", help="The provider's format. Default: as recorded.", show_default=False)
]
RecordedModel = Annotated[
    str | None, typer.Option(help="The model that the prompt is for. Default: as recorded.", show_default=False)
]
RecordedRecall = Annotated[
    bool | None,
    typer.Option(help="Declare keepline's own tools in the prompt. Default: as recorded.", show_default=False),
]
Encoding = Annotated[
    str | None, typer.Option(help="For files that are not UTF-8, -16 or -32, as in cp1252.", show_default=False)
]

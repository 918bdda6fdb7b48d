"""`keepline loadtest chats`."""

from pathlib import Path
from typing import Annotated

import typer

from keepline.cli import options, output
from keepline.schemas.errors import bad_request
from keepline.workers.settings import load_settings

commands = typer.Typer()


@commands.command()
def chats(
    paths: Annotated[list[Path], typer.Argument(help="RealMemBench's dialogue files, or folders of them.")],
    budget: Annotated[
        list[int] | None, typer.Option(min=1, help="May be repeated. Default: 8000 and 32000.", show_default=False)
    ] = None,
    encoding: options.Encoding = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Score the search and the prompts of long chats against what marked questions need."""
    from msgspec.structs import replace

    from keepline.loadtest.quality.baselines import SlidingWindow
    from keepline.loadtest.quality.chats import read_chat
    from keepline.loadtest.quality.recall import FIGURES, Recall, score_prompts, score_search, score_space_search
    from keepline.pipeline.scoring.keepline_policy import Contender

    settings = load_settings(config)
    files = [file for path in paths for file in (sorted(path.glob("*.json")) if path.is_dir() else [path])]
    read = [read_chat(file, encoding) for file in files]
    if not any(message.conversations for chat in read for message in chat):
        raise bad_request("no chat in the paths given has a question that is marked with what it needs")
    rules = settings.rules()
    contender = Contender(settings.policy, rules)
    policies = {
        "sliding window": SlidingWindow,
        "keepline, no reminders": contender.with_policy(replace(settings.policy, reminders=False)),
        "keepline": contender.with_policy(settings.policy),
    }
    rows = [Recall("search, first ten hits"), Recall("search over a space, first ten hits")]
    with output.progress_bar() as bar:
        for chat in bar.track(read, description="search"):
            score_search(chat, rows[0], settings.policy, rules)
            score_space_search(chat, rows[1], settings.policy, rules)
        for one in budget or [8000, 32_000]:
            for name, make in bar.track(policies.items(), description=f"budget {one:,}"):
                rows.append(Recall(f"{name} at {one:,}"))
                for chat in read:
                    score_prompts(chat, rows[-1], make(one), one)
    if as_json:
        output.print_json({"rows": [{"name": row.name, **row.figures(), "counts": dict(row.counts)} for row in rows]})
        return
    columns = [name.replace("_", " ") for name in FIGURES]
    cells = [(row.name, *(_shown(*figure) for figure in row.figures().items())) for row in rows]
    output.print_columns(["", *columns], cells, right=tuple(columns))


def _shown(name: str, value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if name.endswith("tokens") else f"{value:.1%}"

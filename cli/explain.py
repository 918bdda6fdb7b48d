"""`keepline explain`."""

import textwrap
from collections.abc import Iterator
from functools import partial
from typing import Annotated

import typer
from msgspec.structs import replace

from keepline.bus.transport import Transport
from keepline.cli import options, output
from keepline.cli.connect import reached
from keepline.cli.recorded import ask_as_recorded
from keepline.ops.recorded import Given, explain_pages
from keepline.schemas.inspection import Explanation, LostText, Placement
from keepline.schemas.requests import AssembleRequest
from keepline.schemas.subjects import Scope

commands = typer.Typer()

# A narrower terminal would break the table's rows.
_TABLE_WIDTH = 200
_INDENT = " " * 7


@commands.command()
def explain(
    agent: options.Agent,
    session: options.SessionName,
    budget: options.RecordedBudget = None,
    format: options.RecordedFormat = None,
    model: options.RecordedModel = None,
    at: options.At = None,
    recall: options.RecordedRecall = None,
    ref: Annotated[
        str | None, typer.Option(help="Only the items at this ref, range or step.", show_default=False)
    ] = None,
    file: Annotated[
        str | None,
        typer.Option(help="Only this file: what the prompt has of it, and what took the rest.", show_default=False),
    ] = None,
    eviction: Annotated[
        int | None, typer.Option(min=1, help="Only what the eviction at this ref took.", show_default=False)
    ] = None,
    url: options.Url = None,
    data: options.Data = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Show each item's level in the prompt, its tokens, its labels and the reason."""
    given = Given(budget, format, model, recall, at)
    ask = partial(whole_explanation, ref=ref, file=file, eviction=eviction)
    scope = Scope.named(agent, session)
    with reached(url, data, config, scope) as settings:
        request, found = ask_as_recorded(settings, scope, given, ask)
    if as_json:
        output.print_json(found)
        return
    if (width := output.console().width) < _TABLE_WIDTH:
        output.say("\n".join(line for row in found.items for line in _lines(row, width)))
    else:
        _print_table(found.items)
    for line in _findings(found):
        output.say(textwrap.fill(line, width, subsequent_indent=_INDENT, break_long_words=False))
    last = f"last eviction at ref {found.evicted_at}" if found.evicted_at else "no eviction"
    output.say(f"\nhistory {found.history_tokens:,} tokens; prompt {found.tokens:,}; budget {request.budget:,}; {last}")
    if found.seen and found.seen.match in ("as it came", "differs"):
        output.say(textwrap.fill(f"step {found.seen.step}: {found.seen.why}", width, subsequent_indent=_INDENT))
    if found.index_tokens:
        output.say(f"the work log and the open files take {found.index_tokens:,} of the prompt's tokens")
    for one in found.reminders:
        refs = f"ref{'s' * (len(one.refs) > 1)} {', '.join(one.refs)}"
        line = f"a reminder of {one.tokens:,} tokens after ref {one.after} quotes from {refs}: {one.why}"
        output.say(textwrap.fill(line, width, subsequent_indent=_INDENT))


async def whole_explanation(
    transport: Transport, scope: Scope, request: AssembleRequest, **only: object
) -> Explanation:
    pages = [page async for page in explain_pages(transport, scope, request, **only)]
    return replace(pages[-1], items=[item for page in pages for item in page.items])


def _findings(found: Explanation) -> Iterator[str]:
    """What is said of the file or the eviction that was asked about."""
    if story := found.file:
        yield f"{story.path}: {story.verdict}"
        for loss in story.losses:
            yield f"the eviction at ref {loss.eviction}, before step {loss.before_step}, took {_lost(loss)}"
        yield from story.limits
        if story.namesakes:
            yield f"other files of that name: {', '.join(story.namesakes)}"
    if eviction := found.eviction:
        freed = sum(row.freed_tokens for row in found.items)
        yield f"the eviction at ref {eviction.ref}, before step {eviction.before_step}, freed {freed:,} tokens"
        yield from (f"{loss.path or f'ref {loss.ref}'}: it took {_lost(loss)}" for loss in eviction.texts)


def _lost(loss: LostText) -> str:
    what = f"{loss.lines:,} line{'s' * (loss.lines != 1)}" if loss.path else "its text"
    return f"{what} from {' and '.join(loss.was_in)}: {loss.why}"


def _print_table(items: list[Placement]) -> None:
    columns = ["ref", "kind", "level", "tokens", "in prompt", "content", "why", "labels"]
    rows = [
        (
            row.ref,
            row.kind,
            row.level,
            f"{row.tokens:,}",
            f"{row.shown_tokens:,}",
            row.preview[:48],
            _why(row),
            _labels(row),
        )
        for row in items
    ]
    output.print_columns(columns, rows, right=("tokens", "in prompt"))


def _lines(row: Placement, width: int) -> Iterator[str]:
    first = f"{row.ref:<6} {row.kind}, {row.level}: {row.tokens:,} tokens, {row.shown_tokens:,} in the prompt"
    for line in (first, _INDENT + "; ".join(filter(None, (_why(row), _labels(row))))):
        yield line if len(line) <= width else textwrap.fill(line, width, subsequent_indent=_INDENT)
    if row.preview:
        yield f"{_INDENT}| {' '.join(row.preview.split())}"[:width]


def _why(row: Placement) -> str:
    return f"{row.why} (eviction at ref {row.left_at}, before step {row.left_before_step})" if row.left_at else row.why


def _labels(row: Placement) -> str:
    labels = " ".join(label for label in (row.origin, row.half_life, row.idempotency) if label)
    return f"{labels} ({' '.join(row.reasons)})" if row.reasons else labels

"""Commands that look inside a session."""

import base64
import textwrap
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from keepline.cli import options, output
from keepline.cli.connect import ask, with_streams, with_transport
from keepline.client.transport import Transport
from keepline.schemas import wire
from keepline.schemas.limits import MAX_PAGE_TOKENS, MAX_SEARCH_HITS
from keepline.schemas.subjects import Scope, unescape
from keepline.workers.listing import list_sessions
from keepline.workers.settings import load_settings

commands = typer.Typer()

# In fewer columns, the table of `explain` breaks its words.
_TABLE_WIDTH = 150


@commands.command()
def context(
    agent: options.Agent,
    session: options.SessionName,
    budget: options.Budget,
    format: options.ProviderFormat = "openai-chat",
    model: options.Model = None,
    at: options.At = None,
    recall: options.Recall = True,
    url: options.Url = None,
    config: options.Config = None,
) -> None:
    """Print a session's prompt: the assemble reply, as JSON."""
    request = wire.AssembleRequest(budget=budget, format=format, model=model, at=at, recall=recall)
    output.print_json(ask(load_settings(config, url=url), agent, session, "assemble", request, dict[str, Any]))


@commands.command()
def expand(
    agent: options.Agent,
    session: options.SessionName,
    ref: Annotated[str, typer.Argument(help='"12", "12.2", "12-80" or "head".')],
    raw: Annotated[bool, typer.Option("--raw", help="Print the bytes that were published.")] = False,
    url: options.Url = None,
    config: options.Config = None,
) -> None:
    """Print an item's whole text, or a listing of a range."""
    scope = Scope.named(agent, session)

    async def work(transport: Transport) -> None:
        fixed = (await transport.ask(scope, "state", wire.StateRequest(), wire.State)).head if ref == "head" else ref
        request = wire.ExpandRequest(ref=fixed, raw=raw, max_tokens=MAX_PAGE_TOKENS)
        while True:
            page = await transport.ask(scope, "expand", request, wire.Page)
            output.print_exact(base64.b64decode(page.text) if raw else page.text)
            if page.next is None:
                return
            request = replace(request, cursor=page.next)

    with_transport(load_settings(config, url=url), work)


@commands.command()
def search(
    agent: options.Agent,
    session: options.SessionName,
    query: Annotated[str, typer.Argument(help="Words, or an exact string.")],
    limit: Annotated[int, typer.Option(min=1, max=MAX_SEARCH_HITS, help="The most hits.")] = 10,
    url: options.Url = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Find text anywhere in a session."""
    scope = Scope.named(agent, session)

    async def work(transport: Transport) -> list[wire.Hit]:
        hits: list[wire.Hit] = []
        request = wire.SearchRequest(query=query, limit=limit)
        while True:
            reply = await transport.ask(scope, "search", request, wire.SearchReply)
            hits += reply.hits
            if reply.next is None or len(hits) >= limit:
                return hits[:limit]
            request = replace(request, cursor=reply.next)

    hits = with_transport(load_settings(config, url=url), work)
    if as_json:
        output.print_json({"hits": hits})
    elif hits:
        output.print_table(["ref", "snippet"], [(hit.ref, hit.snippet) for hit in hits])
    else:
        output.note("no match")


@commands.command()
def explain(
    agent: options.Agent,
    session: options.SessionName,
    budget: options.Budget,
    format: options.ProviderFormat = "openai-chat",
    model: options.Model = None,
    at: options.At = None,
    recall: options.Recall = True,
    url: options.Url = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Show each item's level in the prompt, its tokens, its labels and the reason."""
    request = wire.ExplainRequest(budget=budget, format=format, model=model, at=at, recall=recall)
    found = with_transport(
        load_settings(config, url=url),
        lambda transport: whole_explanation(transport, Scope.named(agent, session), request),
    )
    if as_json:
        output.print_json(found)
        return
    if (width := output.console().width) < _TABLE_WIDTH:
        _explain_in_lines(found.items, width)
    else:
        _explain_in_a_table(found.items)
    output.say(
        f"\nhistory {found.history_tokens:,} tokens; prompt {found.tokens:,}, of which the index "
        f"{found.index_tokens:,}; {found.evictions:,} evictions"
    )


def _explain_in_a_table(items: list[wire.Placement]) -> None:
    rows = [
        (
            *(row.ref, row.kind, row.level, row.tokens, row.shown_tokens),
            *(_labels(row), " ".join(row.reasons), row.why, row.preview[:60]),
        )
        for row in items
    ]
    output.print_table(["ref", "kind", "level", "tokens", "in prompt", "labels", "rules", "why", "content"], rows)


def _explain_in_lines(items: list[wire.Placement], width: int) -> None:
    indent = " " * 7
    for row in items:
        first = f"{row.ref:<6} {row.kind}, {row.level}: {row.tokens:,} tokens, {row.shown_tokens:,} in the prompt"
        labels = f"{_labels(row)} ({' '.join(row.reasons)})" if row.reasons else _labels(row)
        output.say(textwrap.fill(first, width, subsequent_indent=indent))
        why = f"{row.why}; {labels}" if labels else row.why
        output.say(textwrap.fill(why, width, initial_indent=indent, subsequent_indent=indent))
        if row.preview:
            output.say(f"{indent}| {' '.join(row.preview.split())}"[:width])


def _labels(row: wire.Placement) -> str:
    return " ".join(label for label in (row.origin, row.half_life, row.idempotency) if label)


async def whole_explanation(transport: Transport, scope: Scope, request: wire.ExplainRequest) -> wire.Explanation:
    if request.at is None:
        head = (await transport.ask(scope, "state", wire.StateRequest(), wire.State)).head
        request = replace(request, at=head)
    whole = page = await transport.ask(scope, "explain", request, wire.Explanation)
    while page.next is not None:
        page = await transport.ask(scope, "explain", replace(request, cursor=page.next), wire.Explanation)
        whole.items.extend(page.items)
    return replace(whole, next=None)


@commands.command()
def sessions(
    agent: Annotated[str | None, typer.Argument(help="Only this agent's.", show_default=False)] = None,
    url: options.Url = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """List the sessions in the log."""
    pattern = Scope(Scope.named(agent, "_").agent if agent is not None else "*", "*")
    found = with_streams(load_settings(config, url=url), lambda streams: list_sessions(streams, pattern))
    rows = [(unescape(scope.agent), unescape(scope.session), count) for scope, count in sorted(found.items())]
    if as_json:
        output.print_json([{"agent": name, "session": session, "messages": count} for name, session, count in rows])
    elif rows:
        output.print_table(["agent", "session", "messages"], rows)
    else:
        output.note("no sessions")

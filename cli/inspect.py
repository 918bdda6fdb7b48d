"""Commands that look inside a session."""

import base64
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from keepline.cli import options, output
from keepline.cli.connect import ask, with_streams, with_transport
from keepline.client.transport import Transport
from keepline.schemas import wire
from keepline.schemas.limits import MAX_PAGE_TOKENS
from keepline.schemas.subjects import Scope, unescape
from keepline.workers.listing import list_sessions
from keepline.workers.settings import load_settings

commands = typer.Typer()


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
    limit: Annotated[int, typer.Option(help="The most hits.")] = 10,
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
    rows = [
        (
            *(row.ref, row.kind, row.level, row.tokens, row.shown_tokens),
            " ".join(label for label in (row.origin, row.half_life, row.idempotency) if label),
            *(" ".join(row.reasons), row.why, row.preview[:60]),
        )
        for row in found.items
    ]
    output.print_table(["ref", "kind", "level", "tokens", "in prompt", "labels", "rules", "why", "content"], rows)
    output.say(
        f"\nhistory {found.history_tokens:,} tokens; prompt {found.tokens:,}, of which the index "
        f"{found.index_tokens:,}; {found.evictions:,} evictions"
    )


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
    else:
        output.print_table(["agent", "session", "messages"], rows)

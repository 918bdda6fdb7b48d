"""Commands that look inside a session."""

import base64
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from keepline.bus.transport import Transport
from keepline.cli import options, output
from keepline.cli.connect import with_transport
from keepline.cli.recorded import ask_as_recorded
from keepline.client.recall import about
from keepline.ops.recorded import Given
from keepline.schemas import requests
from keepline.schemas.limits import MAX_PAGE_TOKENS, MAX_SEARCH_HITS
from keepline.schemas.subjects import Scope
from keepline.workers.settings import load_settings

commands = typer.Typer()


@commands.command()
def context(
    agent: options.Agent,
    session: options.SessionName,
    budget: options.RecordedBudget = None,
    format: options.RecordedFormat = None,
    model: options.RecordedModel = None,
    at: options.At = None,
    recall: options.RecordedRecall = None,
    url: options.Url = None,
    config: options.Config = None,
) -> None:
    """Print a session's prompt: the assemble reply, as JSON."""

    async def assemble(transport: Transport, scope: Scope, request: requests.AssembleRequest) -> dict[str, Any]:
        return await transport.ask(scope, "assemble", request, dict[str, Any])

    given = Given(budget, format, model, recall, at)
    _, reply = ask_as_recorded(load_settings(config, url=url), Scope.named(agent, session), given, assemble)
    output.print_json(reply)


@commands.command()
def expand(
    agent: options.Agent,
    session: options.SessionName,
    ref: Annotated[str, typer.Argument(help='"12", "12.2", "12-80", "step:7" or "head".')],
    raw: Annotated[bool, typer.Option("--raw", help="Print the bytes that were published.")] = False,
    plain: Annotated[bool, typer.Option("--plain", help="Leave out terminal escapes, and undo those of JSON.")] = False,
    every_item: Annotated[bool, typer.Option("--all", help="List every item of a long range.")] = False,
    url: options.Url = None,
    config: options.Config = None,
) -> None:
    """Print an item's whole text, a listing of a short range, or an outline of a long one."""
    scope = Scope.named(agent, session)

    async def work(transport: Transport) -> None:
        fixed = (
            (await transport.ask(scope, "state", requests.StateRequest(), requests.State)).head
            if ref == "head"
            else ref
        )
        request = requests.ExpandRequest(
            ref=fixed, raw=raw, max_tokens=MAX_PAGE_TOKENS, plain=plain, outline=not every_item, all_branches=True
        )
        while True:
            page = await transport.ask(scope, "expand", request, requests.Page)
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
    """Find text anywhere in a session, best match first."""
    scope = Scope.named(agent, session)

    async def work(transport: Transport) -> list[requests.Hit]:
        hits: list[requests.Hit] = []
        request = requests.SearchRequest(query=query, limit=limit, all_branches=True)
        while True:
            reply = await transport.ask(scope, "search", request, requests.SearchReply)
            hits += reply.hits
            if reply.next is None or len(hits) >= limit:
                return hits[:limit]
            request = replace(request, cursor=reply.next)

    hits = with_transport(load_settings(config, url=url), work)
    if as_json:
        output.print_json({"hits": hits})
    elif hits:
        output.print_table(["ref", "from", "snippet"], [(hit.ref, about(hit), hit.snippet) for hit in hits])
    else:
        output.note("no match")

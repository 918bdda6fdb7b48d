"""Commands that look inside a session."""

import base64
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from keepline.bus.transport import Transport
from keepline.cli import options, output
from keepline.cli.connect import reached, with_transport
from keepline.cli.recorded import ask_as_recorded
from keepline.client.recall import about
from keepline.client.spaces import search_space
from keepline.ops.recorded import Given
from keepline.ops.repository import LOCAL_AGENT, space_named
from keepline.schemas import requests
from keepline.schemas.limits import MAX_PAGE_TOKENS, MAX_SEARCH_HITS
from keepline.schemas.subjects import Scope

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
    data: options.Data = None,
    config: options.Config = None,
) -> None:
    """Print a session's prompt: the assemble reply, as JSON."""

    async def assemble(transport: Transport, scope: Scope, request: requests.AssembleRequest) -> dict[str, Any]:
        return await transport.ask(scope, "assemble", request, dict[str, Any])

    scope, given = Scope.named(agent, session), Given(budget, format, model, recall, at)
    with reached(url, data, config, scope) as settings:
        _, reply = ask_as_recorded(settings, scope, given, assemble)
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
    data: options.Data = None,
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
            output.print_exact(base64.b64decode(page.text) if raw else page.text, is_last=page.next is None)
            if page.next is None:
                return
            request = replace(request, cursor=page.next)

    with reached(url, data, config, scope) as settings:
        with_transport(settings, work)


@commands.command()
def search(
    agent: Annotated[str, typer.Argument(help=f"The agent's name. With --space, the default is {LOCAL_AGENT}.")],
    session: Annotated[str | None, typer.Argument(help="The session's name. Leave it out with --space.")] = None,
    query: Annotated[str | None, typer.Argument(help="Words, or an exact string.")] = None,
    space: options.Space = None,
    limit: Annotated[int, typer.Option(min=1, max=MAX_SEARCH_HITS, help="The most hits.")] = 10,
    url: options.Url = None,
    data: options.Data = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Find text anywhere in a session or a space, best match first."""
    *names, words = (one for one in (agent, session, query) if one is not None)
    if len(names) not in ((2,) if space is None else (0, 1)):
        raise typer.BadParameter(
            "give AGENT SESSION QUERY, or --space NAME [AGENT] QUERY; quote a QUERY of several words"
        )
    if space is None:
        scope = Scope.named(*names)
        with reached(url, data, config, scope) as settings:
            reply = with_transport(settings, lambda transport: _search(transport, scope, words, limit))
    else:
        name = space_named(space)
        with reached(url, data, config) as settings:
            owner = names[0] if names else settings.gateway.agent or LOCAL_AGENT
            reply = with_transport(settings, lambda transport: search_space(transport, owner, name, words, limit))
    if as_json:
        output.print_json({"hits": reply.hits, "warnings": reply.warnings})
    elif not reply.hits:
        output.note("no match")
    elif any(hit.session is not None for hit in reply.hits):
        # These three are what `keepline expand` takes.
        rows = [(*_place_of(hit, names), about(hit), hit.snippet) for hit in reply.hits]
        output.print_table(["agent", "session", "ref", "from", "snippet"], rows)
    else:
        output.print_table(["ref", "from", "snippet"], [(hit.ref, about(hit), hit.snippet) for hit in reply.hits])
    for warning in reply.warnings:
        output.note(f"note: {warning}")


async def _search(transport: Transport, scope: Scope, query: str, limit: int) -> requests.SearchReply:
    request = requests.SearchRequest(query=query, limit=limit, all_branches=True)
    found = reply = await transport.ask(scope, "search", request, requests.SearchReply)
    while reply.next is not None and len(found.hits) < limit:
        reply = await transport.ask(scope, "search", replace(request, cursor=reply.next), requests.SearchReply)
        found.hits.extend(reply.hits[: limit - len(found.hits)])
    return found


def _place_of(hit: requests.Hit, own: list[str]) -> tuple[str | None, ...]:
    return (*own, hit.ref) if hit.session is None else (hit.agent, hit.session, hit.ref.partition(":")[2])

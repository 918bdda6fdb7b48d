"""What a session's page shows of one prompt, a function for each tab."""

from typing import Any

from msgspec.structs import asdict

from keepline.bus.transport import Transport
from keepline.dashboard.address import SessionQuery
from keepline.dashboard.prompt_text import blocks_of
from keepline.dashboard.treemap import treemap
from keepline.ops.recorded import weigh_at
from keepline.schemas import requests
from keepline.schemas.inspection import ExplainRequest, Explanation
from keepline.schemas.requests import AssembleRequest

_BLOCKS_A_PAGE = 300
_ITEMS_A_PAGE = 300
_EXPANDED_TOKENS = 8000
_HITS = 25


async def panel(transport: Transport, query: SessionQuery, request: AssembleRequest) -> dict[str, Any]:
    if query.tab == "search":
        return await _search(transport, query)
    if query.tab == "eviction":
        return await _eviction(transport, query, request)
    if query.tab == "weight":
        weight = await weigh_at(transport, query.scope, request)
        return {"weight": weight, "treemap": treemap(weight)}
    reply = await transport.ask(query.scope, "assemble", request, requests.AssembleReply)
    return {"reply": reply} | _paged(blocks_of(reply.request or {}, request.format), query.page, _BLOCKS_A_PAGE)


async def _eviction(transport: Transport, query: SessionQuery, request: AssembleRequest) -> dict[str, Any]:
    asked = ExplainRequest(**asdict(request), last_eviction=True)
    found = await transport.ask(query.scope, "explain", asked, Explanation)
    taken = found.items
    return {
        "found": found,
        "freed": sum(max(item.tokens - item.shown_tokens, 0) for item in taken),
    } | _paged(taken, query.page, _ITEMS_A_PAGE)


async def _search(transport: Transport, query: SessionQuery) -> dict[str, Any]:
    cursor, expanded, found = query.cursor or None, None, None
    if query.ref:
        reading = requests.ExpandRequest(
            ref=query.ref.strip(), cursor=cursor, max_tokens=_EXPANDED_TOKENS, plain=True, all_branches=True
        )
        expanded = await transport.ask(query.scope, "expand", reading, requests.Page)
    elif query.q:
        searching = requests.SearchRequest(query=query.q, limit=_HITS, cursor=cursor, all_branches=True)
        found = await transport.ask(query.scope, "search", searching, requests.SearchReply)
    return {"expanded": expanded, "found": found}


def _paged(rows: list[Any], page: int, size: int) -> dict[str, Any]:
    pages = max(-(-len(rows) // size), 1)
    page = min(page, pages)
    return {"rows": rows[(page - 1) * size : page * size], "count": len(rows), "page": page, "pages": pages}

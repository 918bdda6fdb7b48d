"""What a session's page shows of one prompt, a function for each tab."""

from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from keepline.bus.transport import Transport
from keepline.dashboard.address import SessionQuery
from keepline.dashboard.linking import Linker, style_of_expanded
from keepline.dashboard.prompt_text import blocks_of
from keepline.dashboard.treemap import treemap
from keepline.ops.recorded import weigh_at
from keepline.pipeline.session.quoting import LONGEST_LISTED
from keepline.schemas import requests
from keepline.schemas.errors import KeeplineError
from keepline.schemas.inspection import ExplainRequest, Explanation, Placement
from keepline.schemas.refs import parse_other, parse_ref, parse_steps
from keepline.schemas.requests import AssembleRequest

ROWS_A_PAGE = 300
_EXPANDED_TOKENS = 8000
_HITS = 25


class Panel(NamedTuple):
    transport: Transport
    query: SessionQuery
    request: AssembleRequest
    # The newest ref in the prompt, and in the session.
    prompt_at: int
    head: int

    async def values(self) -> dict[str, Any]:
        query = self.query
        if query.tab == "search":
            show = self._file if query.file else self._item if query.ref else self._search
        else:
            show = {"prompt": self._prompt, "eviction": self._eviction, "weight": self._weight}[query.tab]
        return {"linker": Linker(), "prompt_at": self.prompt_at} | await show()

    async def _explain(self, **only: Any) -> Explanation:
        asked = ExplainRequest(**asdict(self.request) | only)
        return await self.transport.ask(self.query.scope, "explain", asked, Explanation)

    async def _prompt(self) -> dict[str, Any]:
        reply = await self.transport.ask(self.query.scope, "assemble", self.request, requests.AssembleReply)
        found = await self._explain(refs=[])
        blocks = blocks_of(reply.request or {}, self.request.format, found.reminders)
        return {"reply": reply, "found": found, "linker": Linker(found.paths)} | paged(blocks, self.query.page)

    async def _weight(self) -> dict[str, Any]:
        weight = await weigh_at(self.transport, self.query.scope, self.request)
        return {"weight": weight, "treemap": treemap(weight), "found": await self._explain(refs=[])}

    async def _eviction(self) -> dict[str, Any]:
        position = self.query.eviction
        try:
            found, is_in_step = await self._explain(eviction=position, last_eviction=not position), True
        except KeeplineError as error:
            if error.code != "not_found" or not position:
                raise
            # The timeline is of the history as it is now, which may be longer than the step's, or edited since.
            found, is_in_step = await self._explain(eviction=position, at=self.head), False
        later = found.eviction and found.eviction.next
        if found.eviction and not later and is_in_step and self.prompt_at < self.head:
            # The history as it is now lacks this eviction if the step was left behind.
            with suppress(KeeplineError):
                now = (await self._explain(eviction=int(found.eviction.ref), at=self.head)).eviction
                later = now and now.next
        freed = sum(item.freed_tokens for item in found.items)
        values = {"found": found, "is_in_step": is_in_step, "freed": freed, "linker": _linker_of(found.items)}
        return values | {"later": later} | paged(found.items, self.query.page)

    async def _file(self) -> dict[str, Any]:
        return {"found": await self._explain(file=self.query.file)}

    async def _item(self) -> dict[str, Any]:
        ref = self.query.ref.strip()
        ref = str(self.head) if ref == "head" else ref
        reading = requests.ExpandRequest(
            ref=ref, cursor=self.query.cursor or None, max_tokens=_EXPANDED_TOKENS, plain=True, all_branches=True
        )
        expanded = await self.transport.ask(self.query.scope, "expand", reading, requests.Page)
        values: dict[str, Any] = dict.fromkeys(("found", "error", "first"))
        values |= {"expanded": expanded, "style": style_of_expanded(ref)}
        if parse_other(ref):
            return values | {"is_later": False}
        asked = ref
        if not parse_steps(ref):
            wanted = parse_ref(ref, self.head)
            values |= {"first": wanted.first}
            if wanted.last - wanted.first >= LONGEST_LISTED:
                return values | {"is_later": wanted.first > self.prompt_at}
            if wanted.first <= self.prompt_at < wanted.last:
                asked = str(wanted._replace(last=self.prompt_at))
        try:
            found = await self._explain(ref=asked)
        except KeeplineError as error:
            # `expand` has found it, so only this prompt lacks it.
            return values | {"is_later": error.code == "not_found", "error": error}
        standing = standing_of(found.items)
        return values | {"is_later": False, "found": found, "standing": standing, "linker": _linker_of(found.items)}

    async def _search(self) -> dict[str, Any]:
        if not self.query.q:
            return {"found": None}
        asked = requests.SearchRequest(query=self.query.q, limit=_HITS, all_branches=True)
        asked = replace(asked, cursor=self.query.cursor or None)
        found = await self.transport.ask(self.query.scope, "search", asked, requests.SearchReply)
        own = [hit.ref for hit in found.hits if hit.session is None]
        earlier = [ref for ref in own if parse_ref(ref, self.head).first <= self.prompt_at]
        standings: dict[str, str] = dict.fromkeys(own, "later")
        try:
            rows, error = (await self._explain(refs=earlier)).items, None
        except KeeplineError as failure:
            rows, error = [], failure
        for ref in earlier:
            parts = [row for row in rows if ref in (row.ref, row.ref.partition(".")[0])]
            standings[ref] = standing_of(parts) if parts else ""
        return {"found": found, "standings": standings, "error": error, "linker": _linker_of(rows)}


def standing_of(parts: list[Placement]) -> str:
    """How much of some parts a prompt has: whole, partly, pointer or none."""
    if all(part.level == "full" for part in parts):
        return "whole"
    if any(part.level in ("full", "excerpt") or part.quoted_in for part in parts):
        return "partly"
    return "pointer" if any(part.level == "pointer" for part in parts) else "none"


def _linker_of(rows: list[Placement]) -> Linker:
    return Linker(path for row in rows for path in row.files)


def paged(rows: list[Any], page: int) -> dict[str, Any]:
    pages = max(-(-len(rows) // ROWS_A_PAGE), 1)
    page = min(page, pages)
    shown = rows[(page - 1) * ROWS_A_PAGE : page * ROWS_A_PAGE]
    return {"rows": shown, "count": len(rows), "page": page, "pages": pages}

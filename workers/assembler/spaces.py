"""What a space adds to a session's requests: a brief before its prompts, and other sessions to search and expand.

A brief is checked before each prompt, and not when its sources change. So no prompt quotes what was retracted, erased
or forgotten before the request, on whichever shard that was.
"""

from contextlib import suppress

import anyio.to_thread
import msgspec
from msgspec.structs import replace

from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.spaces import brief_checks, hits
from keepline.pipeline.spaces.brief import compose
from keepline.pipeline.store.spaces import StoredSpaces, handle_of
from keepline.schemas import jsontext, spaces
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.refs import parse_other
from keepline.schemas.requests import AssembleRequest, ExpandRequest, Request, SearchReply, SearchRequest
from keepline.schemas.subjects import Scope
from keepline.workers.assembler.answering import Answerer
from keepline.workers.assembler.followers import with_warning
from keepline.workers.assembler.read_your_writes import WriteBarrier
from keepline.workers.assembler.space_shards import SpaceShards

_MOST_CONFLICTS = 8


class SpaceRequests:
    def __init__(self, shards: SpaceShards, store: StoredSpaces, barrier: WriteBarrier, answerer: Answerer) -> None:
        self._shards, self._store, self._barrier, self._answerer = shards, store, barrier, answerer

    async def answer(self, scope: Scope, ledger: Ledger | None, request: Request) -> bytes:
        """The reply to any request."""
        space = ledger.space if ledger else ""
        # Only the gateway sends an earlier prompt to a provider. Anybody else is to see it as it was.
        if type(request) is AssembleRequest and ledger and space and (request.at is None or request.blocks):
            ledger, warning = await self._briefed(ledger)
            reply = await self._answerer.answer(scope, ledger, request)
            return with_warning(reply, warning) if warning else reply
        if isinstance(request, SearchRequest) and request.space is not None:
            return jsontext.dumps(await self._search(scope.agent, request.space, None, request))
        # A cursor goes on in the session's own older events.
        if isinstance(request, SearchRequest) and space and request.cursor is None:
            return jsontext.dumps(await self._search(scope.agent, space, ledger, request))
        if isinstance(request, ExpandRequest) and (other := parse_other(str(request.ref))):
            return await self._expand(scope.agent, space, *other, request)
        return await self._answerer.answer(scope, ledger, request)

    async def _briefed(self, ledger: Ledger) -> tuple[Ledger | None, str]:
        """The session once it has the brief that it should have, and a warning if that could not be made sure."""
        scope, now = ledger.scope, ledger
        for _ in range(_MOST_CONFLICTS):
            new, warning = await self._new_brief(now)
            if new is None:
                return now, warning
            try:
                seq = await self._shards.publish(now, new)
            except KeeplineError as error:
                if error.code != "conflict":
                    raise
                if (latest := await self._barrier.ledger(scope, None)) is None or not latest.space:
                    return latest, ""
                now = latest
                continue
            # The model may well search next.
            with suppress(KeeplineError):
                self._shards.start(self._shards.ask(scope.agent, spaces.IndexSpace(space=now.space), dict))
            return await self._barrier.ledger(scope, seq), warning
        raise KeeplineError("behind", "other writers keep changing the session, so it cannot be given its brief")

    async def _new_brief(self, ledger: Ledger) -> tuple[spaces.Brief | None, str]:
        brief, must_go = brief_checks.brief_in_force(ledger, self._store.log(ledger)), False
        if brief is not None:
            if not brief.sources:
                return None, ""
            asked = spaces.CheckSources(space=ledger.space, sources=brief.sources)
            checked, failures = await self._shards.ask(ledger.agent, asked, spaces.Checked)
            holds, must_go = brief_checks.verdict_on(brief, checked)
            if holds:
                return None, ""
            if failures:
                return None, f"the brief may quote what has since been taken back: {failures[0]}"
        gather = spaces.GatherPast(space=ledger.space, own=handle_of(ledger.scope))
        pasts, failures = await self._shards.ask(ledger.agent, gather, spaces.Past)
        if failures:
            # Part of a space could give a rule without the words that lifted it.
            empty = brief and brief_checks.successor(ledger, spaces.Brief(is_due=True), must_go)
            return empty, f"the prompt has no brief yet: {failures[0]}"
        return brief_checks.successor(ledger, await anyio.to_thread.run_sync(compose, pasts), must_go), ""

    async def _search(self, agent: str, space: str, own: Ledger | None, request: SearchRequest) -> SearchReply:
        handle, shards = handle_of(own.scope) if own else "", self._shards
        counting = spaces.CountWords(
            space=space, query=request.query, own=handle, at=request.at, all_branches=request.all_branches
        )
        finding = spaces.FindHits(**msgspec.structs.asdict(counting), limit=request.limit)
        found, failures = list[spaces.FoundHits](), list[str]()
        if await shards.others():
            counts, failures = await shards.ask(agent, counting, spaces.WordCounts, own)
            finding = replace(finding, counts=hits.summed(counts) if counts else None)
        if spaces.STILL_READING not in failures:
            found, failures = await shards.ask(agent, finding, spaces.FoundHits, own)
        warnings = [f"not all of the space was searched: {why}" for why in dict.fromkeys(failures)]
        if own and not any(one.has_own for one in found):
            alone = await self._answerer.answer(own.scope, own, request)
            return replace(msgspec.json.decode(alone, type=SearchReply), warnings=warnings)
        if not own and not failures and not any(one.sessions for one in found):
            raise KeeplineError("not_found", f"the space {quoted(space)} has no sessions that this agent may read")
        best, writes = hits.merged(found, finding), list[spaces.Write]()
        # `import` ends with a search from outside, so that the recaps too are ready for the first brief.
        if (paths := sorted({path for one in best for path in one.files})) or not own:
            lists, failures = await shards.ask(agent, spaces.FindWrites(space=space, paths=paths), list[spaces.Write])
            writes = [write for listed in lists for write in listed]
            warnings += [f"files may have been written since: {why}" for why in failures[:1]]
        following = next((one.next for one in found if one.has_own), None)
        return SearchReply([hits.with_later_writes(one, writes, handle) for one in best], following, warnings)

    async def _expand(self, agent: str, space: str, handle: str, ref: str, request: ExpandRequest) -> bytes:
        if request.raw:
            raise bad_request("raw reads only the session's own events")
        if space:
            asked = spaces.ReadOther(
                space=space, handle=handle, ref=ref, cursor=request.cursor, max_tokens=request.max_tokens
            )
            pages, failures = await self._shards.ask(agent, asked, spaces.OtherPage)
            if page := next((one.page for one in pages if one.page), None):
                return jsontext.dumps(page)
            if failures:
                raise KeeplineError("behind", failures[0])
        raise KeeplineError("not_found", f"ref {quoted(request.ref)} is of no session that this one may read")

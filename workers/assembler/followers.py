"""Bringing a follower its parent's rules.

That happens just before each of the follower's prompts, and not when the rule is published. So a prompt has every rule
that the parent had before the request, on whichever shard the parent is, and a finished follower costs nothing.
"""

from collections.abc import Awaitable, Callable

import msgspec

from keepline.bus.transport import Transport
from keepline.pipeline.queries import team_rules
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.shares import Teams, check_one_team
from keepline.schemas import jsontext
from keepline.schemas.bodies import MAX_FOLLOW_DEPTH
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.requests import AssembleRequest, Request, State, StateRequest
from keepline.schemas.subjects import Scope, unescape
from keepline.workers.jetstream.streams import Streams

# A prompt waits this long for a parent whose shard is down, and then goes without.
_PATIENCE_SECONDS = 3.0


class Followers:
    def __init__(
        self,
        streams: Streams,
        teams: Teams,
        ledger_after: Callable[[Scope, int | None], Awaitable[Ledger | None]],
        answer: Callable[[Scope, Ledger | None, Request], Awaitable[bytes]],
    ) -> None:
        self._transport = Transport(streams.connection, _PATIENCE_SECONDS)
        self._teams = teams
        self._ledger_after = ledger_after
        self._answer = answer

    async def answer(self, scope: Scope, ledger: Ledger | None, request: Request) -> bytes:
        """The reply to any request, after the delivery of the rules that it should reflect."""
        is_prompt = type(request) is AssembleRequest and request.at is None
        asking = request.rules_for if isinstance(request, StateRequest) else None
        if not (ledger and ledger.follows and (is_prompt or asking is not None)):
            return await self._answer(scope, ledger, request)
        try:
            # Not the request's `after`: its caller does not know of earlier deliveries.
            ledger = await self._catch_up(scope, asking or [])
        except KeeplineError as error:
            # This is how `follow` learns that the teams do not allow it.
            if asking == [] and error.code == "forbidden":
                raise
            reply = await self._answer(scope, ledger, request)
            return with_warning(reply, f"{team_rules.MAY_BE_MISSING}: {error}") if is_prompt else reply
        return await self._answer(scope, ledger, request)

    async def _catch_up(self, scope: Scope, asking: list[str]) -> Ledger | None:
        """`asking` holds the followers on whose behalf this is done, which ends a circle."""
        ledger = await self._ledger_after(scope, None)
        own = msgspec.json.decode(await self._answer(scope, ledger, StateRequest(rules_for=[])), type=State)
        source = team_rules.source_of(scope)
        if ledger is None or own.follows is None or source in asking:
            return ledger
        if len(asking) >= MAX_FOLLOW_DEPTH:
            raise bad_request(f"rules pass through at most {MAX_FOLLOW_DEPTH} followers")
        parent = Scope.named(own.follows.agent or "", own.follows.session)
        check_one_team(self._teams, unescape(scope.agent), unescape(parent.agent))
        parents = await self._transport.ask(parent, "state", StateRequest(rules_for=[*asking, source]), State)
        offer = team_rules.ParentRules.of(ledger, own.follows, parent, parents)
        # A parent that has expired or been forgotten has taken nothing back, and its followers still need their rules.
        gone = team_rules.taken_back(ledger, own.rules, offer) if parents.head != "0" else []
        kept, seq = [rule for rule in own.rules if rule not in gone], 0
        due = team_rules.deliveries(ledger, kept, offer)
        for body, headers in [*map(team_rules.retraction, gone), *due]:
            seq = await self._transport.publish(scope, body, headers)
        return await self._ledger_after(scope, seq) if seq else ledger


def with_warning(reply: bytes, warning: str) -> bytes:
    fields = msgspec.json.decode(reply, type=dict[str, msgspec.Raw])
    warnings = jsontext.loads_trusted(bytes(fields.get("warnings", b"[]")))
    return msgspec.json.encode(fields | {"warnings": [*warnings, warning]})

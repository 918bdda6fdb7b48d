"""Taking erased values and secrets out of what reaches a provider without going through a session."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from cachetools import LRUCache

from keepline.client import redact_secrets
from keepline.gateway.formats.wire import Json
from keepline.gateway.sessions import Sessions
from keepline.schemas import jsontext
from keepline.schemas.bodies import Erased
from keepline.schemas.erasure import without_erased
from keepline.schemas.errors import KeeplineError
from keepline.schemas.event_texts import redact_event

# The fields of a request that hold its conversation. Others may hold credentials that the provider needs.
_CONVERSATION = ("system", "instructions", "messages", "input")
# Such a request is served while keepline is down, with what the gateway last knew to be erased.
_PATIENCE_SECONDS = 5.0
_LISTS_REMEMBERED = 4096


class Censor:
    def __init__(self, sessions: Callable[[], Awaitable[Sessions]], redacts: bool) -> None:
        self._sessions, self._redacts = sessions, redacts
        self._last_known: LRUCache[tuple[str, str], list[Erased]] = LRUCache(_LISTS_REMEMBERED)

    def note(self, agent: str, session: str, erased: list[Erased]) -> None:
        """What a turn has learned, for a later request that may not be able to ask."""
        for key in {(agent, session), (agent, "")} if erased else ():
            known = self._last_known.get(key, [])
            self._last_known[key] = [*known, *(one for one in erased if one not in known)]

    async def request(self, agent: str, session: str, body: Json, may_ask: bool = True) -> Json:
        """`body` itself if there is nothing to take out. With no `session`, what any of the agent's has erased goes."""
        if may_ask:
            with anyio.move_on_after(_PATIENCE_SECONDS), suppress(KeeplineError):
                self._last_known[agent, session] = await (await self._sessions()).erased(agent, session)
        erased = self._last_known.get((agent, session), [])
        if not erased and not self._redacts:
            return body
        before = jsontext.dumps({name: body[name] for name in _CONVERSATION if name in body})
        after = without_erased(redact_event(before, redact_secrets) if self._redacts else before, erased)
        return body if after == before else body | jsontext.loads_trusted(after)

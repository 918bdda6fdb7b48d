"""Taking erased values and secrets out of a request, which is made of the host's own copies."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio
from cachetools import LRUCache

from keepline.client import redact_secrets
from keepline.gateway.hosts import Caller
from keepline.gateway.sessions import SessionPool
from keepline.pipeline.formats.neutral import Json
from keepline.schemas import jsontext
from keepline.schemas.bodies import Erased
from keepline.schemas.erasure import without_erased
from keepline.schemas.errors import KeeplineError
from keepline.schemas.event_texts import redact_event

# Only these are redacted, since other fields may hold credentials that the provider needs.
_CONVERSATION = ("system", "instructions", "messages", "input", "prompt", "prediction")
# Such a request is served while keepline is down, with what the gateway last knew to be erased.
PATIENCE_SECONDS = 5.0
_LISTS_REMEMBERED = 4096


class Censor:
    def __init__(self, sessions: Callable[[], Awaitable[SessionPool]], redacts: bool) -> None:
        self._sessions, self._redacts = sessions, redacts
        self._last_known: LRUCache[tuple[str, str], list[Erased]] = LRUCache(_LISTS_REMEMBERED)

    def note(self, agent: str, session: str, erased: list[Erased]) -> None:
        """What a turn has learned, for a later request that may not be able to ask."""
        if not erased:
            return
        for key in {(agent, session), (agent, "")}:
            known = self._last_known.get(key, [])
            self._last_known[key] = [*known, *(one for one in erased if one not in known)]

    async def cleaner(self, agent: str, caller: Caller, may_ask: bool = True) -> Callable[[Json], Json] | None:
        """None if there is nothing to take out of the caller's requests.

        With no session, what any of the agent's has erased goes. A subagent's requests lose what its parent's do.
        """
        sessions = {caller.session, caller.parent or caller.session}
        if may_ask:
            with anyio.move_on_after(PATIENCE_SECONDS), suppress(KeeplineError):
                for session in sessions:
                    self._last_known[agent, session] = await (await self._sessions()).erased(agent, session)
        erased = [one for session in sessions for one in self._last_known.get((agent, session), [])]
        return partial(self.cleaned, erased) if erased or self._redacts else None

    def cleaned(self, erased: list[Erased], body: Json) -> Json:
        """`body` itself if it has nothing to take out."""
        given = body
        if self._redacts:
            conversation = jsontext.dumps({name: body[name] for name in _CONVERSATION if name in body})
            body = body | jsontext.loads_trusted(redact_event(conversation, redact_secrets))
        if erased:
            body = jsontext.loads_trusted(without_erased(jsontext.dumps(body), erased))
        return given if body is given or body == given else body

"""Finding the session of a request that names none, by the replies in its history.

Each reply's keys are noted in the id of an empty event, in one extra session for each agent. Every gateway reads that
list, so it holds no state that another would miss. The opening text is never a key: many conversations share it.
"""

import secrets
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import anyio
from cachetools import FIFOCache

from keepline.client import Client
from keepline.client.sync.echoes import gist_of, groups_of, is_of_the_model, key_of
from keepline.client.sync.fingerprints import fingerprint_of, short_hash
from keepline.gateway.formats.wire import Json

LIST_SESSION = "keepline-gateway-replies"
REPLIES_REMEMBERED = 100_000
_MESSAGES_SEARCHED = 200
_TURNS_SEARCHED = 4
# A shorter id, such as call_1, comes from a counter that starts again in every conversation.
_SHORTEST_UNIQUE_ID = 9
# Two conversations that share this many turns and messages in a row are taken to be one.
_CONTEXT = 6


class _Noted(NamedTuple):
    session: str
    # The session's newest position just after the reply.
    head: int


class Directory:
    """For one agent."""

    def __init__(self, client: Client, agent: str) -> None:
        self._client = client
        self._list = client.session(agent, LIST_SESSION)
        self._known: FIFOCache[str, _Noted] = FIFOCache(REPLIES_REMEMBERED)
        self._read_to = 0
        self._reading = anyio.Lock()

    async def find(self, history: Sequence[Json]) -> str:
        """The session of the newest reply that is known, or a new name."""
        is_up_to_date = False
        for unique, common, later in _replies(history):
            if not is_up_to_date and not any(key in self._known for key in (*unique, *common)):
                await self._catch_up()
                is_up_to_date = True
            for key in (*unique, *common):
                noted = self._known.get(key)
                if noted and (key in unique or await self._has_not_gone_elsewhere(noted, later)):
                    return noted.session
        return secrets.token_hex(10)

    async def note(self, history: Sequence[Json], session: str, head: str) -> None:
        """`history` ends with a reply of `session`, as the host was shown it."""
        for unique, common, _ in islice(_replies(history), 1):
            keys = [*unique, *common]
            await self._list.publish({"title": ""}, kind="task", id=f"{session}:{head}:{':'.join(keys)}")
            self._known.update(dict.fromkeys(keys, _Noted(session, int(head))))

    async def _has_not_gone_elsewhere(self, noted: _Noted, later: Sequence[Json]) -> bool:
        """Two short chats may be alike so far. The first to go on keeps the session, and may repeat its request."""
        state = await self._client.session(self._list.agent, noted.session).state(noted.head + 1)
        digests = [fingerprint_of(message).digest for message in later]
        ids = [event.id or "" for event in state.events if event.kind == "message"]
        return all(any(digest in each for digest in digests) for each in ids)

    async def _catch_up(self) -> None:
        async with self._reading:
            head = int((await self._list.state()).head)
            # A list that has become shorter was forgotten and begun again.
            self._read_to = max(self._read_to if self._read_to <= head else 0, head - REPLIES_REMEMBERED)
            while self._read_to < head and (events := (await self._list.state(self._read_to + 1)).events):
                for event in events:
                    match (event.id or "").split(":"):
                        case [session, position, *keys] if position.isdecimal():
                            self._known.update(dict.fromkeys(keys, _Noted(session, int(position))))
                self._read_to = int(events[-1].ref)


def _replies(history: Sequence[Json]) -> Iterator[tuple[list[str], list[str], Sequence[Json]]]:
    """Newest first: the keys that only this reply can have, one that others might, and the messages after it."""
    recent = [each for each in history[-_MESSAGES_SEARCHED:] if each.get("role") not in ("system", "developer")]
    groups = list(groups_of([is_of_the_model(message) for message in recent]))
    turns = [n for n, group in enumerate(groups) if is_of_the_model(recent[group.start])]
    for n in turns[: -_TURNS_SEARCHED - 1 : -1]:
        gists = [gist_of(message) for message in recent[groups[n]]]
        calls = [call.digest for gist in gists for call in gist.calls if len(call.id) >= _SHORTEST_UNIQUE_ID]
        # A host may send only the ids of Responses items, and another may drop them.
        items = [short_hash(gist.item) for gist in gists if len(gist.item) >= _SHORTEST_UNIQUE_ID]
        context = [] if calls else [key_of([*map(gist_of, recent[each])]) for each in groups[: n + 1][-_CONTEXT:]]
        unique, wording = [*calls[:1], *items[-1:]], [short_hash(context)] if context else []
        later = recent[groups[n].stop :]
        yield ([*unique, *wording], [], later) if len(context) == _CONTEXT else (unique, wording, later)

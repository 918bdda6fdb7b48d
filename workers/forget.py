"""Removing a session for good: the only way in which keepline deletes anything."""

import asyncio

from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.subjects import Scope, unescape
from keepline.workers.listing import list_shards
from keepline.workers.session_log import SessionInLog
from keepline.workers.streams import Streams

# For a classifier or an externalizer that had the session's last event in hand.
_STRAGGLER_SECONDS = 1.0


async def find_session(streams: Streams, scope: Scope) -> list[SessionInLog]:
    """In every shard that holds something of it: there are two while it is being moved."""
    everywhere = [SessionInLog(streams.of_shard(shard), scope) for shard in await list_shards(streams)]
    if found := [session for session in everywhere if await session.has_traces()]:
        return found
    agent, name = (quoted(unescape(token)) for token in scope)
    raise KeeplineError("not_found", f"the log holds no session {name} of the agent {agent}")


async def forget(session: SessionInLog) -> None:
    """The tombstone stays in the log, so a store that is offline now drops the session when it returns."""
    try:
        tombstone = await session.bury("forgotten")
    except KeeplineError as error:
        if error.code != "full":
            raise
        await session.remove_events(await session.last_seq() + 1, erase=True)
        tombstone = await session.bury("forgotten")
    await session.remove_derived(erase=True)
    await session.remove_events(tombstone, erase=True)
    await asyncio.sleep(_STRAGGLER_SECONDS)
    if not await session.last_seq():
        await session.remove_derived(erase=True)

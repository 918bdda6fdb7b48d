"""Removing a session for good."""

import anyio

from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.subjects import Scope, unescape
from keepline.workers.jetstream.listing import list_shards
from keepline.workers.jetstream.session import SessionInLog
from keepline.workers.jetstream.streams import Streams

# For a classifier or an externalizer that had the session's last event in hand. A session that was quiet has none.
STRAGGLER_SECONDS = 1.0


async def find_session(streams: Streams, scope: Scope) -> list[SessionInLog]:
    """In every shard that holds something of it: there are two while it is being moved."""
    everywhere = [SessionInLog(streams.of_shard(shard), scope) for shard in await list_shards(streams)]
    if found := [session for session in everywhere if await session.has_traces()]:
        return found
    agent, name = (quoted(unescape(token)) for token in scope)
    raise KeeplineError("not_found", f"the log holds no session {name} of the agent {agent}")


async def forget(session: SessionInLog, *, if_last: int | None = None, erase: bool = True) -> int:
    """With `if_last`, only if that is still the sequence of its last message. Otherwise it returns 0.

    It returns the sequence of the tombstone, which stays in the log, so that a store which is offline now drops the
    session when it returns.
    """
    try:
        tombstone = await session.publish_tombstone("forgotten", if_last)
    except KeeplineError as error:
        if error.code not in ("conflict", "full"):
            raise
        last = await session.last_seq()
        if error.code == "conflict" or if_last not in (None, last):
            return 0
        await session.remove_events(last + 1, erase=erase)
        tombstone = await session.publish_tombstone("forgotten")
    # The events go last, so that a session whose removal was cut short is still listed.
    await session.remove_derived(erase=erase)
    await session.remove_events(tombstone, erase=erase)
    if if_last is None:
        await anyio.sleep(STRAGGLER_SECONDS)
    if not await session.last_seq():
        await session.remove_derived(erase=erase)
    return tombstone

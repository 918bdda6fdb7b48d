"""Refusing a session that `keepline reshard` has yet to bring here, since its history is in another shard.

A session changes shards only when the servers' mapping does, and a restart of the servers breaks every connection. So
the other shards are asked once for each session and connection, and an ordinary turn asks nothing.
"""

import asyncio

from keepline.bus.requester import NoAnswer
from keepline.pipeline.caches import SizedCache
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope
from keepline.workers.assembler.read_your_writes import WriteBarrier
from keepline.workers.jetstream.listing import list_shards
from keepline.workers.jetstream.streams import Streams, is_no_stream

# A session that drops out of these is asked about again.
_SESSIONS_REMEMBERED = 50_000


class Placement:
    def __init__(self, streams: Streams, barrier: WriteBarrier) -> None:
        self._streams, self._barrier = streams, barrier
        self._others: list[Streams] = []
        self._listed_on_connection = -1
        # The connection on which each session was found to be in no other shard.
        self._checked: SizedCache[Scope, int] = SizedCache(_SESSIONS_REMEMBERED)

    async def check(self, scope: Scope) -> None:
        """Raises `behind` while another shard has events of the session."""
        streams, connection = self._streams, self._streams.connection.stats["reconnects"]
        try:
            if self._listed_on_connection != connection:
                self._others = [streams.of_shard(one) for one in await list_shards(streams) if one != streams.shard]
                self._listed_on_connection = connection
            if not self._others or self._checked.get(scope) == connection:
                return
            is_elsewhere = any(await asyncio.gather(*(_has_events(other, scope) for other in self._others)))
        except NoAnswer as silence:
            raise KeeplineError("behind", f"JetStream cannot say which shards hold the session: {silence}") from None
        if is_elsewhere:
            raise KeeplineError("behind", "the session's history is in another shard until `keepline reshard` moves it")
        # It may have only just been moved, and a request's `after` may be from before that.
        await self._barrier.ledger(scope, None)
        self._checked.put(scope, connection, 1)


async def _has_events(shard: Streams, scope: Scope) -> bool:
    try:
        return bool(await shard.last_seq(shard.events, scope.subject("events", shard.shard)))
    except NoAnswer as silence:
        # The streams of a retired shard may have been deleted.
        if is_no_stream(silence):
            return False
        raise

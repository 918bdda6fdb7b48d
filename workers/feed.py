"""Following a store from beside its externalizer, for workers that act on what sessions hold."""

import asyncio
from collections.abc import AsyncIterator

from keepline.client.requester import NoAnswer
from keepline.pipeline.ledger import Ledger
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Item
from keepline.schemas.subjects import Scope
from keepline.workers.streams import Streams

_POLL_SECONDS = 0.025
_ITEMS_AT_ONCE = 256


class Feed:
    def __init__(self, streams: Streams, store: Store) -> None:
        self.store = store
        self._streams = streams

    async def items_after(self, number: int) -> AsyncIterator[tuple[Scope, Item]]:
        """Every session's items in the order of their commits, without end."""
        while not self.store.files.was_replaced():
            found = self.store.items_after(number, _ITEMS_AT_ONCE)
            number = found[-1][0] if found else number
            for _, scope, item in found:
                yield scope, item
            await asyncio.sleep(0 if len(found) == _ITEMS_AT_ONCE else _POLL_SECONDS)
        raise KeeplineError("unavailable", f"the store in {self.store.files.path} was deleted or replaced")

    async def current(self, scope: Scope) -> Ledger | None:
        """The session, once the store holds all of it. A store that lags, or is being rebuilt, lacks work done."""
        seq = await self._last_seq(scope)
        pause = _POLL_SECONDS / 4
        while True:
            settled, ledger = self.store.settled(scope, seq)
            if settled:
                return ledger if seq else None
            await asyncio.sleep(pause := min(pause * 1.5, 1))

    async def _last_seq(self, scope: Scope) -> int:
        while True:
            try:
                return await self._streams.last_seq(self._streams.events, scope.subject("events", self._streams.shard))
            except NoAnswer:
                await asyncio.sleep(0.5)

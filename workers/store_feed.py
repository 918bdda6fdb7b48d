"""Following a store from beside its externalizer, for workers that act on what sessions hold."""

import logging
import math
from collections.abc import AsyncIterator
from functools import partial

import anyio

from keepline.bus.retry import retry
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import STORE_VERSION
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Item
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import Settings

_POLL_SECONDS = 0.025
_ITEMS_AT_ONCE = 256

logger = logging.getLogger("keepline")


class StoreFeed:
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
            await anyio.sleep(0 if len(found) == _ITEMS_AT_ONCE else _POLL_SECONDS)
        raise KeeplineError("unavailable", f"the store in {self.store.files.path} was deleted or replaced")

    async def current(self, scope: Scope) -> Ledger | None:
        """The session, once the store holds all of it. A store that lags, or is being rebuilt, lacks work done."""
        subject = scope.subject("events", self._streams.shard)
        seq = await retry(partial(self._streams.last_seq, self._streams.events, subject), math.inf)
        pause = _POLL_SECONDS / 4
        while True:
            settled, ledger = self.store.settled(scope, seq)
            if settled:
                return ledger if seq else None
            await anyio.sleep(pause := min(pause * 1.5, 1))


async def open_when_there(settings: Settings) -> StoreFiles:
    """The externalizer creates or upgrades the store, and may start later than its assemblers."""
    began, said = anyio.current_time(), False

    async def attempt() -> StoreFiles:
        files = StoreFiles(settings.store_path, write=False, max_bytes=settings.store.max_bytes)
        if files.version < STORE_VERSION:
            files.close()
            raise KeeplineError("not_found", f"the store in {files.path} has yet to be upgraded")
        return files

    def may_pass(error: KeeplineError) -> bool:
        nonlocal said
        if not said and (said := anyio.current_time() - began > 5):
            logger.warning("waiting for the externalizer: %s", error.message)
        # A store looks damaged for the moment in which it is being created.
        return error.code == "not_found" or (error.code == "corrupt" and not said)

    return await retry(attempt, math.inf, may_pass)

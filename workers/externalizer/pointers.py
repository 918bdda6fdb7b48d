"""Emitting a pointer for each committed item, at least once."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress

import anyio

from keepline.bus.requester import read_ack
from keepline.pipeline.session.pointer import pointer_of
from keepline.pipeline.store.reader import Store
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Item
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.streams import MOST_UNACKED, Streams
from keepline.workers.runtime import metrics

_MARK_EVERY_SECONDS = 0.2
# No prompt waits for a pointer, so pointers let the turn go first, and leave together.
_GATHER_SECONDS = 0.025

logger = logging.getLogger("keepline")


async def emit(streams: Streams, items: Iterable[tuple[Scope, Item]]) -> int:
    acks = [
        await streams.requester.publish(scope.subject("pointers"), jsontext.dumps(pointer_of(item)))
        for scope, item in items
        if scope.within_limit
    ]
    # The acks are asyncio futures, like everything that nats-py delivers.
    for ack in await asyncio.gather(*acks, return_exceptions=True):
        if isinstance(ack, BaseException):
            raise ack
        read_ack(ack)
    return len(acks)


class PointerEmitter:
    """Follows the store's items in the order of their commits, so a crash repeats pointers but never skips one."""

    def __init__(self, streams: Streams, store: Store) -> None:
        progress = store.progress()
        self.emitted = progress.emitted
        self._quiet_through = self._marked = progress.quiet_through
        self._streams = streams
        self._store = store
        self._committed = anyio.Event()
        self._unmarked = anyio.Event()
        self._count = metrics.EVENTS.labels("pointers")

    def wake(self) -> None:
        self._committed.set()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_mark)
            while True:
                self._committed = anyio.Event()
                try:
                    if not await self._emit_some():
                        self._unmarked.set()
                        await self._committed.wait()
                        await anyio.sleep(_GATHER_SECONDS)
                except KeeplineError as failure:
                    if failure.code == "corrupt":
                        raise
                    logger.warning("cannot emit pointers yet: %s", failure)
                    await anyio.sleep(0.5)
                    await self._streams.ensure()

    async def finish(self) -> None:
        """Wait for `run` to emit all that is committed."""
        while self.emitted < self._store.progress().items:
            await anyio.sleep(0.01)
        await self._mark()

    async def _emit_some(self) -> bool:
        progress = self._store.progress()
        newest, self.emitted = progress.items, max(self.emitted, progress.emitted)
        if newest <= self.emitted:
            return False
        items = self._store.items_after(self.emitted, MOST_UNACKED)
        due = ((scope, item) for _, scope, item in items if item.seq > self._quiet_through)
        self._count.inc(await emit(self._streams, due))
        self.emitted = items[-1][0] if items else newest
        # A rebuild awaits no ack above, and must not keep the loop to itself.
        if len(items) == MOST_UNACKED:
            await anyio.sleep(0)
        return True

    async def _keep_mark(self) -> None:
        while True:
            await self._unmarked.wait()
            self._unmarked = anyio.Event()
            await self._mark()
            await anyio.sleep(_MARK_EVERY_SECONDS)

    async def _mark(self) -> None:
        complete, newest = self._store.complete_through()
        if self.emitted >= newest and complete > self._marked:
            mark = b"%d %d" % (complete, self._store.progress().events.time_ns)
            # A mark that fails only means some pointers twice after a rebuild.
            with suppress(KeeplineError):
                await self._streams.publish(self._streams.mark_subject, mark)
                self._marked = complete

"""Emitting a pointer for each committed item, at least once."""

import asyncio
import logging
from contextlib import suppress

from keepline.client.requester import NoAnswer, read_ack
from keepline.pipeline.pointers import pointer_of
from keepline.pipeline.store.reader import Store
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.workers.streams import MARKS, Streams

_IN_FLIGHT = 512
_MARK_EVERY_SECONDS = 0.2

log = logging.getLogger("keepline")


async def read_mark(streams: Streams) -> int:
    """The sequence in EVENTS up to which some store has emitted every pointer."""
    mark = await streams.get(MARKS, last_by_subj=streams.mark_subject)
    last = (await streams.state(streams.events))["last_seq"]
    # A mark past the end is from a log that has since been replaced.
    return int(mark.body) if mark and mark.body.isdigit() and int(mark.body) <= last else 0


class PointerEmitter:
    """Follows the store's items in the order of their commits, so a crash repeats pointers but never skips one."""

    def __init__(self, streams: Streams, store: Store) -> None:
        progress = store.progress()
        self.emitted = progress.emitted
        self._quiet_through = self._marked = progress.quiet_through
        self._streams = streams
        self._store = store
        self._committed = asyncio.Event()
        self._unmarked = asyncio.Event()

    def wake(self) -> None:
        self._committed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_mark())
            while True:
                self._committed.clear()
                try:
                    if not await self._emit_some():
                        self._unmarked.set()
                        await self._committed.wait()
                except (NoAnswer, KeeplineError) as failure:
                    if isinstance(failure, KeeplineError) and failure.code == "corrupt":
                        raise
                    log.warning("cannot emit pointers yet: %s", failure)
                    await asyncio.sleep(0.5)

    async def finish(self) -> None:
        """Wait for `run` to emit all that is committed."""
        while self.emitted < self._store.progress().items:
            await asyncio.sleep(0.01)
        await self._mark()

    async def _emit_some(self) -> bool:
        newest = self._store.progress().items
        if newest <= self.emitted:
            return False
        items = self._store.items_after(self.emitted, _IN_FLIGHT)
        acks = [
            await self._streams.requester.send(scope.subject("pointers"), jsontext.dumps(pointer_of(item)))
            for _, scope, item in items
            if item.seq > self._quiet_through and scope.within_limit
        ]
        for ack in await asyncio.gather(*acks, return_exceptions=True):
            if isinstance(ack, BaseException):
                raise ack
            read_ack(ack)
        self.emitted = items[-1][0] if items else newest
        return True

    async def _keep_mark(self) -> None:
        while True:
            await self._unmarked.wait()
            self._unmarked.clear()
            await self._mark()
            await asyncio.sleep(_MARK_EVERY_SECONDS)

    async def _mark(self) -> None:
        complete, newest = self._store.complete_through()
        if self.emitted >= newest and complete > self._marked:
            # A mark that fails only means some pointers twice after a rebuild.
            with suppress(NoAnswer, KeeplineError):
                read_ack(await self._streams.requester.ask(self._streams.mark_subject, b"%d" % complete))
                self._marked = complete

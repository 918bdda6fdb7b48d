"""Emitting a pointer for each committed item, at least once."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress

from keepline.client.requester import NoAnswer, read_ack
from keepline.pipeline.pointers import pointer_of
from keepline.pipeline.store.reader import Store
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Item
from keepline.schemas.subjects import Scope
from keepline.workers import metrics
from keepline.workers.streams import MARKS, Streams

_IN_FLIGHT = 512
_MARK_EVERY_SECONDS = 0.2
# No prompt waits for a pointer, so pointers let the turn go first, and leave together.
_GATHER_SECONDS = 0.025

log = logging.getLogger("keepline")


async def read_mark(streams: Streams) -> int:
    """The sequence in EVENTS up to which some store has emitted every pointer."""
    mark = await streams.get(MARKS, last_by_subj=streams.mark_subject)
    seq, _, time_ns = mark.body.partition(b" ") if mark else (b"", b"", b"")
    if not (seq.isdigit() and time_ns.isdigit()):
        return 0
    # A mark from a log that was replaced, or lost its tail, is past the end or older than its message.
    marked = await streams.get(streams.events, seq=int(seq), next_by_subj=">")
    return int(seq) if marked and (marked.seq > int(seq) or marked.time_ns <= int(time_ns)) else 0


async def emit(streams: Streams, items: Iterable[tuple[Scope, Item]]) -> int:
    acks = [
        await streams.requester.send(scope.subject("pointers"), jsontext.dumps(pointer_of(item)))
        for scope, item in items
        if scope.within_limit
    ]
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
        self._committed = asyncio.Event()
        self._unmarked = asyncio.Event()
        self._count = metrics.EVENTS.labels("pointers")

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
                        await asyncio.sleep(_GATHER_SECONDS)
                except (NoAnswer, KeeplineError) as failure:
                    if isinstance(failure, KeeplineError) and failure.code == "corrupt":
                        raise
                    log.warning("cannot emit pointers yet: %s", failure)
                    await asyncio.sleep(0.5)
                    await self._streams.ensure()

    async def finish(self) -> None:
        """Wait for `run` to emit all that is committed."""
        while self.emitted < self._store.progress().items:
            await asyncio.sleep(0.01)
        await self._mark()

    async def _emit_some(self) -> bool:
        progress = self._store.progress()
        newest, self.emitted = progress.items, max(self.emitted, progress.emitted)
        if newest <= self.emitted:
            return False
        items = self._store.items_after(self.emitted, _IN_FLIGHT)
        due = ((scope, item) for _, scope, item in items if item.seq > self._quiet_through)
        self._count.inc(await emit(self._streams, due))
        self.emitted = items[-1][0] if items else newest
        # A rebuild awaits no ack above, and must not keep the loop to itself.
        if len(items) == _IN_FLIGHT:
            await asyncio.sleep(0)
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
            mark = b"%d %d" % (complete, self._store.progress().events.time_ns)
            # A mark that fails only means some pointers twice after a rebuild.
            with suppress(NoAnswer, KeeplineError):
                read_ack(await self._streams.requester.ask(self._streams.mark_subject, mark))
                self._marked = complete

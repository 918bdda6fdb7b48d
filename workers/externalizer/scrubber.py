"""Making a store's file forget what its tables have forgotten.

LMDB leaves deleted records in the file. So after a session is removed, the store is copied, and the copy takes its
place. The writer goes on meanwhile, and each of its commits is then made in the copy too. The two are equal when they
are exchanged, so readers change over with their caches whole.
"""

import logging
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

import anyio
import anyio.from_thread
import anyio.to_thread

from keepline.pipeline.store.copying import copy_records
from keepline.pipeline.store.files import DATA, StoreFiles, lock_repairs
from keepline.pipeline.store.reader import Store, read_progress
from keepline.pipeline.store.writer import Batch, commit
from keepline.schemas.errors import KeeplineError
from keepline.workers.jetstream.wakeup import Wakeup
from keepline.workers.runtime import metrics

Change = Callable[[Batch], None]

# So that copying takes at most a fifth of the time, however often sessions are removed.
_REST_FACTOR = 4
_RETRY_SECONDS = 5.0
# With so much still to be made in the copy, the writer waits. With so few commits, it waits for the exchange.
_MOST_BYTES_BEHIND, _FEW_COMMITS = 256 * 1024 * 1024, 16
_SPARE_BYTES = 16 * 1024 * 1024

logger = logging.getLogger("keepline")


class Scrubber:
    def __init__(self, files: StoreFiles, committing: anyio.Lock, on_exchange: Callable[[], Awaitable[None]]) -> None:
        self._files, self._store = files, Store(files)
        self._committing, self._on_exchange = committing, on_exchange
        # The writer's commits that the copy lacks, while there is one.
        self._behind: list[Change] | None = None
        self._bytes_behind = 0
        self._changed = Wakeup()
        self._is_due = True

    def note(self, change: Change, size: int, batch: Batch) -> None:
        """For each commit of the writer. It may be called in a thread, by the holder of the lock."""
        if self._behind is not None:
            self._behind.append(change)
            self._bytes_behind += size
        if batch.progress.scrubbed == batch.progress.forgotten:
            metrics.SCRUBBED.set(batch.progress.events.seq)
        else:
            self._is_due = True

    async def keep_pace(self) -> None:
        """For the writer, before it takes the lock."""
        if self._is_due:
            self._changed.notify()
        await self._changed.until(lambda: self._bytes_behind < _MOST_BYTES_BEHIND)

    async def run(self) -> None:
        while True:
            await self._changed.until(lambda: self._is_due)
            began = time.monotonic()
            try:
                await self.scrub()
                await anyio.sleep(_REST_FACTOR * (time.monotonic() - began))
            except KeeplineError as error:
                logger.error("the store's file still holds text that was removed: %s", error)
                metrics.ERRORS.labels(error.code).inc()
                await anyio.sleep(_RETRY_SECONDS + _REST_FACTOR * (time.monotonic() - began))

    async def scrub(self) -> None:
        """If a session has been removed since the last time."""
        if (progress := self._store.progress()).scrubbed != progress.forgotten:
            await self._exchange_for_a_copy()
            await self._on_exchange()
        self._is_due = (progress := self._store.progress()).scrubbed != progress.forgotten
        if not self._is_due:
            metrics.SCRUBBED.set(progress.events.seq)

    async def _exchange_for_a_copy(self) -> None:
        files, folder = self._files, self._files.path / "copy"
        with ExitStack() as undo:
            # A replay of single sessions writes beside the externalizer, and the copy would miss that.
            undo.callback(os.close, lock_repairs(files.path))
            shutil.rmtree(folder, ignore_errors=True)
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            if shutil.disk_usage(files.path).free < files.bytes_used() + _SPARE_BYTES:
                raise KeeplineError("full", f"the disk has no room for a second {files.path / DATA}")
            copy = undo.enter_context(StoreFiles(folder, write=True, max_bytes=files.max_bytes))
            undo.callback(self._stop_noting)
            with ExitStack() as reading:
                async with self._committing:
                    snapshot, self._behind = reading.enter_context(files.read()), []
                removed = read_progress(snapshot, files.tables).forgotten
                go_on = anyio.from_thread.check_cancelled
                await anyio.to_thread.run_sync(copy_records, snapshot, files.tables, copy, go_on)
            while len(self._behind) > _FEW_COMMITS:
                await self._catch_up(copy)
            async with self._committing:
                self._behind.append(lambda batch: setattr(batch.progress, "scrubbed", removed))
                await self._catch_up(copy)
                files.exchange_for(copy)

    async def _catch_up(self, copy: StoreFiles) -> None:
        def make(changes: list[Change]) -> None:
            for change in changes:
                anyio.from_thread.check_cancelled()
                with commit(copy) as batch:
                    change(batch)

        assert self._behind is not None
        changes, size = self._behind[:], self._bytes_behind
        await anyio.to_thread.run_sync(make, changes)
        del self._behind[: len(changes)]
        self._bytes_behind -= size
        self._changed.notify()

    def _stop_noting(self) -> None:
        self._behind, self._bytes_behind = None, 0
        self._changed.notify()

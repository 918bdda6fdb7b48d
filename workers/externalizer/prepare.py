"""What a writer does to a store before it reads the log."""

import logging
import math
import time
from functools import partial

import anyio.to_thread

from keepline.bus.retry import retry
from keepline.pipeline.store import upgrade
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import STORE_VERSION
from keepline.pipeline.store.writer import commit
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.divergence import check_stream
from keepline.workers.jetstream.marks import read_mark
from keepline.workers.jetstream.session import SessionInLog
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime import health

_TELL_SECONDS = 5

logger = logging.getLogger("keepline")


async def prepare_store(streams: Streams, files: StoreFiles) -> None:
    """A store that is being rebuilt does not repeat the pointers that an earlier one emitted."""
    check_stream(streams, Store(files).progress())
    if files.version < STORE_VERSION:
        await _upgrade(streams, files)
    if not Store(files).progress().events.seq:
        await streams.ensure()
        quiet_through = await retry(partial(read_mark, streams), math.inf)
        with commit(files) as batch:
            batch.progress.quiet_through, batch.progress.stream = quiet_through, streams.events


async def _upgrade(streams: Streams, files: StoreFiles) -> None:
    await streams.ensure()
    done, total, told_at = 0, Store(files).totals()["events"], -math.inf
    for ledgers in upgrade.in_groups(files):
        health.set_unready(progress := f"{health.UPGRADING}: {done:,} of {total:,} events", "upgrade")
        if time.monotonic() - told_at > _TELL_SECONDS:
            logger.warning("%s", progress)
            told_at = time.monotonic()
        if scopes := await anyio.to_thread.run_sync(upgrade.outdated, files, ledgers):
            times = {scope: await _times(streams, scope) for scope in scopes}
            await anyio.to_thread.run_sync(upgrade.upgrade_sessions, files, times)
        done += sum(ledger.head for ledger in ledgers)
    upgrade.finish_upgrade(files)
    health.set_ready("upgrade")


async def _times(streams: Streams, scope: Scope) -> dict[int, int]:
    return {message.seq: message.time_ns // 1_000_000 async for message in SessionInLog(streams, scope).messages()}

"""Rebuilding a store from the streams."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from keepline.client.requester import NoAnswer
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError
from keepline.workers.externalizer import Externalizer
from keepline.workers.settings import Settings
from keepline.workers.streams import Streams

Report = Callable[[int, int], None]


class Replayed(NamedTuple):
    events: int
    items: int
    untagged: int


async def replay(streams: Streams, settings: Settings, report: Report, *, pointers: bool = False) -> Replayed:
    """Bring the store up to where the streams stand now. If an externalizer is writing it, follow that one."""
    try:
        ends = [(await streams.state(stream))["last_seq"] for stream in (streams.events, streams.tags)]
    except NoAnswer as silence:
        raise KeeplineError("unavailable", f"cannot read the stream {streams.events}: {silence}") from None
    try:
        files = StoreFiles(settings.store_path, write=True, max_bytes=settings.store.max_bytes)
    except KeeplineError as error:
        if error.code != "conflict" or pointers:
            raise
        await asyncio.sleep(0.5)
        files = StoreFiles(settings.store_path, write=False, max_bytes=settings.store.max_bytes)
        try:
            return await _reached(Store(files), ends, report)
        finally:
            files.close()
    try:
        externalizer = Externalizer(streams, files)
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(externalizer.run())
            replayed = await _reached(externalizer.store, ends, report)
            await externalizer.drain()
            running.cancel()
        return replayed
    finally:
        files.close()


async def _reached(store: Store, ends: list[int], report: Report) -> Replayed:
    while True:
        await asyncio.sleep(0.05)
        progress = store.progress()
        report(min(progress.events.seq, ends[0]), ends[0])
        if progress.events.seq >= ends[0] and progress.tags.seq >= ends[1]:
            return Replayed(progress.events.seq, progress.items, store.waiting_count())

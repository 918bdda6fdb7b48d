"""The workers by name."""

import asyncio
import logging

from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError
from keepline.workers.app import Build, Worker
from keepline.workers.assembler import Assembler, open_when_there
from keepline.workers.classifier import Classifier
from keepline.workers.courier import Courier
from keepline.workers.externalizer import Externalizer
from keepline.workers.settings import Settings
from keepline.workers.streams import Streams

log = logging.getLogger("keepline")


async def _classifier(streams: Streams, settings: Settings) -> Worker:
    return Classifier(streams, settings)


async def _externalizer(streams: Streams, settings: Settings) -> Worker:
    while True:
        try:
            return Externalizer(
                streams, StoreFiles(settings.store_path, write=True, max_bytes=settings.store.max_bytes)
            )
        except KeeplineError as error:
            if error.code != "conflict":
                raise
            log.warning("waiting: %s", error.message)
            await asyncio.sleep(1)


async def _assembler(streams: Streams, settings: Settings) -> Worker:
    return Assembler(streams, settings, await open_when_there(settings))


async def _courier(streams: Streams, settings: Settings) -> Worker:
    return Courier(streams, settings, Store(await open_when_there(settings)))


async def _summarizer(streams: Streams, settings: Settings) -> Worker:
    # Only this worker needs an HTTP client.
    from keepline.workers.summarizer import Summarizer

    return Summarizer(streams, settings, Store(await open_when_there(settings)))


ROLES: dict[str, Build] = {
    "classifier": _classifier,
    "externalizer": _externalizer,
    "assembler": _assembler,
    "courier": _courier,
    "summarizer": _summarizer,
}

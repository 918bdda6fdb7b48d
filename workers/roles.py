"""The workers by name."""

import asyncio
import logging

from keepline.pipeline.store.files import StoreFiles
from keepline.schemas.errors import KeeplineError
from keepline.workers.app import Build, Worker
from keepline.workers.assembler import Assembler, open_when_there
from keepline.workers.classifier import Classifier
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


ROLES: dict[str, Build] = {"classifier": _classifier, "externalizer": _externalizer, "assembler": _assembler}

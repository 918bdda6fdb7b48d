"""The workers by name."""

import logging
import math
from typing import TYPE_CHECKING

from keepline.bus.retry import retry
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError
from keepline.workers.app import Build, Worker
from keepline.workers.assembler.worker import Assembler
from keepline.workers.classifier.retag import retag_subject
from keepline.workers.classifier.worker import Classifier
from keepline.workers.courier import Courier
from keepline.workers.externalizer.worker import Externalizer
from keepline.workers.jetstream.probe import probe_subject
from keepline.workers.jetstream.streams import Streams
from keepline.workers.retention import Retention
from keepline.workers.settings import Settings
from keepline.workers.store_feed import open_when_there

if TYPE_CHECKING:
    from keepline.workers.broker import Broker

logger = logging.getLogger("keepline")


async def _classifier(streams: Streams, settings: Settings, broker: "Broker") -> Worker:
    classifier = Classifier(streams, settings)
    await broker.answer(retag_subject(streams), "classifiers", classifier.retag)
    return classifier


async def _externalizer(streams: Streams, settings: Settings, broker: "Broker") -> Worker:
    async def opened() -> StoreFiles:
        return StoreFiles(settings.store_path, write=True, max_bytes=settings.store.max_bytes)

    def note(error: KeeplineError) -> None:
        if not said:
            said.append(error)
            logger.warning("waiting: %s", error.message)

    said: list[KeeplineError] = []
    return Externalizer(streams, await retry(opened, math.inf, lambda error: error.code == "conflict", note))


async def _assembler(streams: Streams, settings: Settings, broker: "Broker") -> Worker:
    assembler = Assembler(streams, settings, await open_when_there(settings), broker.peers)
    await broker.answer(probe_subject(streams), "probes", assembler.probe.answer)
    return assembler


async def _courier(streams: Streams, settings: Settings, broker: "Broker") -> Worker:
    return Courier(streams, settings, Store(await open_when_there(settings)))


async def _summarizer(streams: Streams, settings: Settings, broker: "Broker") -> Worker:
    # Only this worker needs an HTTP client.
    from keepline.workers.summarizer.worker import Summarizer

    return Summarizer(streams, settings, Store(await open_when_there(settings)))


async def _retention(streams: Streams, settings: Settings, broker: "Broker") -> Worker:
    return Retention(streams, settings)


ROLES: dict[str, Build] = {
    "classifier": _classifier,
    "externalizer": _externalizer,
    "assembler": _assembler,
    "courier": _courier,
    "summarizer": _summarizer,
    "retention": _retention,
}

"""The retention worker: it forgets its shard's sessions as they grow old. It needs no store, and keeps no position."""

import logging
from pathlib import Path

import anyio

from keepline.schemas.errors import KeeplineError
from keepline.workers.jetstream.expiry import Expiry, expire
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime import health, metrics
from keepline.workers.settings import Settings

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 600.0

logger = logging.getLogger("keepline")


class Retention:
    def __init__(self, streams: Streams, settings: Settings) -> None:
        self._streams = streams
        self._settings = settings.retention
        self._expiry = Expiry(streams, self._settings.seconds, self._settings.agents)

    async def run(self) -> None:
        while True:
            try:
                await self._sweep()
                health.set_ready("retention")
            except KeeplineError as error:
                logger.error("cannot forget old sessions: %s", error)
                metrics.ERRORS.labels(error.code).inc()
                health.set_unready(f"cannot forget old sessions: {error.message}", "retention")
            await anyio.sleep(min(max(self._settings.seconds / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    async def drain(self) -> None:
        """A session that is half deleted is still old, so the next sweep finishes it."""

    async def _sweep(self) -> None:
        folder = Path(self._settings.export) if self._settings.export else None
        half_written = None
        for quiet in await self._expiry.due():
            try:
                is_gone = await expire(self._streams, quiet, folder, self._settings.erase)
            except KeeplineError as error:
                if error.code != "behind":
                    raise
                # It stays the oldest until an operator sees to it, and must not keep all the others.
                half_written, is_gone = half_written or error, None
            if is_gone:
                logger.info("forgot %s, which had been quiet for more than %s", quiet.scope, self._settings.older_than)
                metrics.EVENTS.labels("retention").inc()
        if half_written:
            raise half_written

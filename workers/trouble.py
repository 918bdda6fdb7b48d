"""A failure that lasts: said once in a while, and shown by `/readyz` until it ends."""

import logging
import time

from keepline.schemas.errors import KeeplineError
from keepline.workers import health, metrics

_REPEAT_SECONDS = 30

log = logging.getLogger("keepline")


class Trouble:
    def __init__(self, part: str) -> None:
        self.error: KeeplineError | None = None
        self._part = part
        self._said = 0.0

    def report(self, error: KeeplineError) -> None:
        if self.error is None or self.error.code != error.code or time.monotonic() - self._said > _REPEAT_SECONDS:
            log.error("%s", error)
            metrics.ERRORS.labels(error.code).inc()
            self._said = time.monotonic()
        self.error = error
        health.set_unready(str(error), self._part)

    def clear(self) -> None:
        if self.error:
            log.info("%s: working again", self._part)
            self.error = None
            health.set_ready(self._part)

"""Whether this process is alive and ready for work. `/healthz` and `/readyz` report it.

A worker is ready once it has started, unless some part of it gives a reason. Each part clears only its own.
"""

import logging
import time

from keepline.schemas.errors import KeeplineError
from keepline.workers.runtime import metrics

STARTING, UPGRADING = "starting up", "upgrading the store"
STUCK_SECONDS = 60

_reasons: dict[str, str] = {}
_last_beat = time.monotonic()


def set_unready(reason: str, part: str = "worker") -> None:
    """`reason` is shown to whoever can reach the endpoint, so it names no payload."""
    _reasons[part] = reason


def set_ready(part: str = "worker") -> None:
    _reasons.pop(part, None)


def why_unready() -> str:
    """Empty when ready."""
    return "; ".join(dict.fromkeys(_reasons.copy().values()))


def beat() -> None:
    """Called from the event loop, to show that it turns."""
    global _last_beat
    _last_beat = time.monotonic()


def why_unhealthy() -> str:
    """Empty unless a restart would help. A server that is down is no reason."""
    silent = time.monotonic() - _last_beat
    return f"the event loop has been stuck for {silent:.0f} s" if silent > STUCK_SECONDS else ""


_REPEAT_SECONDS = 30

logger = logging.getLogger("keepline")


class Fault:
    """An error that lasts. It keeps the worker unready until it is cleared, and is logged now and then."""

    def __init__(self, part: str) -> None:
        self.error: KeeplineError | None = None
        self._part = part
        self._said = 0.0

    def report(self, error: KeeplineError) -> None:
        if self.error is None or self.error.code != error.code or time.monotonic() - self._said > _REPEAT_SECONDS:
            logger.error("%s", error)
            metrics.ERRORS.labels(error.code).inc()
            self._said = time.monotonic()
        self.error = error
        set_unready(str(error), self._part)

    def clear(self) -> None:
        if self.error:
            logger.info("%s: working again", self._part)
            self.error = None
            set_ready(self._part)

"""Whether an assembler's store is fit to answer.

A store is ready when two things hold. The log is still the one that the store was built from: the last message that
the store read is still there, unchanged. And the store keeps up: it has read all that the log held two seconds ago.
The assembler reviews both about once a second, and checks the first again after every reconnection.

Ready assemblers answer on a subject of their own. One that is not ready asks there. If another answers, it leaves the
requests to that one. If none does, it takes them itself, so that callers get an error with the cause, not silence.
"""

import logging
import time
from collections import deque

import anyio

from keepline.bus.requester import NoAnswer
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError
from keepline.workers.jetstream.divergence import check_history, has_reached, stream_ends
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime import health, metrics
from keepline.workers.runtime.health import Fault

# A store that trails the log by more than this is catching up.
_LAG_SECONDS = 2.0
_FULL_CHECK_SECONDS = 5.0

logger = logging.getLogger("keepline")


class Readiness:
    def __init__(self, streams: Streams, store: Store) -> None:
        self.ready = False
        self.subject = f"keepline.ready.{streams.events}"
        self.divergence = Fault("history")
        self._streams = streams
        self._store = store
        self._ends: deque[tuple[float, tuple[int, int]]] = deque()
        self._checking = anyio.Lock()
        self._checked_on_connection = -1
        self._checked_at = 0.0
        health.set_unready("the store is catching up with the log", "store")

    @property
    def in_doubt(self) -> bool:
        """A server that was away may have come back with another log."""
        return self._checked_on_connection != self._streams.connection.stats["reconnects"]

    async def check_history(self) -> None:
        asked = time.monotonic()
        async with self._checking:
            if self._checked_at > asked:
                return
            began, connection = time.monotonic(), self._streams.connection.stats["reconnects"]
            try:
                await check_history(self._streams, self._store.progress())
                self.divergence.clear()
            except KeeplineError as error:
                if error.code != "diverged":
                    raise
                self.divergence.report(error)
                self._set_ready(False)
            self._checked_at, self._checked_on_connection = began, connection

    async def review(self) -> None:
        """While JetStream cannot say, nothing changes: no replica knows better."""
        try:
            if self.in_doubt or self.divergence.error or time.monotonic() - self._checked_at > _FULL_CHECK_SECONDS:
                await self.check_history()
            if not self.divergence.error:
                self._set_ready(await self._keeps_up())
        except NoAnswer as silence:
            logger.debug("cannot compare the store with the log: %s", silence)

    async def another_is_ready(self) -> bool:
        try:
            # With none, the server says so at once. The time is for one that is busy.
            await self._streams.requester.ask(self.subject, b"", None, 5)
        except NoAnswer:
            return False
        return True

    async def _keeps_up(self) -> bool:
        ends, now = await stream_ends(self._streams), time.monotonic()
        self._ends.append((now, ends))
        while len(self._ends) > 1 and self._ends[1][0] <= now - _LAG_SECONDS:
            self._ends.popleft()
        progress = self._store.progress()
        reached = max(progress.events.seq, progress.probe.seq)
        metrics.LAG.labels("assembler").set(max(ends[0] - reached, 0) + self._store.waiting_count())
        return await has_reached(self._streams, progress, self._ends[0][1])

    def _set_ready(self, ready: bool) -> None:
        if ready != self.ready:
            logger.info("the store is %s", "up to date" if ready else "behind the log")
        self.ready = ready
        if ready or self.divergence.error:
            health.set_ready("store")
        else:
            health.set_unready("the store is catching up with the log", "store")

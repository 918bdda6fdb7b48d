"""Writing a session anew when an erased value has come again, or when `keepline erase` was cut short."""

import logging
import time
from collections.abc import Iterable

import anyio
import anyio.to_thread

from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope, has_wildcard
from keepline.workers.jetstream.erase import erase
from keepline.workers.jetstream.rewrite import is_partly_restored
from keepline.workers.jetstream.session import SessionInLog
from keepline.workers.jetstream.streams import Streams
from keepline.workers.jetstream.wakeup import Wakeup
from keepline.workers.runtime import metrics

_LOOK_SECONDS = 0.1
# A copy that has not grown for this long is taken to have lost its writer.
_ABANDONED_SECONDS = 5.0

logger = logging.getLogger("keepline")


class Eraser:
    def __init__(self, streams: Streams, store: Store) -> None:
        self._streams, self._store = streams, store
        # The sessions that are not served, and when each last changed.
        self._due: dict[Scope, float] = {}
        self._changed = Wakeup()

    def note(self, ledgers: Iterable[Ledger]) -> None:
        for ledger in ledgers:
            # As a filter, a name with a wildcard would reach other sessions.
            if not ledger.may_be_served and not has_wildcard(ledger.scope):
                self._due[ledger.scope] = time.monotonic()
                self._changed.notify()

    async def run(self) -> None:
        self.note(await anyio.to_thread.run_sync(self._not_served, abandon_on_cancel=True))
        while True:
            await self._changed.until(lambda: self._due)
            for scope, changed in list(self._due.items()):
                ledger = self._store.ledger(scope)
                if ledger is None or ledger.may_be_served:
                    del self._due[scope]
                elif ledger.head >= ledger.awaited or time.monotonic() > changed + _ABANDONED_SECONDS:
                    await self._erase(scope)
            await anyio.sleep(_LOOK_SECONDS)

    def _not_served(self) -> list[Ledger]:
        try:
            return [ledger for ledger in self._store.ledgers() if not ledger.may_be_served]
        except KeeplineError as error:
            logger.error("cannot look for sessions that hold an erased value: %s", error)
            return []

    async def _erase(self, scope: Scope) -> None:
        session = SessionInLog(self._streams, scope)
        try:
            # Such a copy has events that the log does not, so only the command that began it can finish it.
            if await is_partly_restored(session):
                logger.warning("%s is not whole yet. If `keepline restore` or `reshard` has ended, run it again", scope)
                await anyio.sleep(_ABANDONED_SECONDS)
                return
            await erase(session)
            logger.info("took an erased value out of %s", scope)
        except KeeplineError as error:
            logger.error("cannot take an erased value out of %s: %s", scope, error)
            metrics.ERRORS.labels(error.code).inc()
            await anyio.sleep(_ABANDONED_SECONDS)

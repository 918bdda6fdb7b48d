"""The courier worker: it delivers shares. It keeps no position, since a share without a receipt is work to do."""

import logging
from contextlib import nullcontext

import anyio.to_thread
from anyio.abc import TaskGroup

from keepline.bus.transport import Transport
from keepline.pipeline import shares
from keepline.pipeline.session.log import SessionLog
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime import metrics
from keepline.workers.settings import Settings
from keepline.workers.store_feed import StoreFeed

_RETRY_SECONDS = 3.0
_PAUSE_SECONDS = 1.0
_AT_ONCE = 64
_LARGE_AT_ONCE = 2
_LARGE_BYTES = 1024 * 1024

logger = logging.getLogger("keepline")


class Courier:
    def __init__(self, streams: Streams, settings: Settings, store: Store) -> None:
        self._teams = settings.teams
        self._store = store
        self._feed = StoreFeed(streams, store)
        self._transport = Transport(streams.connection, _RETRY_SECONDS)
        # Senders that have a task, and whether they have shared again since it last looked.
        self._serving: dict[Scope, bool] = {}
        self._any = anyio.Semaphore(_AT_ONCE)
        self._large = anyio.Semaphore(_LARGE_AT_ONCE)

    async def run(self) -> None:
        newest = self._store.progress().items
        async with anyio.create_task_group() as tasks:
            for sender in await anyio.to_thread.run_sync(self._senders_waiting, abandon_on_cancel=True):
                self._wake(tasks, sender)
            async for scope, item in self._feed.items_after(newest):
                if item.reading.kind == "share" and not item.reading.parts:
                    self._wake(tasks, scope)

    async def drain(self) -> None:
        """What is cut short has no receipt, so the next courier does it."""

    def _senders_waiting(self) -> list[Scope]:
        return [ledger.scope for ledger in self._store.ledgers() if ledger.shares]

    def _wake(self, tasks: TaskGroup, sender: Scope) -> None:
        if sender not in self._serving:
            tasks.start_soon(self._serve, sender)
        self._serving[sender] = True

    async def _serve(self, sender: Scope) -> None:
        # Kept until the receipt is stored, so that a sender's full log does not make a delivery go out again.
        outcomes: dict[int, KeeplineError | None] = {}
        while self._serving[sender]:
            self._serving[sender] = False
            try:
                finished = await self._settle_all(sender, outcomes)
            except KeeplineError as error:
                logger.warning("cannot write a receipt for %s yet: %s", sender, error)
                finished = False
            if not finished:
                self._serving[sender] = True
                await anyio.sleep(_PAUSE_SECONDS)
        del self._serving[sender]

    async def _settle_all(self, sender: Scope, outcomes: dict[int, KeeplineError | None]) -> bool:
        ledger = await self._feed.current(sender)
        if ledger is None:
            return True
        session_log, unreachable = self._store.log(ledger), set[Scope]()
        for position in ledger.shares:
            if position not in outcomes:
                try:
                    order = shares.read_order(session_log, sender, position, self._teams)
                    # One receiver's shares keep their order; other receivers do not wait for it.
                    if order.receiver in unreachable or not await self._deliver(session_log, order):
                        unreachable.add(order.receiver)
                        continue
                    outcomes[position] = None
                    metrics.EVENTS.labels("courier").inc()
                except KeeplineError as refusal:
                    outcomes[position] = refusal
                    metrics.ERRORS.labels(refusal.code).inc()
                except Exception as error:
                    # Left without a receipt, this share would stop every courier, and so every team.
                    logger.error("a share of %s failed with %s", sender, type(error).__name__)
                    outcomes[position] = KeeplineError("internal", f"the courier failed with {type(error).__name__}")
            # A receipt would bring back a session that was forgotten meanwhile.
            if (now := self._store.ledger(sender)) is None or now.number != ledger.number:
                outcomes.clear()
                return True
            await self._transport.publish(*shares.receipt(sender, position, outcomes[position]))
            del outcomes[position]
        return not unreachable

    async def _deliver(self, session_log: SessionLog, order: shares.ShareOrder) -> bool:
        """False if the receiver's shard did not answer. It may have the item all the same, so that is no failure."""
        is_large = session_log.item(order.ref.first).bytes > _LARGE_BYTES
        async with self._large if is_large else nullcontext(), self._any:
            event = await anyio.to_thread.run_sync(shares.delivery, session_log, order)
            try:
                await self._transport.publish(*event)
            except KeeplineError as error:
                if error.code != "unavailable":
                    raise
                logger.warning("cannot deliver to %s yet: %s", order.receiver, error.message)
                return False
        return True

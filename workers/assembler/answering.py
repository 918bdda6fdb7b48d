"""Where a request is worked on, so that no session holds up another.

A request is tried in up to three places, and moves on when it passes that place's allowance. A turn, or a page of a
small item, is answered on the event loop. Work that a budget bounds, such as starting a view, goes to a thread. The
rest, such as making the record or the index of a long history, or showing a huge payload, goes to a side process with a
service of its own. There sessions take turns, a slice at a time. The snapshots and the index that it makes are on disk,
so the next request is quick again.
"""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio
import anyio.to_thread

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.service import OnPrompt, Service
from keepline.pipeline.session.allowance import UNLIMITED, Allowance, LongWork
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.shelf import DiskShelf
from keepline.pipeline.store.spaces import StoredSpaces
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import AssembleRequest, ExpandRequest, Request
from keepline.schemas.subjects import Scope
from keepline.workers.assembler.read_your_writes import BEING_WRITTEN
from keepline.workers.runtime import metrics
from keepline.workers.runtime.side_processes import SideProcesses
from keepline.workers.settings import Settings

_IN_THREAD = Allowance(events_behind=1024, items=5000, largest_payload=4 << 20, payload_bytes=32 << 20)
_TURN_ON_LOOP = _IN_THREAD._replace(events_behind=64)
_PAGE_ON_LOOP = Allowance(items=64, payload_bytes=256 << 10)
_SLICE = Allowance(seconds=0.25)
_THREADS = 2
# Sessions that take turns in the side process.
_LONG_AT_ONCE = 16
_SIDE_CACHE_BYTES = 128 << 20
_FLUSH_SECONDS = 1.0


class EarlyReply(NamedTuple):
    """A reply that holds if the session is still as `ledger` has it."""

    ledger: Ledger
    reply: bytes
    tokens: int


class Answerer:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._side_setup = _SideSetup(store.files.path, settings.store.max_bytes, settings.policy)
        self._shelf = DiskShelf(store)
        cache_bytes = settings.assembler.cache_mb << 20
        self.service = Service(store, settings.policy, cache_bytes, self._shelf, StoredSpaces(store))
        self._forgotten = 0
        # Sessions whose views a thread is working on, and those that have work in the side process.
        self._in_thread: dict[Scope, anyio.Event] = {}
        self._aside: WeakValueDictionary[Scope, anyio.Lock] = WeakValueDictionary()
        self._threads = anyio.CapacityLimiter(_THREADS)
        self._long = anyio.Semaphore(_LONG_AT_ONCE)
        self.side = SideProcesses(1)

    async def answer(self, scope: Scope, ledger: Ledger | None, request: Request) -> bytes:
        while scope in self._in_thread:
            await self._in_thread[scope].wait()
            ledger = self._servable(scope)
        if reply := self._answer_on_loop(scope, ledger, request, metrics.observe_prompt):
            return reply
        with suppress(LongWork):
            return await self._answer_in_thread(scope, ledger, request)
        return await self._answer_aside(scope, request)

    def early_reply(self, scope: Scope, request: AssembleRequest) -> EarlyReply | None:
        """The reply for the session as it is stored, if that is quick to make and the session seems to be complete.

        A session that follows another, or is in a space, may yet be given something before its prompt.
        """
        ledger = self._store.ledger(scope)
        if not ledger or ledger.turn or ledger.pending or ledger.waiting or ledger.follows or ledger.space:
            return None
        sizes = []

        def on_prompt(tokens: int, evicted: bool) -> None:
            # An eviction stands even if this reply is not sent, and the next one does not tell of it again.
            metrics.EVICTIONS.inc(evicted)
            sizes.append(tokens)

        # The request itself meets the same error, and reports it.
        with suppress(KeeplineError):
            is_free = ledger.may_be_served and scope not in self._in_thread
            if is_free and (reply := self._answer_on_loop(scope, ledger, request, on_prompt)):
                return EarlyReply(ledger, reply, *sizes)
        return None

    def _answer_on_loop(
        self, scope: Scope, ledger: Ledger | None, request: Request, on_prompt: OnPrompt
    ) -> bytes | None:
        if self.service.is_quick(ledger, request):
            with suppress(LongWork):
                allowance = _PAGE_ON_LOOP if isinstance(request, ExpandRequest) else _TURN_ON_LOOP
                return self.service.answer(scope, ledger, request, allowance, on_prompt)
        return None

    def work_ahead(self, scope: Scope, is_busy: bool) -> None:
        if scope not in self._in_thread:
            self.service.work_ahead(scope, _TURN_ON_LOOP, is_busy)

    async def tidy(self) -> None:
        """Write the snapshots that are due, and drop what is held of forgotten sessions."""
        self._drop_forgotten()
        if self._shelf.due(_FLUSH_SECONDS):
            await anyio.to_thread.run_sync(self._shelf.flush)

    async def save_all(self) -> None:
        self._drop_forgotten()
        self._shelf.flush()

    async def _answer_in_thread(self, scope: Scope, ledger: Ledger | None, request: Request) -> bytes:
        self._in_thread[scope] = anyio.Event()
        try:
            answer = partial(self.service.answer, scope, ledger, request, _IN_THREAD, metrics.observe_prompt)
            return await anyio.to_thread.run_sync(answer, limiter=self._threads)
        finally:
            self._in_thread.pop(scope).set()

    async def _answer_aside(self, scope: Scope, request: Request) -> bytes:
        # One request of a session at a time, so that a caller's retries do not multiply its share.
        async with self._aside.setdefault(scope, anyio.Lock()), self._long:
            # The side process starts from our snapshots.
            await anyio.to_thread.run_sync(self._shelf.flush)
            done = None
            while done is None:
                # The session is looked up each time, since no snapshot is kept of one that has been forgotten.
                done = await self.side.call(_work_a_slice, self._side_setup, scope, self._servable(scope), request)
        reply, prompts = done
        for prompt in prompts:
            metrics.observe_prompt(*prompt)
        return reply

    def _servable(self, scope: Scope) -> Ledger | None:
        """The session as it is now, for a request that has had to wait."""
        if (ledger := self._store.ledger(scope)) and not ledger.may_be_served:
            raise KeeplineError("behind", BEING_WRITTEN)
        return ledger

    def _drop_forgotten(self) -> None:
        if (forgotten := self._store.progress().forgotten) == self._forgotten:
            return
        for cached in self.service.views.cache.values():
            ledger = self._store.ledger(cached.scope)
            if ledger is None or ledger.number != cached.key.session:
                self.service.views.forget(cached.scope)
        self.service.indexes.keep_only(self._store.ledger)
        if self.service.spaces:
            self.service.spaces.drop_all()
        # Work in hand may yet leave a view of a session that is gone. Then this must be done again.
        if not self._in_thread:
            self._forgotten = forgotten


class _SideSetup(NamedTuple):
    path: Path
    max_bytes: int
    policy: Policy


class _SideService:
    """Lives in the side process."""

    def __init__(self, setup: _SideSetup) -> None:
        self.files = StoreFiles(setup.path, write=False, max_bytes=setup.max_bytes)
        store = Store(self.files)
        self.shelf = DiskShelf(store)
        self.service = Service(store, setup.policy, _SIDE_CACHE_BYTES, self.shelf, StoredSpaces(store))


_side_service = cache(_SideService)


def _work_a_slice(
    setup: _SideSetup, scope: Scope, ledger: Ledger | None, request: Request
) -> tuple[bytes, list[tuple[int, bool]]] | None:
    """The reply, and what the metrics want to know of it. None if there is more to do."""
    side = _side_service(setup)
    side.files.follow()
    prompts: list[tuple[int, bool]] = []
    # A slice goes on from the last one's snapshots. Where those cannot be kept, the work is done in one go.
    allowance = _SLICE if side.shelf.is_writable else UNLIMITED
    try:
        return side.service.answer(scope, ledger, request, allowance, lambda *prompt: prompts.append(prompt)), prompts
    except LongWork:
        return None
    finally:
        side.shelf.flush()

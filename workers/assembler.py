"""The assembler worker: it answers requests from its store."""

import asyncio
import itertools
import logging
import time
import traceback
from collections import Counter
from contextlib import suppress
from typing import ClassVar
from weakref import WeakKeyDictionary

import anyio
import anyio.to_thread
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from keepline.pipeline.assemble.follower import Follower
from keepline.pipeline.assemble.prompt import Prompt
from keepline.pipeline.assemble.views import Held
from keepline.pipeline.intake import has_wildcard
from keepline.pipeline.ledger import Ledger
from keepline.pipeline.service import VERBS, Service
from keepline.pipeline.store.checkpoints import Checkpoints, checkpoint_folder
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.schemas import headers, pieces, wire
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.subjects import EVERY_SESSION, Scope, may_answer, verb_of
from keepline.workers import metrics
from keepline.workers.externalizer import TROUBLE_HEADER, commits_subject
from keepline.workers.freshness import Freshness
from keepline.workers.settings import Settings
from keepline.workers.standing import Standing
from keepline.workers.streams import Streams

QUEUE = "assemblers"

_SLOW_AT_ONCE = 4
_CHECKPOINT_SECONDS = 1.0
_REVIEW_SECONDS = 1.0
_REPLACED = "the store was deleted or replaced, and is being opened again"

log = logging.getLogger("keepline")


async def open_when_there(settings: Settings) -> StoreFiles:
    """The externalizer creates the store, and may start later than its assemblers."""
    for attempt in itertools.count():
        try:
            return StoreFiles(settings.store_path, write=False, max_bytes=settings.store.max_bytes)
        except KeeplineError as error:
            if error.code not in ("not_found", "corrupt") or (error.code == "corrupt" and attempt > 40):
                raise
            if attempt % 200 == 100:
                log.warning("waiting for the externalizer: %s", error.message)
            await asyncio.sleep(0.05)
    raise AssertionError


class _MeasuredService(Service):
    """Counts the prompts that are served, and those among them that an eviction has changed."""

    _evictions: ClassVar[WeakKeyDictionary[Follower, int]] = WeakKeyDictionary()

    def view_for(self, ledger: Ledger, request: wire.AssembleRequest) -> tuple[Held, Prompt]:
        held, prompt = super().view_for(ledger, request)
        if type(request) is wire.AssembleRequest:
            metrics.PROMPT_TOKENS.observe(prompt.tokens)
            if (evictions := held.follower.view.evictions) != self._evictions.get(held.follower, 0):
                self._evictions[held.follower] = evictions
                metrics.EVICTIONS.inc()
        return held, prompt


class Assembler:
    def __init__(self, streams: Streams, settings: Settings, files: StoreFiles) -> None:
        self._streams = streams
        self._settings = settings.assembler
        self._store = Store(files)
        self._store_id = self._store.progress().store_id
        self._checkpoints = Checkpoints(checkpoint_folder(files.path), self._store_id)
        self._service = _MeasuredService(self._store, settings.policy, self._settings.cache_mb << 20, self._checkpoints)
        self._standing = Standing(streams, self._store)
        self._freshness = Freshness(streams, self._store, self._standing, self._settings.wait_seconds)
        self._subscriptions: list[Subscription] = []
        self._draining = False
        self._forgotten = 0
        self._in_hand: set[asyncio.Task[None]] = set()
        self._asking: Counter[Scope] = Counter()
        # Sessions whose views a thread is working on.
        self._busy: dict[Scope, asyncio.Event] = {}
        self._slow = anyio.CapacityLimiter(_SLOW_AT_ONCE)

    async def run(self) -> None:
        await self._streams.connection.subscribe(commits_subject(self._store_id), cb=self._on_commit)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_standing())
            while not self._store.files.was_replaced():
                await self._drop_forgotten()
                if self._checkpoints.due(_CHECKPOINT_SECONDS):
                    await anyio.to_thread.run_sync(self._checkpoints.flush)
                await asyncio.sleep(_CHECKPOINT_SECONDS / 4)
            self._draining = True
            await self._leave_queue()
            self._freshness.give_up(_REPLACED)
            if self._in_hand:
                await asyncio.wait(self._in_hand, timeout=1)
            raise KeeplineError("unavailable", f"the store in {self._store.files.path} was deleted or replaced")

    async def drain(self) -> None:
        self._draining = True
        await self._leave_queue()
        while self._in_hand:
            await asyncio.wait(self._in_hand)
        await self._drop_forgotten()
        self._service.checkpoint_all()
        self._checkpoints.flush()

    async def _keep_standing(self) -> None:
        """A node that is not ready takes requests only while no other is, so that callers learn why they wait."""
        standing, vouching = self._standing, None
        while True:
            await standing.review()
            ready = standing.ready and not self._draining
            if vouching and not ready:
                with suppress(nats.errors.Error):
                    await vouching.unsubscribe()
                vouching = None
            if ready or not await standing.another_is_ready():
                await self._join_queue()
            else:
                await self._leave_queue()
            if ready and not vouching:
                vouching = await self._streams.connection.subscribe(standing.subject, QUEUE, cb=self._vouch)
            await asyncio.sleep(_REVIEW_SECONDS if ready else _REVIEW_SECONDS / 5)

    async def _vouch(self, message: Msg) -> None:
        await self._reply(message.reply, b"")

    async def _join_queue(self) -> None:
        if not self._subscriptions and not self._draining:
            for verb in VERBS:
                subject = EVERY_SESSION.subject(verb, self._streams.shard)
                self._subscriptions.append(
                    await self._streams.connection.subscribe(subject, QUEUE, cb=self._on_request)
                )

    async def _leave_queue(self) -> None:
        while self._subscriptions:
            with suppress(nats.errors.Error):
                await self._subscriptions.pop().drain()  # type: ignore[no-untyped-call]

    async def _drop_forgotten(self) -> None:
        if (forgotten := self._store.progress().forgotten) == self._forgotten:
            return
        for held in self._service.views.cache.values():
            ledger = self._store.ledger(held.scope)
            if ledger is None or ledger.number != held.key.session:
                self._service.views.forget(held.scope)
        await anyio.to_thread.run_sync(self._checkpoints.keep_only, self._store.holds)
        # A thread may be about to save a view of such a session.
        if all(self._store.ledger(scope) for scope in self._busy):
            self._forgotten = forgotten

    async def _on_commit(self, message: Msg) -> None:
        self._freshness.obstacle = message.headers.get(TROUBLE_HEADER, "") if message.headers else ""
        scopes = [Scope(*name.split(".")) for name in message.data.decode().split(" ")] if message.data else None
        self._freshness.wake(scopes)
        for scope in scopes or ():
            if self._asking:
                # Requests that wait go before work that nobody has asked for yet.
                await asyncio.sleep(0)
            if scope not in self._busy and scope not in self._asking:
                self._service.fold_ahead(scope)

    async def _on_request(self, message: Msg) -> None:
        scope = Scope.of(message.subject)
        # Any other reply subject would let a caller publish with the worker's rights.
        if not may_answer(message.reply):
            metrics.ERRORS.labels("forbidden").inc()
            return
        limit = self._settings.max_requests
        # One session gets half of the places at most.
        if len(self._in_hand) >= limit or 2 * self._asking[scope] >= limit:
            refusal = f"the assembler takes {limit} requests at once, half of them from one session; try again shortly"
            await self._reply(message.reply, _error_reply(KeeplineError("overloaded", refusal)))
            return
        self._asking[scope] += 1
        task = asyncio.create_task(self._handle(message, scope))
        self._in_hand.add(task)
        task.add_done_callback(self._in_hand.discard)

    async def _handle(self, message: Msg, scope: Scope) -> None:
        began, verb = time.perf_counter(), verb_of(message.subject)
        try:
            reply = await self._answer(message, verb, scope)
        except KeeplineError as error:
            if error.code in ("corrupt", "diverged") and self._store.files.was_replaced():
                error = KeeplineError("behind", _REPLACED)
            elif error.code == "corrupt":
                log.error("%s of %s: %s", verb, scope, error)
            reply = _error_reply(error)
        except Exception as error:
            # The traceback without the exception's text, which may quote a payload.
            log.error(
                "%s failed with %s\n%s", message.subject, type(error), "".join(traceback.format_tb(error.__traceback__))
            )
            reply = _error_reply(KeeplineError("internal", f"the assembler failed with {type(error).__name__}"))
        finally:
            self._asking[scope] -= 1
            if not self._asking[scope]:
                del self._asking[scope]
        await self._reply(message.reply, reply)
        metrics.observe_request(verb, time.perf_counter() - began)

    async def _answer(self, message: Msg, verb: str, scope: Scope) -> bytes:
        if has_wildcard(scope):
            raise bad_request("a request names one agent and one session, with no wildcard")
        if message.headers:
            headers.check_version(headers.own_headers(message.headers))
        request = wire.read_request(message.data, VERBS[verb])
        ledger = await self._freshness.ledger(scope, request.after)
        while scope in self._busy:
            await self._busy[scope].wait()
            ledger = self._store.ledger(scope)
        if self._service.is_quick(ledger, request):
            return self._service.answer(scope, ledger, request)
        return await self._answer_in_thread(scope, ledger, request)

    async def _answer_in_thread(self, scope: Scope, ledger: Ledger | None, request: wire.Request) -> bytes:
        self._busy[scope] = asyncio.Event()
        try:
            return await anyio.to_thread.run_sync(self._service.answer, scope, ledger, request, limiter=self._slow)
        finally:
            self._busy.pop(scope).set()

    async def _reply(self, subject: str, body: bytes) -> None:
        connection = self._streams.connection
        # A caller that cannot be reached asks again.
        with suppress(nats.errors.Error):
            if len(body) <= connection.max_payload:
                await connection.publish(subject, body)
                return
            parts = pieces.split(body, connection.max_payload)
            for number, part in enumerate(parts, 1):
                await connection.publish(subject, part, headers={headers.PART: f"{number}/{len(parts)}"})
                await connection.flush()


def _error_reply(error: KeeplineError) -> bytes:
    metrics.ERRORS.labels(error.code).inc()
    return wire.error_reply(error)

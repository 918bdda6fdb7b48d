"""The assembler worker: it answers requests from its store."""

import asyncio
import itertools
import logging
import traceback
from contextlib import suppress

import anyio
import anyio.to_thread
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from keepline.pipeline.ledger import Ledger
from keepline.pipeline.service import VERBS, Service
from keepline.pipeline.store.checkpoints import Checkpoints
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.schemas import headers, pieces, wire
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import EVERY_SESSION, Scope, verb_of
from keepline.workers.externalizer import commits_subject
from keepline.workers.freshness import Freshness
from keepline.workers.settings import Settings
from keepline.workers.streams import Streams

QUEUE = "assemblers"

_SLOW_AT_ONCE = 4
_CHECKPOINT_SECONDS = 1.0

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


class Assembler:
    def __init__(self, streams: Streams, settings: Settings, files: StoreFiles) -> None:
        self._streams = streams
        self._settings = settings
        self._store = Store(files)
        self._store_id = self._store.progress().store_id
        self._checkpoints = Checkpoints(files.path / "views", self._store_id)
        self._service = Service(self._store, settings.policy, settings.assembler.cache_mb << 20, self._checkpoints)
        self._freshness = Freshness(streams, self._store, settings.assembler.wait_seconds)
        self._subscriptions: list[Subscription] = []
        self._in_hand: set[asyncio.Task[None]] = set()
        # Sessions whose views a thread is working on.
        self._busy: dict[Scope, asyncio.Event] = {}
        self._slow = anyio.CapacityLimiter(_SLOW_AT_ONCE)

    async def run(self) -> None:
        await self._streams.connection.subscribe(commits_subject(self._store_id), cb=self._on_commit)
        await self._join_queue()
        while not self._store.files.was_replaced():
            await asyncio.sleep(_CHECKPOINT_SECONDS / 4)
            if self._checkpoints.due(_CHECKPOINT_SECONDS):
                await anyio.to_thread.run_sync(self._checkpoints.flush)
        await self._leave_queue()
        raise KeeplineError("unavailable", f"the store in {self._store.files.path} was deleted or replaced")

    async def drain(self) -> None:
        await self._leave_queue()
        while self._in_hand:
            await asyncio.wait(self._in_hand)
        self._service.checkpoint_all()
        self._checkpoints.flush()

    async def _join_queue(self) -> None:
        for verb in VERBS:
            subject = EVERY_SESSION.subject(verb, self._streams.shard)
            self._subscriptions.append(await self._streams.connection.subscribe(subject, QUEUE, cb=self._on_request))

    async def _leave_queue(self) -> None:
        while self._subscriptions:
            with suppress(nats.errors.Error):
                await self._subscriptions.pop().drain()  # type: ignore[no-untyped-call]

    async def _on_commit(self, message: Msg) -> None:
        scopes = [Scope(*name.split(".")) for name in message.data.decode().split(" ")] if message.data else None
        self._freshness.wake(scopes)
        for scope in scopes or ():
            if scope not in self._busy:
                self._service.fold_ahead(scope)

    async def _on_request(self, message: Msg) -> None:
        # Any other reply subject would let a caller publish with the worker's rights.
        if not message.reply.startswith("_INBOX."):
            return
        limit = self._settings.assembler.max_requests
        if len(self._in_hand) >= limit:
            refusal = KeeplineError("overloaded", f"the assembler has {limit} requests in hand; try again shortly")
            await self._reply(message.reply, wire.error_reply(refusal))
            return
        task = asyncio.create_task(self._handle(message))
        self._in_hand.add(task)
        task.add_done_callback(self._in_hand.discard)

    async def _handle(self, message: Msg) -> None:
        try:
            reply = await self._answer(message)
        except KeeplineError as error:
            reply = wire.error_reply(error)
        except Exception as error:
            # The traceback without the exception's text, which may quote a payload.
            log.error(
                "%s failed with %s\n%s", message.subject, type(error), "".join(traceback.format_tb(error.__traceback__))
            )
            reply = wire.error_reply(KeeplineError("internal", f"the assembler failed with {type(error).__name__}"))
        await self._reply(message.reply, reply)

    async def _answer(self, message: Msg) -> bytes:
        verb, scope = verb_of(message.subject), Scope.of(message.subject)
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

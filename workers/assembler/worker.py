"""The assembler worker: it answers requests from its store."""

import asyncio
import logging
import time
import traceback
from collections import Counter
from contextlib import suppress

import anyio
import nats.errors
from nats.aio.msg import Msg

from keepline.bus import tracing
from keepline.bus.connection import write_now
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.spaces import StoredSpaces
from keepline.schemas import headers, jsontext, pieces, requests
from keepline.schemas.activity import list_subject
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.headers import TROUBLE_HEADER
from keepline.schemas.passed import PASSED, PassedReply, PassedReport
from keepline.schemas.spaces import SPACE_VERB
from keepline.schemas.subjects import EVERY_SESSION, Scope, commits_subject, has_wildcard, may_answer, verb_of
from keepline.schemas.verbs import PARTITIONED_VERBS, VERBS
from keepline.workers.assembler import relay
from keepline.workers.assembler.answering import Answerer
from keepline.workers.assembler.finding import Finder
from keepline.workers.assembler.followers import Followers
from keepline.workers.assembler.listing import Lister
from keepline.workers.assembler.placement import Placement
from keepline.workers.assembler.probe import ProbeAssembler
from keepline.workers.assembler.read_your_writes import WriteBarrier
from keepline.workers.assembler.readiness import Readiness
from keepline.workers.assembler.request_queue import Handler, RequestQueue
from keepline.workers.assembler.space_shards import SpaceShards
from keepline.workers.assembler.spaces import SpaceRequests
from keepline.workers.jetstream.passed import count_report
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime import metrics
from keepline.workers.runtime.peers import Peers
from keepline.workers.settings import Settings

_TIDY_SECONDS = 0.25
_REVIEW_SECONDS = 1.0
_REPLACED = "the store was deleted or replaced, and is being opened again"

logger = logging.getLogger("keepline")


class Assembler:
    def __init__(self, streams: Streams, settings: Settings, files: StoreFiles, peers: Peers) -> None:
        self._streams = streams
        self._settings = settings.assembler
        self._store = Store(files)
        self._store_id = self._store.progress().store_id
        self.probe = ProbeAssembler(streams, self._store, settings.policy)
        self._answerer = Answerer(self._store, settings)
        self._readiness = Readiness(streams, self._store)
        self._barrier = WriteBarrier(streams, self._store, self._readiness, self._settings.wait_seconds)
        self._placement = Placement(streams, self._barrier)
        stored_spaces = StoredSpaces(self._store)
        self._shards = SpaceShards(streams, settings, stored_spaces, self._barrier, self._answerer)
        in_spaces = SpaceRequests(self._shards, stored_spaces, self._barrier, self._answerer)
        self._followers = Followers(streams, settings.teams, self._barrier.ledger, in_spaces.answer)
        self._peers = peers
        partition = self._settings.partition
        own_verbs = () if partition is None else PARTITIONED_VERBS
        # No other assembler takes these, so they are taken even while this one is not ready.
        self._own_subjects = {EVERY_SESSION.subject(verb, partition) for verb in own_verbs}
        shared = (EVERY_SESSION.subject(verb, streams.shard) for verb in VERBS if verb not in own_verbs)
        self._handlers: dict[str, Handler] = dict.fromkeys([*shared, *self._own_subjects], self._on_request)
        self._finder = Finder(streams, self._store, self._barrier)
        self._handlers |= {EVERY_SESSION.subject(requests.FIND, one): self._on_request for one in (None, streams.shard)}
        self._handlers[EVERY_SESSION.subject(SPACE_VERB, streams.shard)] = self._on_request
        self._handlers[EVERY_SESSION.subject(PASSED)] = self._on_request
        lister = Lister(streams, self._store)
        self._handlers[list_subject(streams.shard)] = lister.on_request
        handlers = {**self._handlers, self._readiness.subject: self._vouch}
        self._queue = RequestQueue(streams.connection, handlers, self._on_request)
        self._draining = False
        self._in_hand = 0
        self._asking: Counter[Scope] = Counter()
        self._wanting_prompts: Counter[Scope] = Counter()

    async def run(self) -> None:
        await self._streams.connection.subscribe(commits_subject(self._store_id), cb=self._on_commit)
        await self._streams.connection.subscribe(relay.relay_subject(self._peers.me), cb=self._on_relayed)
        # nats-py's callback starts a task for each request, and one of anyio's costs several times one of asyncio's.
        async with anyio.create_task_group() as tasks, asyncio.TaskGroup() as self._answering:
            for work in (self._follow_readiness, self.probe.run, self._answerer.side.end_when_idle):
                tasks.start_soon(work)
            while not self._store.files.was_replaced():
                await self._answerer.tidy()
                await anyio.sleep(_TIDY_SECONDS)
            self._draining = True
            await self._queue.take(set())
            self._barrier.give_up(_REPLACED)
            self._shards.stop()
            with anyio.move_on_after(1):
                await self._finish_requests()
            raise KeeplineError("unavailable", f"the store in {self._store.files.path} was deleted or replaced")

    async def drain(self) -> None:
        self._draining = True
        await self._queue.take(set())
        await self._finish_requests()
        self._shards.stop()
        await self._answerer.save_all()

    async def _finish_requests(self) -> None:
        while self._in_hand:
            await anyio.sleep(0.01)

    async def _follow_readiness(self) -> None:
        readiness = self._readiness
        while True:
            await readiness.review()
            if readiness.ready:
                subjects = {*self._handlers, readiness.subject}
            else:
                # Or this assembler would vouch for itself.
                await self._queue.leave(readiness.subject)
                subjects = self._own_subjects if await readiness.another_is_ready() else set(self._handlers)
            await self._queue.take(set() if self._draining else subjects)
            await anyio.sleep(_REVIEW_SECONDS if readiness.ready else _REVIEW_SECONDS / 5)

    async def _vouch(self, message: Msg) -> None:
        await self._reply(message.reply, b"")

    async def _on_commit(self, message: Msg) -> None:
        self._barrier.obstacle = message.headers.get(TROUBLE_HEADER, "") if message.headers else ""
        scopes = [Scope(*name.split(".")) for name in message.data.decode().split(" ")] if message.data else None
        if scopes is None:
            self._store.files.follow()
        self._barrier.wake(scopes)
        # A session that waits for a prompt is brought up to date by that request, whose reply must not wait for more.
        for scope in [scope for scope in scopes or () if not self._wanting_prompts[scope]]:
            if self._in_hand:
                # Requests that wait go before work that nobody has asked for yet.
                await anyio.sleep(0)
            if scope not in self._asking:
                self._answerer.work_ahead(scope, is_busy=self._in_hand > 1)

    async def _on_relayed(self, message: Msg) -> None:
        message.subject = (message.headers or {})[relay.SUBJECT_HEADER]
        await self._on_request(message, may_relay=False)

    async def _on_request(self, message: Msg, may_relay: bool = True) -> None:
        scope = Scope.of(message.subject)
        # Any other reply subject would let a caller publish with the worker's rights.
        if not may_answer(message.reply):
            metrics.ERRORS.labels("forbidden").inc()
            return
        limit = self._settings.max_requests
        # One session gets half of the places at most.
        if self._in_hand >= limit or 2 * self._asking[scope] >= limit:
            refusal = f"the assembler takes {limit} requests at once, half of them from one session; try again shortly"
            await self._reply(message.reply, _error_reply(KeeplineError("overloaded", refusal)))
            return
        self._asking[scope] += 1
        self._in_hand += 1
        self._answering.create_task(self._handle(message, scope, may_relay))

    async def _handle(self, message: Msg, scope: Scope, may_relay: bool) -> None:
        began, verb = time.perf_counter(), verb_of(message.subject)
        try:
            with tracing.continued(f"answer {verb}", "server", message.headers):
                reply = await self._answer(message, verb, scope)
        except KeeplineError as error:
            if error.code in ("corrupt", "diverged") and self._store.files.was_replaced():
                error = KeeplineError("behind", _REPLACED)
            elif error.code == "corrupt":
                logger.error("%s of %s: %s", verb, scope, error)
            reply = _error_reply(error)
            if error.code == "corrupt" and may_relay:
                reply = await relay.ask_other_replicas(self._streams.requester, self._peers, message) or reply
        except Exception as error:
            # The traceback without the exception's text, which may quote a payload.
            logger.error(
                "%s failed with %s\n%s", message.subject, type(error), "".join(traceback.format_tb(error.__traceback__))
            )
            reply = _error_reply(KeeplineError("internal", f"the assembler failed with {type(error).__name__}"))
        finally:
            self._asking[scope] -= 1
            if not self._asking[scope]:
                del self._asking[scope]
        await self._reply(message.reply, reply)
        self._in_hand -= 1
        metrics.observe_request(verb, time.perf_counter() - began)

    async def _answer(self, message: Msg, verb: str, scope: Scope) -> bytes:
        if has_wildcard(scope):
            raise bad_request("a request names one agent and one session, with no wildcard")
        if message.headers:
            headers.check_version(headers.own_headers(message.headers))
        if verb == requests.FIND:
            return await self._finder.answer(message.subject, message.data)
        if verb == PASSED:
            await count_report(self._streams, scope.agent, requests.read_request(message.data, PassedReport))
            return jsontext.dumps(PassedReply())
        if verb == SPACE_VERB:
            return await self._shards.answer(scope, message.data)
        request = requests.read_request(message.data, VERBS[verb])
        await self._placement.check(scope)
        if type(request) is not requests.AssembleRequest:
            return await self._followers.answer(scope, await self._barrier.ledger(scope, request.after), request)
        self._wanting_prompts[scope] += 1
        try:
            return await self._prompt(scope, request)
        finally:
            self._wanting_prompts[scope] -= 1
            if not self._wanting_prompts[scope]:
                del self._wanting_prompts[scope]

    async def _prompt(self, scope: Scope, request: requests.AssembleRequest) -> bytes:
        """An idle assembler makes the reply while JetStream says whether the store has all of the session."""
        early = None

        def answer_early() -> None:
            nonlocal early
            early = self._answerer.early_reply(scope, request)

        ledger = await self._barrier.ledger(scope, request.after, answer_early if self._in_hand == 1 else None)
        if early and early.ledger == ledger:
            metrics.PROMPT_TOKENS.observe(early.tokens)
            return early.reply
        return await self._followers.answer(scope, ledger, request)

    async def _reply(self, subject: str, body: bytes) -> None:
        connection = self._streams.connection
        # A caller that cannot be reached asks again.
        with suppress(nats.errors.Error):
            if len(body) <= connection.max_payload:
                await connection.publish(subject, body)
                if self._in_hand == 1:
                    write_now(connection)
                return
            parts = list(pieces.split(body, connection.max_payload))
            for number, part in enumerate(parts, 1):
                await connection.publish(subject, part, headers={headers.PART: f"{number}/{len(parts)}"})
                await connection.flush()


def _error_reply(error: KeeplineError) -> bytes:
    metrics.ERRORS.labels(error.code).inc()
    return requests.error_reply(error)

"""Asking every shard about a space, and answering for this one."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any, Generic, NamedTuple, TypeVar

import anyio
import anyio.to_thread
import msgspec
from msgspec.structs import replace

from keepline.bus.requester import NoAnswer
from keepline.bus.transport import Transport, read_reply
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.spaces import brief_checks
from keepline.pipeline.spaces.members import Space, sharers_of
from keepline.pipeline.store.holders import HolderSearch
from keepline.pipeline.store.spaces import StoredSpaces, handle_of
from keepline.schemas import headers, jsontext, spaces
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.subjects import Scope, unescape
from keepline.workers.assembler.answering import Answerer
from keepline.workers.assembler.read_your_writes import WriteBarrier
from keepline.workers.jetstream.listing import list_shards
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import Settings

Reply = TypeVar("Reply")

# Below the time after which a client asks again. Work that takes longer goes on, so a later request finds it done.
PATIENCE_SECONDS = 4.0
_SHARDS_KNOWN_SECONDS = 10.0
_BUSY_SECONDS = 2.0
_MOST_JOBS, _WITHDRAWN_AT_ONCE = 256, 16
_THE_CALLERS_FAULT = ("bad_request", "not_found")

_decode = msgspec.json.Decoder(spaces.AnySpaceRequest).decode


class Replies(NamedTuple, Generic[Reply]):
    found: list[Reply]
    # Why a shard gave none.
    failures: list[str]


class SpaceShards:
    def __init__(
        self, streams: Streams, settings: Settings, store: StoredSpaces, barrier: WriteBarrier, answerer: Answerer
    ) -> None:
        self._streams, self._settings, self._store = streams, settings, store
        self._barrier, self._answerer = barrier, answerer
        self._transport = Transport(streams.connection, PATIENCE_SECONDS)
        self._holders = HolderSearch(store)
        self._jobs: set[asyncio.Task[Any]] = set()
        self._others: list[int] = []
        self._listed_at = -_SHARDS_KNOWN_SECONDS

    async def others(self) -> list[int]:
        if self._streams.shard is not None and time.monotonic() > self._listed_at + _SHARDS_KNOWN_SECONDS:
            listed = await list_shards(self._streams)
            self._others = [shard for shard in listed if shard is not None and shard != self._streams.shard]
            self._listed_at = time.monotonic()
        return self._others

    async def ask(
        self, agent: str, request: spaces.SpaceRequest, shape: type[Reply], own: Ledger | None = None
    ) -> Replies[Reply]:
        """This shard's reply comes first. `own` is the session that asks, if it is to be searched too."""
        asked = [self._here(agent, request, own), *(self._there(agent, request, one) for one in await self.others())]
        replies = Replies[Reply]([], [])
        for outcome in await asyncio.gather(*asked, return_exceptions=True):
            try:
                if isinstance(outcome, BaseException):
                    raise outcome
                replies.found.extend([read_reply(outcome, shape)] if outcome else [])
            except KeeplineError as error:
                if error.code in _THE_CALLERS_FAULT:
                    raise
                replies.failures.append(error.message)
        return replies

    async def answer(self, scope: Scope, body: bytes) -> bytes:
        try:
            request = _decode(body)
        except msgspec.MsgspecError as error:
            raise bad_request(f"this is no request about a space: {error}") from None
        return await self._here(scope.agent, request, None)

    def start(self, work: Coroutine[Any, Any, Reply]) -> asyncio.Task[Reply]:
        """It goes on whether or not anybody waits for it."""
        if len(self._jobs) >= _MOST_JOBS:
            work.close()
            raise KeeplineError("overloaded", f"the assembler works on {_MOST_JOBS} requests about spaces already")
        self._jobs.add(job := asyncio.create_task(work))
        job.add_done_callback(self._end)
        return job

    def stop(self) -> None:
        for job in self._jobs:
            job.cancel()

    async def publish(self, ledger: Ledger, brief: spaces.Brief) -> int:
        """Raises `conflict` if the session has moved on, so that two assemblers never give it two briefs."""
        return await self._transport.publish(ledger.scope, jsontext.dumps(brief), {headers.KIND: "brief"}, ledger.seq)

    def _end(self, job: asyncio.Task[Any]) -> None:
        self._jobs.discard(job)
        # Whoever waited has had the error. Asking for it keeps asyncio from logging it with its text.
        if not job.cancelled():
            job.exception()

    async def _there(self, agent: str, request: spaces.SpaceRequest, shard: int) -> bytes:
        subject = spaces.scope_of(agent, request.space).subject(spaces.SPACE_VERB, shard)
        try:
            return await self._streams.requester.ask(subject, jsontext.dumps(request), None, PATIENCE_SECONDS + 0.5)
        except NoAnswer as silence:
            streams = self._streams.of_shard(shard)
            # A shard that was retired has no assembler, and no sessions either.
            if silence.timed_out or await streams.last_seq(streams.events, streams.event_subjects):
                raise KeeplineError("behind", f"shard {shard} does not answer") from None
            return b""

    async def _here(self, agent: str, request: spaces.SpaceRequest, own: Ledger | None) -> bytes:
        job = self.start(self._work(agent, request, own))
        done, _ = await asyncio.wait([job], timeout=PATIENCE_SECONDS)
        if not done:
            raise KeeplineError("behind", spaces.STILL_READING)
        return job.result()

    async def _work(self, agent: str, request: spaces.SpaceRequest, own: Ledger | None) -> bytes:
        await self._barrier.all_sessions()
        if isinstance(request, spaces.WithdrawBriefs):
            return jsontext.dumps(await self._withdraw(request))
        sharers = sharers_of(request.space, unescape(agent), self._settings.spaces, self._settings.teams)
        space = Space(request.space, agent, sharers)
        if isinstance(request, spaces.CheckSources):
            # This comes before every prompt, so it neither lists the space nor waits for a thread.
            for handle in {source.handle for source in request.sources}:
                await self._settle(space, handle)
            return jsontext.dumps(brief_checks.check(self._store, space, request.sources))
        await self._settle(space, request.handle if isinstance(request, spaces.ReadOther) else "")
        if isinstance(request, spaces.FindHolders):
            return jsontext.dumps(
                await anyio.to_thread.run_sync(self._holders.page, agent, replace(request, sharers=sharers))
            )
        scope = own.scope if own else spaces.scope_of(agent, request.space)
        return await self._answerer.answer(scope, own, replace(request, sharers=sharers))

    async def _settle(self, space: Space, handle: str) -> None:
        """Until the sessions have all that was published to them. One that is stuck does not hold up the others."""
        with anyio.move_on_after(_BUSY_SECONDS):
            for ledger in self._store.busy(space, handle):
                await self._barrier.ledger(ledger.scope, ledger.seq)

    async def _withdraw(self, request: spaces.WithdrawBriefs) -> spaces.Withdrawn:
        withdrawn = spaces.Withdrawn()
        may_quote = self._store.may_quote
        for listed in await anyio.to_thread.run_sync(may_quote, request.space, request.handle, request.last):
            if len(withdrawn.sessions) == _WITHDRAWN_AT_ONCE:
                break
            while handle_of(listed.scope) != request.handle:
                ledger = await self._barrier.ledger(listed.scope, None)
                if ledger is None or request.handle not in ledger.quoted:
                    break
                try:
                    await self.publish(ledger, brief_checks.withdrawal(ledger, self._store.log(ledger)))
                except KeeplineError as error:
                    if error.code != "conflict":
                        raise
                else:
                    withdrawn.sessions.append(ledger.scope)
                    break
        return withdrawn

"""Read your writes: a request waits until the store holds all that its session had published.

A request may name, in `after`, the sequence that it must reflect. Otherwise the stream's leader is asked for the
session's last one. The request then sleeps until the externalizer announces a commit for its session, and looks again.
It gets `behind` if that takes too long, and `diverged` if the log is not the one that the store was built from.
"""

import time
from collections.abc import Callable, Iterable

from keepline.bus.requester import NoAnswer
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope
from keepline.workers.assembler.readiness import Readiness
from keepline.workers.jetstream.streams import Streams
from keepline.workers.jetstream.wakeup import Wakeup

BEING_WRITTEN = "the session is being written anew, by an erase, a restore or a reshard"
# Only for a wake-up that was lost, or a sequence that belongs to another session.
_LOOK_AGAIN_SECONDS = 0.25


class WriteBarrier:
    def __init__(self, streams: Streams, store: Store, readiness: Readiness, wait_seconds: float) -> None:
        # What keeps the externalizer from committing, as it last said.
        self.obstacle = ""
        self._closed = ""
        self._readiness = readiness
        self._streams = streams
        self._store = store
        self._wait_seconds = wait_seconds
        self._waiting: dict[Scope, Wakeup] = {}
        self._any_commit = Wakeup()

    def wake(self, scopes: Iterable[Scope] | None) -> None:
        self._any_commit.notify()
        for scope in list(self._waiting) if scopes is None else scopes:
            if wakeup := self._waiting.get(scope):
                wakeup.notify()

    def give_up(self, reason: str) -> None:
        """Answer `behind` to all who wait: this store will get no further."""
        self._closed = reason
        self.wake(None)

    async def ledger(
        self, scope: Scope, after: int | None, meanwhile: Callable[[], None] | None = None
    ) -> Ledger | None:
        """The session, once it reflects `after` or, without that, its last event in the stream.

        `meanwhile` is called if the stream has to be asked, while its answer is on the way.
        """
        try:
            return await self._settled(scope, after, meanwhile)
        except NoAnswer as silence:
            raise KeeplineError("behind", f"JetStream cannot say what the session's last event is: {silence}") from None

    async def all_sessions(self) -> None:
        """Until the store has read every event that the stream holds now, tagged or not."""
        deadline = time.monotonic() + self._wait_seconds
        seq = await self._streams.last_seq(self._streams.events, self._streams.event_subjects)
        while self._store.progress().events.seq < seq:
            if self._closed:
                raise KeeplineError("behind", self._closed)
            if time.monotonic() >= deadline:
                raise self._behind(seq)
            await self._any_commit.wait(_LOOK_AGAIN_SECONDS)

    async def _settled(self, scope: Scope, after: int | None, meanwhile: Callable[[], None] | None) -> Ledger | None:
        deadline = time.monotonic() + self._wait_seconds
        if self._readiness.in_doubt:
            await self._readiness.check_history()
        seq, is_last = (await self._last_seq(scope, meanwhile), True) if after is None else (after, False)
        while True:
            settled, ledger = self._store.settled(scope, seq)
            # A session that neither history knows is the same in both.
            if (error := self._readiness.divergence.error) and (seq or ledger):
                if self._store.files.was_replaced():
                    raise KeeplineError("behind", "the store was restored, and is being opened again")
                raise KeeplineError(error.code, error.message)
            if settled:
                stored = ledger.seq if ledger else 0
                if not is_last or stored == seq or seq < stored <= await self._last_seq(scope):
                    return ledger
                # The store and the log disagree: the session is being forgotten, or the log is another.
                await self._readiness.check_history()
                seq, is_last = await self._streams.end(self._streams.events), False
            elif self._closed:
                raise KeeplineError("behind", self._closed)
            elif time.monotonic() >= deadline:
                if (ledger and not ledger.may_be_served) or self._store.awaits_a_copy(scope):
                    raise KeeplineError("behind", BEING_WRITTEN)
                raise self._behind(seq)
            else:
                await self._next_commit(scope)

    async def _last_seq(self, scope: Scope, meanwhile: Callable[[], None] | None = None) -> int:
        streams = self._streams
        return await streams.last_seq(streams.events, scope.subject("events", streams.shard), meanwhile)

    async def _next_commit(self, scope: Scope) -> None:
        wakeup = self._waiting.setdefault(scope, Wakeup())
        try:
            await wakeup.wait(_LOOK_AGAIN_SECONDS)
        finally:
            if not wakeup.is_awaited:
                del self._waiting[scope]

    def _behind(self, seq: int) -> KeeplineError:
        reached = self._store.progress().events.seq
        cause = self.obstacle or (
            f"the store has read the log up to sequence {reached} of {seq}; is its externalizer running?"
            if reached < seq
            else "an event of this session has no tag yet; is a classifier running?"
        )
        return KeeplineError("behind", f"after {self._wait_seconds:g} s, {cause}")

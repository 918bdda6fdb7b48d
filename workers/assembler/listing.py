"""Answering an operator's request for the list of sessions."""

from contextlib import suppress

import anyio
import anyio.to_thread
import msgspec
import nats.errors
from nats.aio.msg import Msg

from keepline.pipeline.queries.steps import Tallies
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.store.layout import scope_key
from keepline.pipeline.store.listing import ledger_page
from keepline.pipeline.store.reader import Store
from keepline.schemas.activity import Activity, Listed, ListReply, ListRequest
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope, may_answer
from keepline.workers.jetstream.streams import Streams

_CATCH_UP_SECONDS = 2.0
_LOOK_UPS_AT_ONCE = 32


class Lister:
    """Its subscription hands it one request at a time, so listing never takes more than one thread."""

    def __init__(self, streams: Streams, store: Store, tallies: Tallies) -> None:
        self._streams = streams
        self._store = store
        self._tallies = tallies

    async def on_request(self, message: Msg) -> None:
        if not may_answer(message.reply):
            return
        try:
            reply = await self._page(msgspec.msgpack.decode(message.data, type=ListRequest))
        except (KeeplineError, msgspec.MsgspecError) as error:
            reply = ListReply(error=str(error))
        with suppress(nats.errors.Error):
            await self._streams.connection.publish(message.reply, msgspec.msgpack.encode(reply))

    async def _page(self, request: ListRequest) -> ListReply:
        # A list that is a moment old is better than none.
        with anyio.move_on_after(_CATCH_UP_SECONDS):
            while request.after and self._store.complete_through()[0] < request.after:
                await anyio.sleep(0.02)
        reply, undated = await anyio.to_thread.run_sync(self._read, request)
        for start in range(0, len(undated), _LOOK_UPS_AT_ONCE):
            async with anyio.create_task_group() as tasks:
                for activity, seq in undated[start : start + _LOOK_UPS_AT_ONCE]:
                    tasks.start_soon(self._date, activity, seq)
        return reply

    def _read(self, request: ListRequest) -> tuple[ListReply, list[tuple[Activity, int]]]:
        """A page, and those in it that were stored without a time, each with its newest sequence."""
        ledgers, following = ledger_page(self._store, request.cursor, lambda one: request.agent in ("*", one.agent))
        sessions, undated = list[Listed](), list[tuple[Activity, int]]()
        room = self._streams.connection.max_payload * 3 // 4
        for ledger in ledgers:
            if (activity := self._activity(ledger)) is None:
                continue
            listed = Listed(ledger.agent, ledger.session, ledger.waiting, len(ledger.rejected), activity)
            if (room := room - len(msgspec.msgpack.encode(listed))) < 0 and sessions:
                return ListReply(sessions, scope_key(Scope(ledger.agent, ledger.session))), undated
            sessions.append(listed)
            if not activity.stored_ms:
                undated.append((activity, ledger.seq))
        return ListReply(sessions, following), undated

    def _activity(self, ledger: Ledger) -> Activity | None:
        """None for a session that is forgotten or found damaged while its events are counted."""
        with suppress(KeeplineError):
            return self._tallies.of(ledger, self._store.log(ledger)).activity
        return None

    async def _date(self, activity: Activity, seq: int) -> None:
        with suppress(KeeplineError):
            if stored := await self._streams.get(self._streams.events, seq=seq):
                activity.active_ms = activity.stored_ms = stored.time_ns // 1_000_000

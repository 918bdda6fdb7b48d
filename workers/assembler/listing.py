"""Answering an operator's request for the list of sessions."""

from contextlib import suppress

import anyio
import anyio.to_thread
import msgspec
import nats.errors
from nats.aio.msg import Msg

from keepline.pipeline.queries.fleet import listed
from keepline.pipeline.store.listing import ledger_page
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import scope_key
from keepline.schemas.activity import Listed, ListReply, ListRequest
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import may_answer
from keepline.workers.jetstream.streams import Streams

_CATCH_UP_SECONDS = 2.0


class Lister:
    """Its subscription hands it one request at a time, so listing never takes more than one thread."""

    def __init__(self, streams: Streams, store: Store) -> None:
        self._streams = streams
        self._store = store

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
        return await anyio.to_thread.run_sync(self._read, request)

    def _read(self, request: ListRequest) -> ListReply:
        ledgers, following = ledger_page(self._store, request.cursor, lambda one: request.agent in ("*", one.agent))
        sessions, room = list[Listed](), self._streams.connection.max_payload * 3 // 4
        for ledger in ledgers:
            session = listed(ledger, self._store.log(ledger))
            if (room := room - len(msgspec.msgpack.encode(session))) < 0 and sessions:
                return ListReply(sessions, scope_key(ledger.scope))
            sessions.append(session)
        return ListReply(sessions, following)

"""Answering `find`. An agent's sessions are spread over the shards, so the assembler that is asked asks the others."""

import asyncio

from keepline.bus.requester import NoAnswer
from keepline.bus.transport import read_reply
from keepline.pipeline.store.paths import BEING_COPIED, ERASED, sessions_with
from keepline.pipeline.store.reader import Store
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import FIND, FindReply, FindRequest, read_request
from keepline.schemas.subjects import Scope, unescape
from keepline.workers.assembler.read_your_writes import WriteBarrier
from keepline.workers.jetstream.listing import list_shards
from keepline.workers.jetstream.streams import Streams

# Sessions with one key have had the same conversation so far, so any of them will do.
_SESSIONS_A_KEY = 4
_SESSIONS_WITH_ERASURES = 10_000
_OTHER_SHARD_SECONDS = 4.5


class Finder:
    def __init__(self, streams: Streams, store: Store, barrier: WriteBarrier) -> None:
        self._streams, self._store, self._barrier = streams, store, barrier

    async def answer(self, subject: str, body: bytes) -> bytes:
        """A subject that ends in a shard's number asks for that shard alone."""
        scope, request = Scope.of(subject), read_request(body, FindRequest)
        try:
            await self._barrier.all_sessions()
            replies = [self._here(scope.agent, request)]
            if self._streams.shard is not None and subject == scope.subject(FIND):
                others = [
                    shard for shard in await list_shards(self._streams) if shard not in (None, self._streams.shard)
                ]
                replies += await asyncio.gather(*(self._ask(scope.subject(FIND, shard), body) for shard in others))
        except NoAnswer as silence:
            raise KeeplineError("behind", f"not every shard can be searched for the session: {silence}") from None
        found: dict[str, list[str]] = {}
        for reply in replies:
            for key, names in reply.sessions.items():
                found.setdefault(key, []).extend(names)
        return jsontext.dumps(FindReply(found, [erased for reply in replies for erased in reply.erased]))

    def _here(self, agent: str, request: FindRequest) -> FindReply:
        files = self._store.files
        with files.read() as txn:
            if sessions_with(txn, files.tables, agent, BEING_COPIED, 1):
                raise KeeplineError("behind", "one of the agent's sessions is being restored, or having a value erased")
            found = {key: sessions_with(txn, files.tables, agent, key, _SESSIONS_A_KEY) for key in request.keys}
            with_erasures = sessions_with(
                txn, files.tables, agent, ERASED, _SESSIONS_WITH_ERASURES if request.erased else 0
            )
        names = {key: [unescape(one.session) for one in ledgers] for key, ledgers in found.items() if ledgers}
        return FindReply(names, list({one.salt: one for ledger in with_erasures for one in ledger.erased}.values()))

    async def _ask(self, subject: str, body: bytes) -> FindReply:
        try:
            return read_reply(await self._streams.requester.ask(subject, body, None, _OTHER_SHARD_SECONDS), FindReply)
        except NoAnswer as silence:
            if silence.timed_out:
                raise
            # It has no assembler, as a shard that was retired has not, so none of its sessions could go on.
            return FindReply({})

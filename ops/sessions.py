"""Every session of a deployment. The log says which there are, and each shard's assemblers what they have done."""

from typing import NamedTuple

import anyio
import msgspec

from keepline.bus.requester import NoAnswer
from keepline.pipeline.prices import Prices
from keepline.pipeline.queries.fleet import Row, describe_listed
from keepline.pipeline.queries.passed import PassedRow
from keepline.schemas.activity import Listed, ListReply, ListRequest, list_subject
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope, escape, unescape
from keepline.workers.jetstream.listing import list_shards, sessions_in
from keepline.workers.jetstream.passed import list_passed
from keepline.workers.jetstream.streams import Streams, is_no_stream

_PAGE_SECONDS = 15.0
_decode_reply = msgspec.msgpack.Decoder(ListReply).decode


class Fleet(NamedTuple):
    rows: list[Row]
    # The requests that a gateway passed through. Their counts name no session.
    passed: list[PassedRow]
    # Why some rows have only their names, or are missing.
    problems: list[str]


async def list_fleet(streams: Streams, prices: Prices, agent: str | None = None) -> Fleet:
    fleet, pattern = Fleet([], [], []), Scope("*" if agent is None else escape(agent), "*")
    async with anyio.create_task_group() as tasks:
        for shard in await list_shards(streams):
            tasks.start_soon(_add_shard, fleet, streams.of_shard(shard), pattern, prices)
    try:
        fleet.passed.extend(await list_passed(streams, agent))
    except KeeplineError as error:
        if not is_no_stream(error):
            fleet.problems.append(f"the requests that passed through cannot be listed: {error}")
    return fleet


async def _add_shard(fleet: Fleet, streams: Streams, pattern: Scope, prices: Prices) -> None:
    where = "" if streams.shard is None else f"shard {streams.shard}: "
    try:
        logged = await sessions_in(streams, streams.shard, pattern)
    except KeeplineError as error:
        fleet.problems.append(f"{where}the log's sessions cannot be listed: {error}")
        return
    rows = {scope: Row(unescape(scope.agent), unescape(scope.session), count) for scope, count in logged.items()}
    fleet.rows.extend(rows.values())
    try:
        request: ListRequest | None = ListRequest(pattern.agent, after=await streams.end(streams.events))
        while request and rows:
            listed, request = await _page(streams, request)
            for one in listed:
                if row := rows.get(Scope(one.agent, one.session)):
                    describe_listed(row, one, prices)
    except KeeplineError as error:
        fleet.problems.append(f"{where}no assembler gave the sessions' figures, so they are unknown: {error}")


async def _page(streams: Streams, request: ListRequest) -> tuple[list[Listed], ListRequest | None]:
    body = msgspec.msgpack.encode(request)
    reply = _decode_reply(await streams.requester.ask(list_subject(streams.shard), body, None, _PAGE_SECONDS))
    if reply.error:
        raise NoAnswer(reply.error)
    return reply.sessions, ListRequest(request.agent, reply.next) if reply.next else None

"""Taking a session's words out of other sessions' briefs, recall and shares, as it is forgotten or erased."""

import hashlib
from contextlib import suppress
from functools import partial

from keepline.bus.transport import read_reply
from keepline.pipeline.formats.bodies import read_brief
from keepline.pipeline.session.copies import read_withdrawal
from keepline.pipeline.session.membership import space_in
from keepline.pipeline.store.spaces import handle_of
from keepline.schemas import headers, jsontext, spaces
from keepline.schemas.bodies import Recipient, Withdrawal
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import State
from keepline.schemas.stream_messages import StreamMessage
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.erase import erase
from keepline.workers.jetstream.forget import forget
from keepline.workers.jetstream.holders import ASK_SECONDS, ask_about_space, copies_of, receivers_of
from keepline.workers.jetstream.listing import list_shards
from keepline.workers.jetstream.session import SessionInLog
from keepline.workers.jetstream.streams import Streams, through_election

# For each shard, the sequence from which stores no longer have what was removed.
Tombstones = dict[int | None, int]


async def forget_everywhere(
    session: SessionInLog, *, if_last: int | None = None, erase: bool = True, with_shares: bool = False
) -> Tombstones:
    """`forget`, with the copies. It is empty if the session has moved on from `if_last`, and so was kept.

    The copies go first, since afterwards nothing says which space the session was in, or whom it shared with.
    """
    space, receivers = await space_of(session), await receivers_of(session) if with_shares else []
    tombstones = await _clear_copies(session, space, receivers)
    if not (own := await forget(session, if_last=if_last, erase=erase)):
        return {}
    # A session that is in use may have been given a new brief meanwhile, or have recalled from this one again.
    return newest(tombstones, {session.streams.shard: own}, await _clear_copies(session, space, receivers))


def quiet_since_ms(last: StreamMessage) -> int:
    """When a session with this last message was last active."""
    kind, stated = last.headers.get(headers.KIND), 0
    with suppress(KeeplineError):
        if kind in ("brief", "withdraw"):
            stated = (read_brief if kind == "brief" else read_withdrawal)(last.body).quiet_since_ms
    return stated or last.time_ns // 1_000_000


def newest(*several: Tombstones) -> Tombstones:
    return {shard: max(one.get(shard, 0) for one in several) for tombstones in several for shard in tombstones}


async def space_of(session: SessionInLog) -> str:
    """An assembler knows at once. The log knows too, so a session that is in no space can go while they are down."""
    with suppress(KeeplineError):
        reply = await session.streams.requester.ask(session.scope.subject("state"), b"{}", None, ASK_SECONDS)
        return read_reply(reply, State).space or ""
    async for event in session.events(0):
        if space := space_in(event.headers, event.body):
            return space
    return ""


async def clear_briefs(session: SessionInLog, space: str) -> Tombstones:
    """Each session that quotes this one is written anew, and gets another brief with its next prompt."""
    tombstones: Tombstones = {}
    for shard in await list_shards(session.streams) if space else ():
        streams, last = session.streams.of_shard(shard), None
        while withdrawn := await _withdraw(streams, session.scope, space, last):
            for last in withdrawn:
                tombstones = newest(tombstones, {shard: await erase(SessionInLog(streams, Scope(*last)))})
    return tombstones


async def _clear_copies(session: SessionInLog, space: str, receivers: list[Recipient]) -> Tombstones:
    tombstones = await clear_briefs(session, space)
    # A copy that was passed on is found through the one before it, so it goes first in case this is cut short.
    for holder, refs in reversed(await copies_of(session, space, receivers)):
        if last := await holder.last_message():
            body = jsontext.dumps(Withdrawal(refs, quiet_since_ms(last)))
            subject, own = holder.scope.subject("events"), {headers.KIND: "withdraw"}
            await through_election(partial(holder.streams.publish, subject, body, own))
            tombstone = await erase(holder, withdrawal=hashlib.sha256(body).hexdigest())
            tombstones = newest(tombstones, {holder.streams.shard: tombstone})
    return tombstones


async def _withdraw(streams: Streams, scope: Scope, space: str, last: tuple[str, str] | None) -> list[tuple[str, str]]:
    asked = spaces.WithdrawBriefs(space=space, handle=handle_of(scope), last=last)
    withdrawn = await ask_about_space(streams, scope.agent, asked, spaces.Withdrawn)
    return withdrawn.sessions if withdrawn else []

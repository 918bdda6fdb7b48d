"""Taking a session's words out of the briefs of the other sessions in its space, before it is forgotten or erased."""

from contextlib import suppress

from keepline.bus.requester import NoAnswer
from keepline.bus.retry import retry
from keepline.bus.transport import read_reply
from keepline.pipeline.session.membership import space_in
from keepline.pipeline.store.spaces import handle_of
from keepline.schemas import jsontext, spaces
from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.requests import State
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.erase import erase
from keepline.workers.jetstream.forget import forget
from keepline.workers.jetstream.listing import list_shards
from keepline.workers.jetstream.session import SessionInLog
from keepline.workers.jetstream.streams import Streams

_ASK_SECONDS, _RETRY_SECONDS = 5.0, 15.0

# For each shard, the sequence from which stores no longer have what was removed.
Tombstones = dict[int | None, int]


async def forget_everywhere(session: SessionInLog, *, if_last: int | None = None, erase: bool = True) -> Tombstones:
    """`forget`, with the briefs. It is empty if the session has moved on from `if_last`, and so was kept.

    The briefs go first, since afterwards nothing says which space the session was in.
    """
    space = await space_of(session)
    tombstones = await clear_briefs(session, space)
    if not (own := await forget(session, if_last=if_last, erase=erase)):
        return {}
    # A session that is in use has been given a new brief meanwhile, which may quote this one again.
    return newest(tombstones, {session.streams.shard: own}, await clear_briefs(session, space))


def newest(*several: Tombstones) -> Tombstones:
    return {shard: max(one.get(shard, 0) for one in several) for tombstones in several for shard in tombstones}


async def space_of(session: SessionInLog) -> str:
    """An assembler knows at once. The log knows too, so a session that is in no space can go while they are down."""
    with suppress(KeeplineError):
        reply = await session.streams.requester.ask(session.scope.subject("state"), b"{}", None, _ASK_SECONDS)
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


async def _withdraw(streams: Streams, scope: Scope, space: str, last: tuple[str, str] | None) -> list[tuple[str, str]]:
    if not await streams.last_seq(streams.events, streams.event_subjects):
        return []
    subject = spaces.scope_of(scope.agent, space).subject(spaces.SPACE_VERB, streams.shard)
    body = jsontext.dumps(spaces.WithdrawBriefs(space=space, handle=handle_of(scope), last=last))

    async def attempt() -> spaces.Withdrawn:
        return read_reply(await streams.requester.ask(subject, body, None, _ASK_SECONDS), spaces.Withdrawn)

    try:
        return (await retry(attempt, _RETRY_SECONDS, _may_pass)).sessions
    except KeeplineError as error:
        where = "" if streams.shard is None else f" on shard {streams.shard}"
        cause = f"briefs in the space {quoted(space)} may quote the session, and no assembler{where} took them back"
        raise KeeplineError("unavailable", f"{cause}: {error.message}. Try again when one runs") from None


def _may_pass(error: KeeplineError) -> bool:
    return isinstance(error, NoAnswer) or error.code in ("behind", "overloaded")

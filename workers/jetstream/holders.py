"""Finding the other sessions that hold something of a session, on whichever shards they are."""

from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from keepline.bus.requester import NoAnswer
from keepline.bus.retry import retry
from keepline.bus.transport import read_reply
from keepline.pipeline.session import copies
from keepline.pipeline.session.intake import LoggedEvent
from keepline.pipeline.store.spaces import handle_of
from keepline.schemas import jsontext, spaces
from keepline.schemas.bodies import Recipient
from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.subjects import Scope, has_wildcard, unescape
from keepline.workers.jetstream.erase import read_cleaned
from keepline.workers.jetstream.forget import find_session
from keepline.workers.jetstream.listing import list_shards
from keepline.workers.jetstream.session import SessionInLog
from keepline.workers.jetstream.streams import Streams

Reply = TypeVar("Reply")

ASK_SECONDS = 5.0
# Work on a space cannot do without an assembler. Other work goes on, and says what it could not look for.
_RETRY_SECONDS, _RETRY_SECONDS_WITHOUT_A_SPACE = 15.0, 2.0


async def ask_about_space(streams: Streams, agent: str, asked: spaces.SpaceRequest, shape: type[Reply]) -> Reply | None:
    """An answer from the shard of `streams`. None if that has no sessions, as a retired one has not."""
    if not await streams.last_seq(streams.events, streams.event_subjects):
        return None
    subject = spaces.scope_of(agent, asked.space).subject(spaces.SPACE_VERB, streams.shard)

    async def attempt() -> Reply:
        return read_reply(await streams.requester.ask(subject, jsontext.dumps(asked), None, ASK_SECONDS), shape)

    try:
        return await retry(attempt, _RETRY_SECONDS if asked.space else _RETRY_SECONDS_WITHOUT_A_SPACE, _may_pass)
    except KeeplineError as error:
        where = "" if streams.shard is None else f" on shard {streams.shard}"
        others = f"other sessions of the space {quoted(asked.space)}" if asked.space else "other sessions"
        cause = f"{others} may quote the session, and no assembler{where} has looked at them"
        raise KeeplineError("unavailable", f"{cause}: {error.message}. Try again when one runs") from None


async def find_holders(streams: Streams, agent: str, asked: spaces.FindHolders) -> list[spaces.Holder]:
    found: list[spaces.Holder] = []
    for shard in await list_shards(streams):
        cursor: tuple[str, int] | None = asked.cursor
        while cursor is not None:
            page = await ask_about_space(streams.of_shard(shard), agent, replace(asked, cursor=cursor), spaces.Holders)
            found, cursor = ([*found, *page.found], page.next) if page else (found, None)
    return found


async def kin_of(streams: Streams, scope: Scope) -> list[Scope]:
    """Its children and followers."""
    asked = spaces.FindHolders(space="", session=scope.session, with_kin=True)
    return [Scope(one.agent, one.session) for one in await find_holders(streams, scope.agent, asked)]


async def receivers_of(session: SessionInLog) -> list[Recipient]:
    return _valid(copies.receivers([event async for event in session.events(0)]))


async def in_log(streams: Streams, scope: Scope) -> list[SessionInLog]:
    """Like `find_session`, for one that need not exist. As a filter, a name with a wildcard would reach others."""
    try:
        return [] if has_wildcard(scope) else await find_session(streams, scope)
    except KeeplineError as error:
        if error.code != "not_found":
            raise
        return []


async def copies_of(
    source: SessionInLog, space: str, receivers: list[Recipient]
) -> list[tuple[SessionInLog, list[int]]]:
    """Each session that has recalled from `source`, is among its `receivers`, or was passed such a copy.

    With each come the positions of its copies. A session comes after the one through which it was found.
    """
    streams, read = source.streams, dict[Scope, list[tuple[SessionInLog, list[LoggedEvent]]]]()
    found: dict[Scope, set[int]] = {}

    async def look(scope: Scope, sender: Scope | None, positions: set[int] | None) -> None:
        """For what it has recalled from `source` or, with a `sender`, for that one's shares of these `positions`."""
        if scope == source.scope:
            return
        if scope not in read:
            read[scope] = [(one, (await read_cleaned(one)).events) for one in await in_log(streams, scope)]
        for _, events in read[scope]:
            if sender:
                own = copies.shared_by(events, Recipient(*map(unescape, sender)), positions)
            else:
                own = copies.recalled_from(events, handle_of(source.scope))
            before = found.get(scope, set())
            if not before.issuperset(own) and (changed := copies.emptied(events, before.union(own))):
                found[scope] = before.union(own)
                for one in _valid(copies.receivers(events)):
                    await look(Scope.named(one.agent, one.session), scope, set(changed))

    for receiver in receivers:
        await look(Scope.named(receiver.agent, receiver.session), source.scope, None)
    asked = spaces.FindHolders(space=space, session=source.scope.session)
    for holder in await find_holders(streams, source.scope.agent, asked) if space else ():
        await look(Scope(holder.agent, holder.session), None, None)
    return [(session, sorted(refs)) for scope, refs in found.items() for session, _ in read[scope]]


def _valid(receivers: list[Recipient]) -> list[Recipient]:
    """A share whose receiver has an impossible name was never delivered."""
    valid = []
    for one in receivers:
        with suppress(KeeplineError):
            Scope.named(one.agent, one.session)
            valid.append(one)
    return valid


def _may_pass(error: KeeplineError) -> bool:
    return isinstance(error, NoAnswer) or error.code in ("behind", "overloaded")

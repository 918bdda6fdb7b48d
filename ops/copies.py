"""Which other sessions `keepline forget` and `keepline erase` will reach, and which they will leave alone."""

from typing import NamedTuple

from keepline.schemas.erasure import describe
from keepline.schemas.errors import KeeplineError
from keepline.schemas.spaces import FindHolders
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.erase import read_cleaned
from keepline.workers.jetstream.forget import find_session
from keepline.workers.jetstream.holders import copies_of, find_holders, in_log, kin_of, receivers_of
from keepline.workers.jetstream.streams import Streams
from keepline.workers.jetstream.withdrawal import space_of


class Spread(NamedTuple):
    # A session comes after the one through which it was found.
    reached: list[Scope]
    left: list[Scope]
    # Why the sessions that only an assembler can find were not looked for, if so.
    unsearched: str = ""


async def find_copies(streams: Streams, scope: Scope, with_shares: bool) -> Spread:
    """For `forget`. It leaves children and followers alone, since they still work by what they were given."""
    reached: dict[Scope, None] = {}
    for session in await find_session(streams, scope):
        receivers = await receivers_of(session) if with_shares else []
        reached |= {holder.scope: None for holder, _ in await copies_of(session, await space_of(session), receivers)}
    try:
        return Spread([*reached], await kin_of(streams, scope))
    except KeeplineError as error:
        return Spread([*reached], [], error.message)


async def find_spread(streams: Streams, scope: Scope, value: str) -> Spread:
    """For `erase`. It leaves alone the conversations that name no session, since any of them may be a stranger's."""
    erased, unsearched = describe(value), ""
    reached, strangers, searched_spaces = [scope], list[Scope](), set[tuple[str, str]]()
    for holder in reached:
        for session in await in_log(streams, holder):
            space = await space_of(session)
            # A space is searched once, for the first of its sessions.
            space = "" if (holder.agent, space) in searched_spaces else space
            searched_spaces.add((holder.agent, space))
            asked = FindHolders(
                space=space, session=holder.session, value=erased, with_kin=True, with_strangers=holder == scope
            )
            try:
                found = await find_holders(streams, holder.agent, asked)
            except KeeplineError as error:
                # A session that is in no space can lose a value while the assemblers are down.
                if space:
                    raise
                found, unsearched = [], error.message
            strangers += [Scope(one.agent, one.session) for one in found if one.tie == "stranger"]
            near = [Scope(one.agent, one.session) for one in found if one.tie != "stranger"]
            for receiver in (Scope.named(one.agent, one.session) for one in await receivers_of(session)):
                if any([(await read_cleaned(one, erased)).changed for one in await in_log(streams, receiver)]):
                    near.append(receiver)
            reached += [one for one in dict.fromkeys(near) if one not in reached]
    return Spread(reached[1:], [one for one in dict.fromkeys(strangers) if one not in reached], unsearched)

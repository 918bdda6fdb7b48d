"""What a session has before its history: the link to its parent, and the values that it may not hold."""

import logging
from collections.abc import Sequence

from keepline.gateway.paths import Path
from keepline.gateway.sessions import SessionPool, SharedSession
from keepline.gateway.ties import Ties
from keepline.schemas.bodies import Erased, Parent
from keepline.schemas.erasure import without_erased
from keepline.schemas.errors import quoted

logger = logging.getLogger("keepline")


async def begin(
    sessions: SessionPool, session: SharedSession, ties: Ties, path: Path | None, forked: Sequence[bytes]
) -> None:
    """`forked` is all that the request holds, if it may be a fork of a session from which a value was erased."""
    inherited = await _link(sessions, session, ties, path)
    if forked:
        for erased in await sessions.erased(session.agent, ""):
            if erased not in inherited and any(without_erased(body, [erased]) != body for body in forked):
                inherited.append(erased)
    for erased in inherited:
        await session.publish(erased, kind="erase", id=f"erase:{erased.salt}")


async def _link(sessions: SessionPool, session: SharedSession, ties: Ties, path: Path | None) -> list[Erased]:
    """Returns what was erased from the parent, unless the session has meanwhile begun as another's child."""
    if (parent := ties.parent) is None:
        return []
    state = await sessions.client.session(parent.agent, parent.session).state()
    if not await session.link(Parent(parent.agent, parent.session, state.head), path.reservation if path else ""):
        return list(state.erased) if (await session.parents()).linked == parent else []
    if not ties.may_follow:
        told = "session %s does not get the rules of its parent %s: no team in the settings holds the agent %s"
        logger.warning(told, quoted(session.name), quoted(parent.session), quoted(session.agent))
    return list(state.erased)

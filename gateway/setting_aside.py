"""Taking the session that an edited history has left behind out of its space's reach. `marks.py` has the reasoning."""

from keepline.gateway import marks
from keepline.gateway.paths import Path
from keepline.gateway.sessions import SessionPool


async def set_aside_the_original(sessions: SessionPool, agent: str, path: Path) -> None:
    """For a history that is about to begin a session. If two sessions are as like it, neither is touched."""
    if not (replies := path.marked_replies()):
        return
    found = await sessions.with_keys(agent, [mark for reply in replies for mark in reply.marks])
    ranked: list[tuple[float, marks.Suspect]] = []
    for suspect in marks.suspects(replies, found):
        with sessions.borrow(agent, suspect.name) as (session, _):
            ranked.append((suspect.likeness(await session.first_and_newest_messages()), suspect))
    best = max((likeness for likeness, _ in ranked), default=0.0)
    likest = [suspect for likeness, suspect in ranked if likeness == best]
    if best and len(likest) == 1:
        with sessions.borrow(agent, likest[0].name) as (session, lock):
            async with lock:
                await session.set_aside()
        # A later edit may go back to one of these replies, which only the new session will then offer.
        path.inherit(likest[0].marks)

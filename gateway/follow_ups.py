"""A request that goes on from a reply which the provider keeps, where that reply had recall calls.

The host knows such a reply by its first round's id, and knows nothing of the calls, which the provider still wants
answered. So the stored reply has both ids, and its session can be found by the host's.
"""

from keepline.client.sync.echoes import gist_of
from keepline.client.sync.fingerprints import short_hash
from keepline.gateway.formats.wire import Wire
from keepline.gateway.sessions import SessionPool
from keepline.pipeline.formats.neutral import Json


def key_of(reply_id: str) -> str:
    return short_hash(f"reply {reply_id}")


async def completed(sessions: SessionPool, agent: str, named: str, wire: Wire) -> Json | None:
    """The request as the provider needs it. None if that is as it came."""
    previous = wire.previous_id()
    key = key_of(previous)
    found = [named] if named else (await sessions.with_keys(agent, [key])).get(key, [])
    # An id that two sessions know was not drawn by chance, and says nothing of whose reply it is.
    if len(found) != 1:
        return None
    with sessions.borrow(agent, found[0]) as (session, _):
        for step in reversed(await session.latest_steps()):
            if step.asked and step.asked.ids and step.asked.ids[0] == previous:
                messages = [await session.message(ref) for ref in range(int(step.ref), int(step.last) + 1)]
                gists = [gist_of(message) if isinstance(message, dict) else None for message in messages]
                ours = {call.id for gist in gists if gist for call in gist.calls if call.is_recall}
                pairs = zip(messages, gists, strict=True)
                results = [one for one, gist in pairs if gist and gist.answers and ours.issuperset(gist.answers)]
                return wire.after(step.asked.ids[1], results)
    return None

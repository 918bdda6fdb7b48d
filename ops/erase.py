"""What `keepline erase` does. The value itself never leaves this process."""

from collections.abc import Sequence

from keepline.pipeline.session.erasing import erasures_in
from keepline.schemas import headers, jsontext
from keepline.schemas.bodies import Erased
from keepline.schemas.erasure import MARKER, describe, text_without_erased
from keepline.schemas.errors import KeeplineError
from keepline.schemas.limits import MAX_ERASED_VALUES
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.erase import check_erasable, erase, read_cleaned
from keepline.workers.jetstream.forget import find_session
from keepline.workers.jetstream.holders import in_log
from keepline.workers.jetstream.session import SessionInLog
from keepline.workers.jetstream.streams import Streams, through_election
from keepline.workers.jetstream.withdrawal import Tombstones, clear_briefs, newest, space_of


async def count_holders(streams: Streams, scope: Scope, value: str) -> int:
    """How many events hold the value. Raises `not_found` if none does and none ever did, as after a slip in typing."""
    new, count, is_known = describe(value), 0, False
    for session in await find_session(streams, scope):
        cleaned = await read_cleaned(session, new)
        count += cleaned.changed
        is_known = is_known or any(_is_of(erased, value) for erased in erasures_in(cleaned.events))
    if not count and not is_known:
        raise KeeplineError("not_found", "no event of the session holds that value, so nothing was erased")
    return count


async def erase_value(streams: Streams, scope: Scope, value: str, related: Sequence[Scope] = ()) -> Tombstones:
    """From the session, from the `related` ones that `find_spread` reached, and from the briefs that quote them."""
    tombstones = await _erase_from(await find_session(streams, scope), value)
    # A session is found through a nearer one that holds the value, so it goes first in case this is cut short.
    for other in reversed(related):
        if found := await in_log(streams, other):
            tombstones = newest(tombstones, await _erase_from(found, value))
    return tombstones


async def _erase_from(found: list[SessionInLog], value: str) -> Tombstones:
    own = {session.streams.shard: await erase(session, await _announced(session, value)) for session in found}
    return newest(own, await clear_briefs(found[0], await space_of(found[0])))


async def _announced(session: SessionInLog, value: str) -> Erased:
    """The session's `erase` event comes first, so that hosts stop sending the value while the rest is done."""
    await check_erasable(session)
    known = erasures_in((await read_cleaned(session)).events)
    if erased := next((one for one in known if _is_of(one, value)), None):
        return erased
    if len(known) >= MAX_ERASED_VALUES:
        raise KeeplineError("too_large", f"a session may have {MAX_ERASED_VALUES} erased values; forget it instead")
    new = describe(value)
    subject, own = session.scope.subject("events"), {headers.KIND: "erase", headers.ID: f"erase:{new.salt}"}
    await through_election(lambda: session.streams.publish(subject, jsontext.dumps(new), own))
    return new


def _is_of(erased: Erased, value: str) -> bool:
    return text_without_erased(value, [erased]) == MARKER

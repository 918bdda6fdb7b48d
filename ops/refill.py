"""Making the log hold a session's events, in their order and ahead of any that it has received since."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial

import anyio
import msgspec

from keepline.bus.requester import NoAnswer
from keepline.ops.journal import Journal, SavedSession
from keepline.pipeline.session.erasing import cleaned, erasures_in
from keepline.pipeline.session.intake import LoggedEvent, merged
from keepline.pipeline.store.tombstones import Copy, time_forgotten
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope, has_wildcard
from keepline.workers.jetstream.rewrite import holds, is_partly_restored, joined, publish_copy, read_copies
from keepline.workers.jetstream.session import SessionInLog
from keepline.workers.jetstream.streams import POINTERS, through_election

# Is told how much is done, and of how much.
OnProgress = Callable[[int, int], None]

_ATTEMPTS = 8
_SESSIONS_AT_ONCE = 8


class Refilled(msgspec.Struct):
    sessions: int = 0
    events: int = 0
    # Sessions that were forgotten, after their source was written, or had a value erased and lack no event.
    passed_over: int = 0
    problems: list[str] = []


async def for_each_session(
    scopes: Iterable[Scope], work: Callable[[Scope], Awaitable[int]], report: OnProgress, done: Refilled
) -> None:
    """`work` returns the number of events that it wrote. One session's failure does not stop the others."""
    listed, finished = list(dict.fromkeys(scopes)), 0
    left = iter(listed)

    async def take_turns() -> None:
        nonlocal finished
        for scope in left:
            try:
                # No request can read such a session, and its name would match others.
                events = 0 if has_wildcard(scope) else await work(scope)
            except NoAnswer as silence:
                raise KeeplineError("unavailable", f"JetStream did not answer: {silence}") from None
            except KeeplineError as error:
                done.problems.append(f"{scope}: {error.message}")
            else:
                done.sessions += bool(events)
                done.events += events
            finished += 1
            report(finished, len(listed))

    async with anyio.create_task_group() as tasks:
        for _ in range(_SESSIONS_AT_ONCE):
            tasks.start_soon(take_turns)


async def refill(session: SessionInLog, wanted: list[LoggedEvent], journal: Journal, void_until_ms: int = 0) -> int:
    """Returns the number of events written: none if the log has all of `wanted` in place.

    Events that the log stored before `void_until_ms` were deleted then, and the log has lost that deletion.
    """
    streams, saved = session.streams, journal.load(session.scope)
    if saved:
        wanted = merged(saved.events, wanted) or wanted
    start = await session.start()
    logged = [event async for event in session.events(start)]
    known = erasures_in(wanted)
    erased_since = [one for one in erasures_in(logged) if one not in known]
    if erased_since and merged(wanted, logged):
        wanted = cleaned(wanted, erased_since)
    if merged(wanted, logged) is None and not void_until_ms and not await is_partly_restored(session):
        if saved:
            # An earlier run may have ended between reading its copy back and deleting the old messages.
            await session.remove_events(start)
        journal.remove(session.scope)
        return 0
    for _ in range(_ATTEMPTS):
        last = await session.last_seq()
        wanted = await _save_whole(session, wanted, journal, void_until_ms)
        ends = {name: await through_election(partial(streams.end, name)) for name in (streams.tags, POINTERS)}
        try:
            # No store serves the session, and no snapshot is taken, until it has all the events that this promises.
            tombstone = await session.publish_tombstone("rewritten", last, Copy.of(wanted, []) if wanted else None)
            await publish_copy(session, wanted, last)
        except KeeplineError as error:
            if error.code != "conflict" and not isinstance(error, NoAnswer):
                raise
            continue
        if not await holds(session, tombstone, wanted):
            continue
        await session.remove_derived(ends=ends)
        await session.remove_events(tombstone)
        journal.remove(session.scope)
        return len(wanted)
    raise KeeplineError("conflict", "the session keeps changing; stop its agent, and run this again")


async def _save_whole(
    session: SessionInLog, wanted: list[LoggedEvent], journal: Journal, void_until_ms: int
) -> list[LoggedEvent]:
    """Put `wanted` in the journal, followed by whatever else the log has of the session. Returns all of that."""
    tombstones = await session.tombstones()
    copies = await read_copies(session, tombstones)
    wanted = joined(wanted, [[one for one in events if one.time_ms >= void_until_ms] for _, events in copies])
    forgotten_at = max(map(time_forgotten, tombstones), default=0)
    await anyio.to_thread.run_sync(journal.save, SavedSession(session.scope, wanted, forgotten_at))
    return wanted

"""Building a store, or some of its sessions, from the streams."""

import shutil
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio

from keepline.bus.retry import retry
from keepline.ops.refill import OnProgress
from keepline.ops.verify import stored_at
from keepline.pipeline.store.files import StoreFiles, move_store, refuse_snapshot
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.writer import commit
from keepline.schemas.errors import KeeplineError
from keepline.schemas.stream_messages import StreamMessage
from keepline.schemas.subjects import Scope, has_wildcard
from keepline.workers.externalizer.prepare import prepare_store
from keepline.workers.externalizer.worker import Externalizer
from keepline.workers.jetstream.divergence import check_history, diverged, has_reached, stream_ends
from keepline.workers.jetstream.listing import sessions_in
from keepline.workers.jetstream.session import SessionInLog
from keepline.workers.jetstream.streams import Streams, through_election
from keepline.workers.settings import Settings

_STALLED_SECONDS = 60
_RENEW_ATTEMPTS = 8


class NewestEvent(NamedTuple):
    scope: Scope
    position: int
    seq: int


async def catch_up(streams: Streams, settings: Settings, report: OnProgress) -> None:
    """Bring the store up to where the streams stand now. If an externalizer is writing it, follow that one."""
    goal = await _Goal.now(streams, report)
    while True:
        try:
            return await _write(streams, settings.store_path, goal, emits=True, scrubs=True)
        except KeeplineError as error:
            if error.code != "conflict":
                raise
        try:
            with StoreFiles(settings.store_path, write=False, max_bytes=settings.store.max_bytes) as files:
                store = Store(files)
                await _check(streams, store)
                # The other writer may end, or its folder be deleted, so the lock is tried again.
                with anyio.move_on_after(2):
                    return await goal.reached_by(store)
        except KeeplineError as failure:
            if failure.code != "not_found":
                raise
            goal.note(None)
            await anyio.sleep(0.1)


async def rebuild(streams: Streams, settings: Settings, report: OnProgress, kept: Sequence[NewestEvent] = ()) -> None:
    """Build a new store inside the old one's folder, which serves meanwhile, and then put it in its place.

    The old one stays if the new one lacks any of `kept`, unless that session has been deleted or written anew since.
    """
    refuse_snapshot(settings.store_path)
    new, goal = settings.store_path / "rebuild", await _Goal.now(streams, report)
    settings.store_path.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        await _write(streams, new, goal)
    except KeeplineError as error:
        if error.code not in ("diverged", "corrupt"):
            raise
        # An earlier rebuild left it there.
        shutil.rmtree(new)
        await _write(streams, new, goal)
    if lacking := await _lacking(streams, new, kept):
        shutil.rmtree(new)
        others = f" and {len(lacking) - 1:,} more" if len(lacking) > 1 else ""
        raise diverged(f"only the store has some events of {lacking[0]}{others}")
    move_store(new, settings.store_path)


async def _lacking(streams: Streams, path: Path, kept: Sequence[NewestEvent]) -> list[Scope]:
    with StoreFiles(path, write=False, max_bytes=streams.settings.store.max_bytes) as files:
        # If an earlier event is missing, a session's newest has another ref.
        found = {one: stored_at(Store(files), one.scope, one.position) for one in kept}
    changed = [one for one, event in found.items() if event is None or event.seq > one.seq]
    return [one.scope for one in changed if await SessionInLog(streams, one.scope).start() < one.seq]


async def build_quietly(streams: Streams, path: Path, report: OnProgress) -> None:
    """Bring a store that no worker uses up to where the streams stand now, and emit no pointer."""
    await _write(streams, path, await _Goal.now(streams, report), scrubs=True)


async def history_to_keep(streams: Streams, settings: Settings) -> list[NewestEvent]:
    """What a rebuild must not lose, as far as the store can be read. It may hold the only copy of some events."""
    kept = []
    try:
        with StoreFiles(settings.store_path, write=False, max_bytes=settings.store.max_bytes) as files:
            store = Store(files)
            await _check(streams, store)
            for ledger in store.ledgers():
                position = ledger.head + ledger.waiting
                if position and (event := stored_at(store, ledger.scope, position)) and event.seq:
                    kept.append(NewestEvent(ledger.scope, position, event.seq))
    except KeeplineError as error:
        if error.code not in ("not_found", "corrupt"):
            raise
    return kept


async def renew_sessions(streams: Streams, settings: Settings, pattern: Scope, report: OnProgress) -> list[Scope]:
    """Write the sessions that match anew, each in one transaction. An externalizer may be running."""
    scopes = [scope for scope in await sessions_in(streams, streams.shard, pattern) if not has_wildcard(scope)]
    if not scopes:
        raise KeeplineError("not_found", f"no session in {streams.events} matches {pattern}")

    async def opened() -> StoreFiles:
        return StoreFiles(settings.store_path, write=True, max_bytes=settings.store.max_bytes, alone=False)

    with await retry(opened, _STALLED_SECONDS, lambda error: error.code == "conflict") as files:
        await _check(streams, Store(files))
        await prepare_store(streams, files)
        for done, scope in enumerate(scopes, 1):
            await _renew(SessionInLog(streams, scope), files)
            report(done, len(scopes))
    return scopes


async def _renew(session: SessionInLog, files: StoreFiles) -> None:
    forgotten = Store(files).progress().forgotten
    start, promised = await session.start(), await session.promised()
    events: list[StreamMessage] = []
    tags: list[StreamMessage] = []
    for _ in range(_RENEW_ATTEMPTS):
        events += [record async for record in session.messages(events[-1].seq if events else start)]
        tags += [record async for record in session.tag_messages(tags[-1].seq if tags else 0)]
        if not events:
            return
        with suppress(_Overtaken), commit(files) as batch:
            if batch.progress.forgotten != forgotten:
                break
            if not batch.renew(session.scope, events, tags, promised.events if promised else 0):
                raise _Overtaken
            return
    else:
        raise KeeplineError("behind", f"the log has less of {session.scope} than the store; run `keepline verify`")
    await _renew(session, files)


class _Overtaken(Exception):
    """Undoes a transaction."""


class _Goal:
    """The streams' ends at one moment."""

    def __init__(self, streams: Streams, ends: tuple[int, int], report: OnProgress) -> None:
        self._streams = streams
        self._ends = ends
        self._report = report
        self._seen: object = None
        self._moved_at = time.monotonic()

    @classmethod
    async def now(cls, streams: Streams, report: OnProgress) -> "_Goal":
        return cls(streams, await through_election(lambda: stream_ends(streams)), report)

    async def reached_by(self, store: Store, obstacle: Callable[[], KeeplineError | None] = lambda: None) -> None:
        while True:
            progress = store.progress()
            self._report(min(progress.events.seq, self._ends[0]), self._ends[0])
            at = (progress.events.seq, progress.tags.seq)
            if at[0] >= self._ends[0] and at[1] >= self._ends[1]:
                return
            if at == self._seen and await through_election(partial(has_reached, self._streams, progress, self._ends)):
                return
            if error := obstacle():
                raise error
            self.note(at)
            await anyio.sleep(0.05)

    def note(self, position: object) -> None:
        if position != self._seen:
            self._seen, self._moved_at = position, time.monotonic()
        elif time.monotonic() - self._moved_at > _STALLED_SECONDS:
            raise KeeplineError("behind", f"the store has not moved for {_STALLED_SECONDS} s; see `keepline status`")


async def _write(streams: Streams, path: Path, goal: _Goal, *, emits: bool = False, scrubs: bool = False) -> None:
    """`scrubs` is for a store to which no worker may ever come, to rid its file of removed text."""
    with StoreFiles(path, write=True, max_bytes=streams.settings.store.max_bytes) as files:
        await _check(streams, Store(files))
        await prepare_store(streams, files)
        externalizer = Externalizer(streams, files, emits=emits, is_worker=False)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(externalizer.run)
                await goal.reached_by(externalizer.store, externalizer.obstacle)
                if scrubs:
                    await externalizer.scrubber.scrub()
                with anyio.move_on_after(_STALLED_SECONDS):
                    await externalizer.drain()
                tasks.cancel_scope.cancel()
        except* KeeplineError as group:
            raise _first(group) from None


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _check(streams: Streams, store: Store) -> Awaitable[None]:
    return through_election(lambda: check_history(streams, store.progress()))

"""Refilling the log from a store, and moving sessions to the shards that the server's mapping gives them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from keepline.ops.journal import Journal
from keepline.ops.refill import OnProgress, Refilled, for_each_session, refill, save_whole
from keepline.ops.replay import rebuild
from keepline.pipeline.session.intake import LoggedEvent, merged
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import TOMBSTONE_HEADER, TOMBSTONE_VERSION
from keepline.schemas.subjects import EVERY_SESSION, Scope, verb_of
from keepline.workers.jetstream.divergence import check_stream, divergence
from keepline.workers.jetstream.listing import list_shards, sessions_in
from keepline.workers.jetstream.probe import Unreadable, write_probe
from keepline.workers.jetstream.salvage import SalvagedSession, at_sequences, readable_messages
from keepline.workers.jetstream.session import SessionInLog, shard_of, time_forgotten
from keepline.workers.jetstream.streams import Streams, through_election
from keepline.workers.settings import Settings


async def restore(streams: Streams, settings: Settings, stage: Callable[[str], OnProgress]) -> Refilled:
    """Restored events get new sequences, so a store that the log has left behind is then built anew."""
    journal = Journal(settings.store_path / "restore")
    with StoreFiles(settings.store_path, write=False, max_bytes=settings.store.max_bytes) as files:
        store = Store(files)
        check_stream(streams, store.progress())
        await streams.ensure()
        done = await _Restoration(streams, store, journal, stage).run()
        files.follow()
        is_left_behind = await through_election(lambda: divergence(streams, streams.events, store.progress().furthest))
    journal.close()
    if is_left_behind and not done.problems:
        await rebuild(streams, settings, stage("rebuilding the store"))
    return done


class _Restoration:
    def __init__(self, streams: Streams, store: Store, journal: Journal, stage: Callable[[str], OnProgress]) -> None:
        self._streams = streams
        self._store = store
        self._journal = journal
        self._stage = stage
        self._read_until = store.progress().furthest.time_ns
        self._is_damaged = False

    async def run(self) -> Refilled:
        info = await self._streams.manager.stream_info(self._streams.events)
        # Another replica has the same messages in sound files, and emptying the stream would empty that one too.
        may_empty = info.config.num_replicas == 1
        if not self._streams.is_closed(info):
            try:
                await through_election(partial(write_probe, self._streams, self._streams.events))
                done = await self._refill_all()
                if not (self._is_damaged and may_empty):
                    return done
            except Unreadable:
                if not may_empty:
                    raise
        await self._empty_the_stream()
        return await self._refill_all()

    async def _refill_all(self) -> Refilled:
        async def refill_one(scope: Scope) -> int:
            session = SessionInLog(self._streams.of_shard(await shard_of(self._streams, scope)), scope)
            try:
                return await refill(session, await self._kept(session), self._journal)
            except Unreadable:
                self._is_damaged |= session.streams is self._streams
                raise

        scopes = [*self._journal.scopes(), *(ledger.scope for ledger in self._store.ledgers())]
        return await for_each_session(scopes, refill_one, self._stage("restoring sessions"))

    async def _kept(self, session: SessionInLog) -> list[LoggedEvent]:
        """What the journal and the store have of a session, unless it has been forgotten since they got it."""
        forgotten_at, saved = await session.forgotten_at(), self._journal.load(session.scope)
        if saved and forgotten_at > max(saved.forgotten_at, self._read_until):
            self._journal.remove(session.scope)
            saved = None
        stored = [] if forgotten_at > self._read_until else list(self._store.events(session.scope))
        return (merged(saved.events, stored) or stored) if saved else stored

    async def _empty_the_stream(self) -> None:
        """Only emptying gives a stream new files. It stays closed until the end, so a later run starts here again."""
        streams, journal = self._streams, self._journal
        await streams.close_events()
        readable = await readable_messages(streams, self._stage("reading the damaged log"))

        async def save(scope: Scope) -> int:
            session = SalvagedSession(streams, scope, readable)
            return len(await save_whole(session, await self._kept(session), journal))

        scopes = [Scope.of(subject) for subject in readable if verb_of(subject) == "events"]
        if problems := (await for_each_session(scopes, save, self._stage("saving sessions"))).problems:
            raise KeeplineError("unavailable", f"nothing was removed, because a session cannot be saved: {problems[0]}")
        seqs = sorted(seq for subject, found in readable.items() if verb_of(subject) == "forget" for seq in found)
        times = {one.subject: time async for one in at_sequences(streams, seqs) if (time := time_forgotten(one))}
        forgotten = journal.add_tombstones(times)

        await streams.manager.purge_stream(streams.events)
        await streams.close_events(streams.forget_prefix + "*")
        await write_probe(streams, streams.events)
        # This one tells every store that the messages before it were not taken by `forget`.
        await SessionInLog(streams, Scope("%restore", "")).publish_tombstone("rewritten")
        # A store that is offline, or a backup, must still learn what was forgotten.
        for subject, time_ns in forgotten.items():
            await streams.publish(subject, b"forgotten %d" % time_ns, {TOMBSTONE_HEADER: str(TOMBSTONE_VERSION)})
        journal.remove_tombstones()
        await streams.open_events()


async def reshard(streams: Streams, work_folder: Path, report: OnProgress) -> Refilled:
    """A session leaves its old shard only when it is whole in the new one."""
    journal, shards = Journal(work_folder), await list_shards(streams)
    found: dict[Scope, list[int | None]] = {}
    for shard in shards:
        for scope in await sessions_in(streams, shard, EVERY_SESSION):
            found.setdefault(scope, []).append(shard)

    async def move_one(scope: Scope) -> int:
        home, moved = await shard_of(streams, scope), 0
        if home not in shards:
            raise KeeplineError("unavailable", f"its shard, {home}, has no streams yet; start that shard's workers")
        for shard in found[scope]:
            if shard != home:
                moved += await _move(SessionInLog(streams.of_shard(shard), scope), streams.of_shard(home), journal)
        return moved

    done = await for_each_session(found, move_one, report)
    journal.close()
    return done


async def _move(old: SessionInLog, home: Streams, journal: Journal) -> int:
    last = await old.last_seq()
    events = await old.tagged_events(await old.start())
    await refill(SessionInLog(home, old.scope), events, journal)
    if await old.last_seq() != last:
        raise KeeplineError("conflict", "its old shard still receives events; give every server the new mapping")
    tombstone = await old.publish_tombstone("moved")
    await old.remove_derived(pointers=False)
    await old.remove_events(tombstone)
    return len(events)

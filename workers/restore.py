"""Refilling the log from a store, and moving sessions to the shards that the server's mapping gives them."""

from pathlib import Path

from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import EVERY_SESSION, Scope
from keepline.workers.history import check_stream, divergence
from keepline.workers.listing import list_shards, sessions_in
from keepline.workers.refill import Journal, Refilled, Report, for_each_session, refill
from keepline.workers.replay import rebuild
from keepline.workers.session_log import SessionInLog, shard_of
from keepline.workers.settings import Settings
from keepline.workers.streams import Streams


async def restore(streams: Streams, settings: Settings, report: Report, report_rebuild: Report) -> Refilled:
    """Restored events get new sequences, so a store that the log has left behind is then built anew."""
    journal = Journal(settings.store_path / "restore")
    with StoreFiles(settings.store_path, write=False, max_bytes=settings.store.max_bytes) as files:
        store = Store(files)
        progress = store.progress()
        check_stream(streams, progress)
        await streams.ensure()

        async def restore_one(scope: Scope) -> int:
            session = SessionInLog(streams.of_shard(await shard_of(streams, scope)), scope)
            for tombstone in await session.tombstones():
                if tombstone.body == b"forgotten" and tombstone.time_ns > progress.furthest.time_ns:
                    journal.remove(scope)
                    return 0
            return await refill(session, list(store.events(scope)), journal)

        scopes = [*journal.scopes(), *(ledger.scope for ledger in store.ledgers())]
        done = await for_each_session(scopes, restore_one, report)
        is_left_behind = await divergence(streams, streams.events, store.progress().furthest)
    journal.close()
    if is_left_behind and not done.problems:
        await rebuild(streams, settings, report_rebuild)
    return done


async def reshard(streams: Streams, work_folder: Path, report: Report) -> Refilled:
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
    tombstone = await old.bury("moved")
    await old.remove_derived(pointers=False)
    await old.remove_events(tombstone)
    return len(events)

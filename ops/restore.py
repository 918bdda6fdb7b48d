"""Refilling the log from a store or a snapshot, and moving sessions to the shards that they belong to."""

from collections.abc import Callable
from pathlib import Path

import anyio.to_thread

from keepline.ops.backup import has_diverged_worker
from keepline.ops.journal import Journal
from keepline.ops.refill import OnProgress, Refilled, for_each_session, refill
from keepline.ops.replay import rebuild
from keepline.pipeline.session.intake import LoggedEvent
from keepline.pipeline.store import outdated, snapshots
from keepline.pipeline.store.deletions import Deletion, deletions_in
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import scope_key
from keepline.pipeline.store.tombstones import copy_after
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import EVERY_SESSION, Scope
from keepline.workers.jetstream.deletions import deleted_at, deletions_since, publish_deletion
from keepline.workers.jetstream.divergence import check_stream, divergence
from keepline.workers.jetstream.erase import read_cleaned
from keepline.workers.jetstream.listing import list_sessions, list_shards, sessions_in
from keepline.workers.jetstream.rewrite import is_partly_restored, joined
from keepline.workers.jetstream.session import SessionInLog, shard_of
from keepline.workers.jetstream.streams import Streams, through_election
from keepline.workers.settings import Settings


async def restore(streams: Streams, settings: Settings, stage: Callable[[str], OnProgress]) -> Refilled:
    """Restored events get new sequences, so a store that the log has left behind is then built anew."""
    with StoreFiles(settings.store_path, write=False, max_bytes=settings.store.max_bytes) as files:
        store, done = Store(files), Refilled()
        check_stream(streams, store.progress())
        await streams.ensure()
        await _refill_from(streams, store, settings.store_path / "restore", stage("restoring sessions"), done)
        files.follow()
        is_left_behind = await through_election(lambda: divergence(streams, streams.events, store.progress().furthest))
    if is_left_behind and not done.problems:
        await rebuild(streams, settings, stage("rebuilding the store"))
    return done


async def restore_snapshot(streams: Streams, snapshot: Path, work_folder: Path, report: OnProgress) -> Refilled:
    """Each session goes to the shard that it belongs to now. The stores then read it from the log."""
    stores, done = snapshots.stores_of(snapshot), Refilled()
    if await has_diverged_worker(streams):
        # That store knows which of the snapshot's sessions have been forgotten since.
        raise KeeplineError("diverged", "a store has outlived the log. Run `keepline restore --store` on it first")
    for path in stores:
        with StoreFiles(path, write=False, max_bytes=streams.settings.store.max_bytes) as files:
            await _refill_from(streams, Store(files), work_folder, report, done)
    return done


async def _refill_from(streams: Streams, store: Store, work_folder: Path, report: OnProgress, done: Refilled) -> None:
    journal, read_until = Journal(work_folder), store.progress().furthest.time_ns
    if not (shards := list(map(streams.of_shard, await through_election(lambda: list_shards(streams))))):
        raise KeeplineError("not_found", "the server has no log yet; start keepline's workers first")
    # The deletions that the store has carried out, and that the log no longer knows of.
    lost = {key: one for key, one in deletions_in(store) if await deleted_at(shards, key) < one.time_ns}
    suspects = [scope for scope in await list_sessions(streams, EVERY_SESSION) if scope_key(scope) in lost]
    unfinished = set(map(scope_key, suspects))

    async def refill_one(scope: Scope) -> int:
        key, session = scope_key(scope), SessionInLog(streams.of_shard(await shard_of(streams, scope)), scope)
        forgotten_at = await deleted_at(shards, key)
        void_until_ms = await _void_until_ms(session, store, lost[key]) if key in lost else 0
        if (saved := journal.load(scope)) and forgotten_at > max(saved.forgotten_at, read_until):
            journal.remove(scope)
            saved = None
        stored: list[LoggedEvent] | None = await anyio.to_thread.run_sync(list, store.events(scope))
        if forgotten_at > read_until:
            # What an interrupted run has saved is without the removed text already.
            stored = [] if saved else await _still_wanted(session, shards, stored or [], read_until)
        written = await refill(session, stored or [], journal, void_until_ms)
        done.passed_over += stored is None or bool(void_until_ms and not written)
        unfinished.discard(key)
        return written

    scopes = [*journal.scopes(), *suspects, *(one.scope for one in store.ledgers())]
    await for_each_session(scopes, refill_one, report, done)
    journal.close()
    # Last, since a later run takes a deletion that the log knows of for one that has been carried out.
    for key in lost.keys() - unfinished:
        await publish_deletion(shards[0], key, lost[key].time_ns)


async def _still_wanted(
    session: SessionInLog, shards: list[Streams], stored: list[LoggedEvent], read_until: int
) -> list[LoggedEvent] | None:
    """What to restore of a session that has had a deletion since `read_until`. None if it is passed over."""
    deletions = await deletions_since(shards, scope_key(session.scope), read_until)
    if any(one.body.startswith(b"forgotten") for one in deletions):
        return None
    everywhere = (SessionInLog(shard, session.scope) for shard in shards if shard.shard != session.streams.shard)
    if any([await other.last_seq() for other in everywhere]):
        raise KeeplineError("conflict", "it has events in another shard; run `keepline reshard` first")
    logged, removals = (await read_cleaned(session)).events, list(map(copy_after, deletions))
    # A deletion that an earlier log knew of does not say what it was. One that has left no sign was a `forget`.
    if None in removals and not outdated.shows_a_removal(logged):
        return None
    senders = outdated.senders_in(stored)
    gone = {one for one in set(senders.values()) if await deleted_at(shards, scope_key(one)) > read_until}
    wanted = outdated.brought_up_to_date(stored, logged, removals, [at for at in senders if senders[at] in gone])
    # A session that has only lost its copies of another's text was neither forgotten nor erased.
    return wanted if wanted or all(one and not one.everywhere for one in removals) else None


async def _void_until_ms(session: SessionInLog, store: Store, deletion: Deletion) -> int:
    """The deletion's time if the log still has the very events that it removed, and otherwise 0."""
    first, kept = await anext(session.events(0), None), store.ledger(session.scope)
    # Where an erase had yet to write the session anew, the log has events that the store does not.
    is_whole = kept is None or not kept.is_half_written
    return deletion.time_ns // 1_000_000 if first and first.time_ms in deletion.began_ms and is_whole else 0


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
        for old in (SessionInLog(streams.of_shard(shard), scope) for shard in shards if shard != home):
            # A copy that was promised and never begun leaves no event, but backups wait for it.
            if old.streams.shard in found[scope] or await old.promised():
                moved += await _move(old, SessionInLog(streams.of_shard(home), scope), journal)
        return moved

    await for_each_session(found, move_one, report, done := Refilled())
    journal.close()
    return done


async def _move(old: SessionInLog, home: SessionInLog, journal: Journal) -> int:
    last = await old.last_seq()
    # What follows the last tombstone may be only the start of a copy, if an erase was cut short.
    events = (await read_cleaned(old)).events
    if await is_partly_restored(old):
        # If a move was cut short and the mapping taken back, the session is still whole where it came from.
        promised, at_home = await old.promised(), await home.tagged_events(await home.start())
        if not (promised and promised.is_whole_in(at_home)):
            raise KeeplineError("conflict", "its old shard has only part of it; finish that under the old mapping")
        events = joined(at_home, [events])
    await refill(home, events, journal)
    if await old.last_seq() != last:
        raise KeeplineError("conflict", "its old shard still receives events; give every server the new mapping")
    tombstone = await old.publish_tombstone("moved")
    await old.remove_derived(pointers=False)
    await old.remove_events(tombstone)
    return len(events)

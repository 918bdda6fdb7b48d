"""Writing a snapshot from the log: of every shard, with each event that was acknowledged before it began."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio
import anyio.to_thread

from keepline.ops.refill import OnProgress
from keepline.ops.replay import build_quietly
from keepline.pipeline.store.snapshots import Draft, attempts, new_snapshot
from keepline.pipeline.store.tombstones import read_tombstone
from keepline.schemas.errors import KeeplineError
from keepline.workers.jetstream.listing import list_shards
from keepline.workers.jetstream.streams import Streams, through_election
from keepline.workers.runtime.roll_call import call_roll


async def back_up(streams: Streams, parent: Path, stage: Callable[[str], OnProgress]) -> Draft:
    if await has_diverged_worker(streams):
        raise KeeplineError("diverged", "the log has lost events. Give --store, or run `keepline restore` first")
    if not (shards := list(map(streams.of_shard, await through_election(partial(list_shards, streams))))):
        raise KeeplineError("not_found", "the server has no log of keepline's")
    with new_snapshot(parent, streams.settings.store.max_bytes) as draft:
        # A session that moves from a shard that is yet to be read into one that has been read would be in neither.
        for pause in attempts():
            await anyio.sleep(pause)
            ends = {shard: await through_election(partial(shard.end, shard.events)) for shard in shards}
            for shard in shards:
                await _read_until_settled(shard, draft, stage("reading the log"))
            if not any([b"moved" in await _tombstones_after(shard, end) for shard, end in ends.items()]):
                break
        for shard in shards:
            await anyio.to_thread.run_sync(draft.seal, shard.shard, stage("checking"))
    return draft


async def has_diverged_worker(streams: Streams) -> bool:
    return any("diverged" in one.unready for one in await call_roll(streams.connection, 0.5))


async def _read_until_settled(shard: Streams, draft: Draft, report: OnProgress) -> None:
    # A session may be deleted under the reader. Its tombstone comes first, so reading on puts that right.
    for pause in attempts():
        await anyio.sleep(pause)
        await build_quietly(shard, draft.place(shard.shard), report)
        if (seq := draft.settled_at(shard.shard)) is not None and not await _tombstones_after(shard, seq):
            return


async def _tombstones_after(streams: Streams, seq: int) -> set[bytes]:
    """Their reasons."""
    following, reasons = partial(streams.get, streams.events, next_by_subj=streams.forget_prefix + "*"), set()
    while message := await through_election(partial(following, seq=seq + 1)):
        if read_tombstone(message):
            reasons.add(message.body)
        seq = message.seq
    return reasons

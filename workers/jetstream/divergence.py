"""Whether the log is still the one that a store was built from, and how far the store has read it.

A log that loses its tail, or is made anew, gives the same sequences to new messages, so a number alone proves nothing.
A store therefore keeps the sequence, time and hash of the last message that it read. If the log still has that very
message, all before it are the same too. If the message is gone, only a later tombstone of `forget` excuses that.
Anything else is divergence: the store then holds events that the log does not, and reading on would mix two histories.
"""

import logging

from cachetools import LRUCache

from keepline.bus.requester import NoAnswer
from keepline.pipeline.store.tables import Progress
from keepline.pipeline.store.tombstones import read_tombstone
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.stream_messages import Position
from keepline.workers.jetstream.probe import write_probe
from keepline.workers.jetstream.streams import NO_STREAM, JetStreamRefusal, Streams

# The servers that have denied a position. Without this, each look at a real loss would force another election.
_deniers: LRUCache[tuple[str, Position], set[str]] = LRUCache(maxsize=64)

logger = logging.getLogger("keepline")


async def divergence(streams: Streams, stream: str, position: Position) -> str:
    """Why the stream does not go on from `position`; empty if it does. On a cluster, two servers must agree on a loss.

    Only the leader answers, and one with damaged files denies messages that the others hold. So the first to deny one
    is asked to give up the lead, and `NoAnswer` tells the caller to ask again.
    """
    reason = await _difference(streams, stream, position)
    if not reason or not (leader := await streams.leader(stream)):
        return reason
    await _let_leader_catch_up(streams, stream)
    if not (reason := await _difference(streams, stream, position)):
        return ""
    if leader == await streams.leader(stream):
        deniers = _deniers.setdefault((stream, position), set())
        deniers.add(leader)
        if len(deniers) > 1:
            return reason
        logger.warning("%s says that %s; asking another server. If it disagrees, %s is damaged", leader, reason, leader)
        await streams.api(f"STREAM.LEADER.STEPDOWN.{stream}")
    raise NoAnswer(f"one server alone cannot vouch for {stream}")


async def _let_leader_catch_up(streams: Streams, stream: str) -> None:
    """A new leader may not have applied all that was agreed. Once it reads back a new message, it has."""
    try:
        await write_probe(streams, stream)
    except KeeplineError as error:
        # A full stream takes no probe from anyone, and waiting for one would hide a real loss.
        if error.code != "full":
            raise NoAnswer(f"the leader of {stream} cannot vouch for it: {error.message}") from None


async def _difference(streams: Streams, stream: str, position: Position) -> str:
    if not position.seq:
        return ""
    try:
        found = await streams.get(stream, seq=position.seq)
        if found:
            same = found.position == position
            return "" if same else f"message {position.seq} of {stream} is not the one that the store read"
        info = await streams.manager.stream_info(stream)
    except JetStreamRefusal as refusal:
        if refusal.err_code != NO_STREAM:
            raise
        return f"the stream {stream} is gone"
    if (last := info.state.last_seq) < position.seq:
        return f"{stream} ends at sequence {last}, but the store has read it up to {position.seq}"
    # The message itself is gone. If `forget` took it, the stream is older than it and has a tombstone after it.
    if info.created and info.created.timestamp() > position.time_ns / 1e9:
        return f"the stream {stream} was created anew"
    return "" if stream == streams.tags else await _unexplained_removal(streams, position.seq)


async def _unexplained_removal(streams: Streams, seq: int) -> str:
    reason, start = f"message {seq} of {streams.events} was removed, and not by `keepline forget`", seq
    while tombstone := await streams.get(streams.events, seq=start, next_by_subj=streams.forget_prefix + "*"):
        # What a restore removed may be the very message that showed the two histories to differ.
        if tombstone.body == b"rewritten":
            return f"message {seq} of {streams.events} is gone, and sessions have been restored since"
        reason, start = "" if read_tombstone(tombstone) else reason, tombstone.seq + 1
    return reason


def diverged(reason: str) -> KeeplineError:
    return KeeplineError(
        "diverged", f"the log lost events or was replaced: {reason}. Keep the store, and run `keepline restore`"
    )


def check_stream(streams: Streams, progress: Progress) -> None:
    if progress.stream not in ("", streams.events):
        raise bad_request(f"the store copies {progress.stream}, not {streams.events}; check the shard and the folder")


async def check_history(streams: Streams, progress: Progress) -> None:
    check_stream(streams, progress)
    if reason := await divergence(streams, streams.events, progress.furthest):
        raise diverged(reason)


async def stream_ends(streams: Streams) -> tuple[int, int]:
    return await streams.end(streams.events), await streams.end(streams.tags)


async def has_reached(streams: Streams, progress: Progress, ends: tuple[int, int]) -> bool:
    for stream, position, end in zip(
        (streams.events, streams.tags), (progress.events, progress.tags), ends, strict=True
    ):
        seq = position.seq
        # The last messages may be probes, or have been forgotten, and then no store's position will reach them.
        while seq < end and (unread := await streams.get(stream, seq=seq + 1, next_by_subj=">")):
            if (seq := unread.seq) <= end and unread.subject not in streams.probe_subjects:
                return False
    return True

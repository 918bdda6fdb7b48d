"""Whether the log is still the one that a store was built from, and how far the store has read it."""

from keepline.pipeline.store.layout import Position, Progress
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.workers.streams import NO_STREAM, JetStreamRefusal, Streams, nanoseconds


async def divergence(streams: Streams, stream: str, position: Position) -> str:
    """Why the stream does not go on from `position`; empty if it does.

    A stream that lost its tail gives the same sequences to new messages, so a number alone proves nothing.
    """
    if not position.seq:
        return ""
    try:
        found = await streams.get(stream, seq=position.seq)
        if found:
            same = found.position == position
            return "" if same else f"message {position.seq} of {stream} is not the one that the store read"
        info = await streams.api(f"STREAM.INFO.{stream}")
    except JetStreamRefusal as refusal:
        if refusal.err_code != NO_STREAM:
            raise
        return f"the stream {stream} is gone"
    if (last := info["state"]["last_seq"]) < position.seq:
        return f"{stream} ends at sequence {last}, but the store has read it up to {position.seq}"
    # The message itself is gone. If `forget` took it, the stream is older than it and has a tombstone after it.
    if nanoseconds(info["created"]) > position.time_ns:
        return f"the stream {stream} was created anew"
    return "" if stream == streams.tags else await _unexplained_removal(streams, position.seq)


async def _unexplained_removal(streams: Streams, seq: int) -> str:
    reason, start = f"message {seq} of {streams.events} was removed, and not by `keepline forget`", seq
    while tombstone := await streams.get(streams.events, seq=start, next_by_subj=streams.forget_prefix + "*"):
        # What a restore removed may be the very message that showed the two histories to differ.
        if tombstone.body == b"rewritten":
            return f"message {seq} of {streams.events} is gone, and sessions have been restored since"
        reason, start = "", tombstone.seq + 1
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
    return (await streams.state(streams.events))["last_seq"], (await streams.state(streams.tags))["last_seq"]


async def has_reached(streams: Streams, progress: Progress, ends: tuple[int, int]) -> bool:
    for stream, position, end in zip(
        (streams.events, streams.tags), (progress.events, progress.tags), ends, strict=True
    ):
        if position.seq < end:
            # The last messages may have been forgotten, and then nobody will read them.
            unread = await streams.get(stream, seq=position.seq + 1, next_by_subj=">")
            if unread and unread.seq <= end:
                return False
    return True

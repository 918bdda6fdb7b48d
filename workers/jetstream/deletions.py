"""When the log knows a session to have been deleted, and telling a log that has lost that knowledge."""

from functools import partial

from keepline.pipeline.store.tombstones import DELETED_HEADER, time_forgotten
from keepline.schemas.stream_messages import StreamMessage
from keepline.workers.jetstream.streams import Streams, through_election


async def deleted_at(shards: list[Streams], key: bytes) -> int:
    """The server's time at which the session with this key was last forgotten, or lost some text; 0 if never."""
    return max(map(time_forgotten, await deletions_since(shards, key, 0)), default=0)


async def deletions_since(shards: list[Streams], key: bytes, time_ns: int) -> list[StreamMessage]:
    """The messages that tell of those deletions.

    Every shard is asked, since a tombstone stays where the session was when it was forgotten.
    """
    found = []
    for streams in shards:
        following, seq = partial(streams.get, streams.events, next_by_subj=streams.forget_prefix + key.hex()), 0
        while message := await through_election(partial(following, seq=seq + 1)):
            if time_forgotten(message) > time_ns:
                found.append(message)
            seq = message.seq
    return found


async def publish_deletion(streams: Streams, key: bytes, time_ns: int) -> None:
    """This is no tombstone, so it removes nothing, even if the name is in use again."""
    subject, headers = streams.forget_prefix + key.hex(), {DELETED_HEADER: str(time_ns)}
    await through_election(lambda: streams.publish(subject, b"", headers))

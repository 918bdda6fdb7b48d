"""When the log knows a session to have been deleted, and telling a log that has lost that knowledge."""

from functools import partial

from keepline.pipeline.store.tombstones import DELETED_HEADER, time_forgotten
from keepline.workers.jetstream.streams import Streams, through_election


async def deleted_at(shards: list[Streams], key: bytes) -> int:
    """The server's time at which the session with this key was last forgotten, or had a value erased; 0 if never.

    Every shard is asked, since a tombstone stays where the session was when it was forgotten.
    """
    latest = 0
    for streams in shards:
        following, seq = partial(streams.get, streams.events, next_by_subj=streams.forget_prefix + key.hex()), 0
        while message := await through_election(partial(following, seq=seq + 1)):
            latest, seq = max(latest, time_forgotten(message)), message.seq
    return latest


async def publish_deletion(streams: Streams, key: bytes, time_ns: int) -> None:
    """This is no tombstone, so it removes nothing, even if the name is in use again."""
    subject, headers = streams.forget_prefix + key.hex(), {DELETED_HEADER: str(time_ns)}
    await through_election(lambda: streams.publish(subject, b"", headers))

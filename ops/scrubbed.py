"""Waiting until the stores' files no longer hold what was forgotten or erased."""

import time
from collections.abc import Mapping

from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime.roll_call import call_roll

_PATIENCE_SECONDS = 60.0
_ROLL_SECONDS = 0.3


async def stores_behind(streams: Streams, tombstones: Mapping[int | None, int]) -> list[str]:
    """Why some may still hold text from before each shard's tombstone. Empty once all that run are known not to."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        present = await call_roll(streams.connection, _ROLL_SECONDS)
        writers = [one for one in present if one.role == "externalizer" and one.shard in tombstones]
        behind = [one for one in writers if one.scrubbed < tombstones[one.shard]]
        if time.monotonic() > deadline or all(one.unready for one in behind):
            reasons = [f"the store on {one.host} is not done: {one.unready or 'see its log'}" for one in behind]
            if tombstones.keys() - {one.shard for one in writers}:
                reasons.append("no externalizer has answered")
            return reasons

"""Which sessions the log holds, across shards."""

import re

from keepline.schemas.subjects import Scope, verb_of
from keepline.workers.jetstream.streams import Streams

_EVENTS = re.compile(r"EVENTS(?:_([0-9]+))?")


async def list_shards(streams: Streams) -> list[int | None]:
    """[None] for a deployment without shards."""
    names = (await streams.api("STREAM.NAMES", {"subject": "keepline.events.>"}))["streams"] or []
    matches = [match for name in names if (match := _EVENTS.fullmatch(name))]
    return [None if match[1] is None else int(match[1]) for match in matches]


async def sessions_in(streams: Streams, shard: int | None, pattern: Scope) -> dict[Scope, int]:
    """The sessions that match, each with its number of messages, duplicates and parts included."""
    found: dict[Scope, int] = {}
    name = "EVENTS" if shard is None else f"EVENTS_{shard}"
    while True:
        query = {"subjects_filter": pattern.subject("events", shard), "offset": len(found)}
        info = await streams.api(f"STREAM.INFO.{name}", query, seconds=30)
        subjects = info["state"].get("subjects") or {}
        found |= {Scope.of(subject): count for subject, count in subjects.items() if verb_of(subject) == "events"}
        if not subjects or len(found) >= info.get("total", 0):
            return found


async def list_sessions(streams: Streams, pattern: Scope) -> dict[Scope, int]:
    found: dict[Scope, int] = {}
    for shard in await list_shards(streams):
        found |= await sessions_in(streams, shard, pattern)
    return found

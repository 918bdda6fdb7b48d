"""How a deployment stands: its streams, its workers, and what is wrong."""

from collections.abc import Iterator
from typing import Any

import msgspec

from keepline.schemas.subjects import stream_name
from keepline.workers.listing import list_shards
from keepline.workers.presence import Presence, call_roll
from keepline.workers.streams import POINTERS, JetStreamRefusal, Streams

_NEARLY_FULL = 0.9


class StreamStatus(msgspec.Struct, frozen=True):
    name: str
    messages: int
    bytes: int
    max_bytes: int | None
    last_seq: int
    replicas: int
    current_replicas: int
    leader: str | None


class Status(msgspec.Struct, frozen=True):
    server: str
    streams: list[StreamStatus]
    workers: list[Presence]
    problems: list[str]


async def survey(streams: Streams, roles: tuple[str, ...], seconds: float) -> Status:
    """Each shard needs a ready worker in each of `roles`. Workers have `seconds` to answer."""
    workers = await call_roll(streams.connection, seconds)
    shards = sorted(
        {*await list_shards(streams), *(one.shard for one in workers)}, key=lambda n: -1 if n is None else n
    )
    shards = shards or [None]
    found, problems = [], []
    for name in (*(stream_name(base, shard) for shard in shards for base in ("EVENTS", "TAGS")), POINTERS):
        try:
            found.append(_stream_status(await streams.api(f"STREAM.INFO.{name}")))
        except JetStreamRefusal as refusal:
            problems.append(f"{name}: {refusal}")
    problems += (problem for stream in found for problem in _stream_problems(stream))
    for shard in shards:
        where = "" if shard is None else f"shard {shard}: "
        problems += (where + text for text in _worker_problems([one for one in workers if one.shard == shard], roles))
    return Status(streams.connection._server_info.get("version", ""), found, workers, problems)


def _stream_status(info: dict[str, Any]) -> StreamStatus:
    config, state, cluster = info["config"], info["state"], info.get("cluster") or {}
    followers = sum(bool(peer.get("current")) and not peer.get("offline") for peer in cluster.get("replicas") or ())
    return StreamStatus(
        name=config["name"],
        messages=state["messages"],
        bytes=state["bytes"],
        max_bytes=config["max_bytes"] if config["max_bytes"] > 0 else None,
        last_seq=state["last_seq"],
        replicas=config["num_replicas"],
        current_replicas=1 + followers,
        leader=cluster.get("leader") if cluster.get("name") else None,
    )


def _stream_problems(stream: StreamStatus) -> Iterator[str]:
    if stream.current_replicas < stream.replicas:
        yield f"{stream.name} has {stream.current_replicas} of {stream.replicas} replicas up to date"
    if stream.max_bytes and stream.bytes > stream.max_bytes * _NEARLY_FULL:
        yield f"{stream.name} is {stream.bytes / stream.max_bytes:.0%} full"


def _worker_problems(workers: list[Presence], roles: tuple[str, ...]) -> Iterator[str]:
    for role in roles:
        if not any(one.role == role for one in workers):
            yield f"no {role} is running"
    for one in workers:
        if one.unready:
            yield f"the {one.role} on {one.host} (pid {one.pid}) is not ready: {one.unready}"
    if len({one.policy for one in workers if one.role == "assembler"}) > 1:
        yield "the assemblers differ in policy, so their prompts differ"

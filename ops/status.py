"""How a deployment stands: its streams, its workers, and what is wrong.

What workers say of themselves is not enough, so a probe is also sent through each shard, and a request by the way that
agents' requests take.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import anyio
import msgspec
from nats.js.api import ClusterInfo

from keepline.bus.connection import server_version
from keepline.bus.requester import NoAnswer
from keepline.bus.transport import Transport
from keepline.ops.attendance import Absent, attendance
from keepline.schemas import requests
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope, stream_name
from keepline.workers.jetstream import roster
from keepline.workers.jetstream.listing import list_shards
from keepline.workers.jetstream.probe import probe_shard
from keepline.workers.jetstream.streams import POINTERS, Streams
from keepline.workers.runtime.peers import ping_subject
from keepline.workers.runtime.roll_call import Presence, call_roll

_NEARLY_FULL = 0.9
_REQUEST_SECONDS = 3
_SERVER_SECONDS = 1.0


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
    # The workers that should have answered, and did not.
    absent: list[Absent] = []
    # What an operator should know, although it may be as they meant it.
    notes: list[str] = []


async def survey(streams: Streams, roles: tuple[str, ...], seconds: float) -> Status:
    """Each shard needs a ready worker in each of `roles`. Workers have `seconds` to answer."""
    found = await look(streams, roles, seconds)
    failures = await probe(streams, {one.shard for one in found.workers})
    return msgspec.structs.replace(found, problems=found.problems + failures)


async def look(streams: Streams, roles: tuple[str, ...], seconds: float) -> Status:
    """The quick half of a survey: what the workers and the server say. It raises `NoAnswer` if the server is silent."""
    workers = await call_roll(streams.connection, seconds)
    await _hear_the_server(streams)
    shards = await _shards(streams, {one.shard for one in workers})
    status = Status("{}.{}.{}".format(*server_version(streams.connection)), [], workers, [], [], [])
    places: dict[int | None, list[roster.Place]] = {}

    async def read_places(shard: int | None) -> None:
        places[shard] = await roster.read(streams.of_shard(shard))

    async def read_stream(name: str) -> None:
        status.streams.append(await _stream_status(streams, name))

    names = [*(stream_name(base, shard) for shard in shards for base in ("EVENTS", "TAGS")), POINTERS]
    failures = await _failures(
        {f"{_where(shard)}the roster cannot be read": partial(read_places, shard) for shard in shards}
        | {name: partial(read_stream, name) for name in names}
        | {"the NATS account": partial(_check_account, streams)}
    )
    if failures:
        # It may have gone meanwhile, which is then the one cause of them all.
        await _hear_the_server(streams)
    status.streams.sort(key=lambda one: names.index(one.name))
    heard = {one.id for one in workers}
    unheard = [place for own in places.values() for place in own if place.id not in heard and not place.stopped_ms]
    if await roster.answering(streams, unheard):
        # It was busy, or has just started.
        workers += (one for one in await call_roll(streams.connection, seconds) if one.id not in heard)
    for shard in shards:
        taken = attendance(shard, [one for one in workers if one.shard == shard], places.get(shard, []), roles)
        status.absent.extend(taken.absent)
        status.problems.extend(_where(shard) + text for text in taken.problems)
        status.notes.extend(_where(shard) + text for text in taken.notes)
    status.problems.extend([*failures, *(text for stream in status.streams for text in _stream_problems(stream))])
    return status


async def probe(streams: Streams, known: set[int | None]) -> list[str]:
    """The slow half: why work does not get through. `known` are the shards that have workers."""
    return await _failures(
        {"a request failed": partial(_ask_as_an_agent, streams)}
        | {
            f"{_where(shard)}the probe failed": partial(probe_shard, streams.of_shard(shard))
            for shard in await _shards(streams, known)
        }
    )


async def dismiss_the_absent(streams: Streams) -> None:
    for shard in await list_shards(streams):
        await roster.dismiss_the_absent(streams.of_shard(shard))


async def _hear_the_server(streams: Streams) -> None:
    """A server that works says at once that nobody has this id. It is asked twice, in case this process was held up."""
    for is_last in (False, True):
        try:
            await streams.requester.ask(ping_subject("nobody"), b"", None, _SERVER_SECONDS)
        except NoAnswer as silence:
            if not silence.timed_out and streams.connection.is_connected:
                return
            if is_last:
                raise


async def _shards(streams: Streams, known: set[int | None]) -> list[int | None]:
    # If JetStream does not answer, the workers may know why, so they are still shown.
    with suppress(NoAnswer):
        known = known.union(await list_shards(streams))
    return sorted(known, key=lambda n: -1 if n is None else n) or [None]


def _where(shard: int | None) -> str:
    return "" if shard is None else f"shard {shard}: "


async def _failures(checks: Mapping[str, Callable[[], Awaitable[None]]]) -> list[str]:
    """Run the checks at once. Each failure is told under its check's name."""
    causes: dict[str, str] = {}

    async def run(name: str) -> None:
        try:
            await checks[name]()
        except KeeplineError as error:
            causes[name] = error.message

    async with anyio.create_task_group() as tasks:
        for name in checks:
            tasks.start_soon(run, name)
    return [f"{name}: {causes[name]}" for name in checks if name in causes]


async def _ask_as_an_agent(streams: Streams) -> None:
    """With no shard in its subject, so it also shows whether the server's mapping is in place."""
    transport = Transport(streams.connection, _REQUEST_SECONDS)
    await transport.ask(Scope("_", "_"), "state", requests.StateRequest(), requests.State)


async def _check_account(streams: Streams) -> None:
    used, limits = await streams.storage()
    if 0 < limits["max_storage"] * _NEARLY_FULL < used:
        raise KeeplineError("full", f"its storage is {used / limits['max_storage']:.0%} full")


async def _stream_status(streams: Streams, name: str) -> StreamStatus:
    is_tags = name.startswith("TAGS")
    info = await streams.manager.stream_info(name, "keepline.tags.%probe.>" if is_tags else "keepline.forget.*.probe")
    config, state, cluster = info.config, info.state, info.cluster or ClusterInfo()
    return StreamStatus(
        name=config.name or "",
        messages=state.messages - sum((state.subjects or {}).values()),
        bytes=state.bytes,
        max_bytes=config.max_bytes if (config.max_bytes or 0) > 0 else None,
        last_seq=state.last_seq,
        replicas=config.num_replicas or 1,
        current_replicas=1 + sum(bool(peer.current) and not peer.offline for peer in cluster.replicas or ()),
        leader=cluster.leader if cluster.name else None,
    )


def _stream_problems(stream: StreamStatus) -> Iterator[str]:
    if stream.current_replicas < stream.replicas:
        yield f"{stream.name} has {stream.current_replicas} of {stream.replicas} replicas up to date"
    if stream.max_bytes and stream.bytes > stream.max_bytes * _NEARLY_FULL:
        yield f"{stream.name} is {stream.bytes / stream.max_bytes:.0%} full"

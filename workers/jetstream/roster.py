"""The roster: the workers that a shard should have. It outlasts them, so a worker is missed whenever somebody asks.

Each worker holds a place. One that starts takes over the place of an absent worker of its role, and otherwise adds a
place, so restarts leave the roster as long as it was. If it finds everyone absent, the shard is starting afresh,
perhaps with other workers than before, and so does the roster. One that is told to stop notes that on its place.

A shard's roster is one message in MARKS. Only health reads it, and no work waits for it.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

import anyio
import msgspec

from keepline.bus.requester import NoAnswer
from keepline.bus.retry import retry
from keepline.schemas.errors import KeeplineError
from keepline.schemas.headers import CONDITION
from keepline.workers.jetstream.streams import MARKS, Streams
from keepline.workers.runtime.peers import ping_subject
from keepline.workers.runtime.roll_call import Presence

_PING_SECONDS = 1.0
_WRITE_SECONDS = 2.0
_REVIEW_SECONDS = 10.0

logger = logging.getLogger("keepline")


class Place(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    role: str
    host: str
    pid: int
    # When it was told to stop, in Unix milliseconds. A worker that dies leaves this at 0.
    stopped_ms: int = 0


async def read(streams: Streams) -> list[Place]:
    return (await _newest(streams))[1]


async def answering(streams: Streams, places: Iterable[Place]) -> set[str]:
    """The ids of those that answer a ping."""
    found: set[str] = set()

    async def ping(place: Place) -> None:
        with suppress(KeeplineError):
            await streams.requester.ask(ping_subject(place.id), b"", None, _PING_SECONDS)
            found.add(place.id)

    async with anyio.create_task_group() as pings:
        for place in places:
            pings.start_soon(ping, place)
    return found


def with_newcomer(places: list[Place], newcomer: Place, running: set[str]) -> list[Place]:
    if not running:
        return [newcomer]
    vacant = (place for place in places if place.role == newcomer.role and place.id not in running)
    # First one that died, since that is a fault until it is replaced. Then the one that is likeliest to be restarting.
    taken = min(vacant, key=lambda one: (one.stopped_ms > 0, one.host != newcomer.host, -one.stopped_ms), default=None)
    return [*(place for place in places if place is not taken), newcomer]


async def hold_a_place(streams: Streams, me: Presence, told_to_stop: anyio.Event) -> None:
    """A worker that was frozen or cut off may have lost its place, and then takes one again."""

    async def joined(places: list[Place]) -> list[Place]:
        if any(place.id == me.id for place in places):
            return places
        running = await answering(streams, (place for place in places if not place.stopped_ms))
        return with_newcomer(places, Place(me.id, me.role, me.host, me.pid), running)

    try:
        while not told_to_stop.is_set():
            try:
                await _change(streams, joined)
            except KeeplineError as error:
                logger.debug("cannot take a place on the roster: %s", error)
            with anyio.move_on_after(_REVIEW_SECONDS):
                await told_to_stop.wait()
    finally:
        if told_to_stop.is_set():
            await _sign_off(streams, me)


async def _sign_off(streams: Streams, me: Presence) -> None:
    async def stopped(places: list[Place]) -> list[Place]:
        now = int(1000 * time.time())
        return [msgspec.structs.replace(place, stopped_ms=now) if place.id == me.id else place for place in places]

    with anyio.move_on_after(_WRITE_SECONDS, shield=True), suppress(KeeplineError):
        await _change(streams, stopped)
        return
    logger.warning("cannot note on the roster that this worker was told to stop, so it will be taken for dead")


async def dismiss_the_absent(streams: Streams) -> None:
    async def present(places: list[Place]) -> list[Place]:
        running = await answering(streams, places)
        return [place for place in places if place.id in running]

    await _change(streams, present)


async def _change(streams: Streams, changed: Callable[[list[Place]], Awaitable[list[Place]]]) -> None:
    """The server refuses the write if another came after our read, and then the change is made to that one."""

    async def attempt() -> None:
        seq, places = await _newest(streams)
        if (after := await changed(places)) != places:
            condition = {CONDITION: str(seq)}
            await streams.publish(_subject(streams), msgspec.json.encode(after), condition, _WRITE_SECONDS)

    def may_pass(error: KeeplineError) -> bool:
        return error.code == "conflict" or (isinstance(error, NoAnswer) and streams.connection.is_connected)

    await retry(attempt, _REVIEW_SECONDS, may_pass)


async def _newest(streams: Streams) -> tuple[int, list[Place]]:
    message = await streams.get(MARKS, last_by_subj=_subject(streams))
    if message is None:
        return 0, []
    try:
        return message.seq, msgspec.json.decode(message.body, type=list[Place])
    except msgspec.MsgspecError:
        # The workers that run will find their places gone, and write it anew.
        return message.seq, []


def _subject(streams: Streams) -> str:
    return f"{streams.mark_subject}-roster"

"""The other workers of this shard, and which of them have fallen silent.

Each announces itself twice a second. One that stops is pinged. If the server says that nobody listens, it has ended,
and is forgotten. If the ping just goes unanswered, it is still connected but does nothing: it is silent. The server
soon drops such a client, and from then on nobody can tell whether it has ended. So it counts as silent until it speaks
again, a new worker takes its role, or some minutes have passed.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import anyio
import msgspec
import nats.errors
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg

from keepline.bus.requester import NoAnswer, Requester
from keepline.schemas.subjects import may_answer, stream_name
from keepline.workers.runtime.roll_call import Presence

_ANNOUNCE_SECONDS = 0.5
_OVERDUE_SECONDS = 1.5
_PING_SECONDS = 1.0
_SILENT_SECONDS = 300
_MAX_PEERS = 1024


@dataclass
class _Peer:
    presence: Presence
    heard_at: float
    silent: bool = False


class Peers:
    def __init__(self, connection: Connection, describe_self: Callable[[], Presence]) -> None:
        self.me = describe_self()
        self._connection, self._describe_self = connection, describe_self
        self._requester = Requester(connection)
        self._subject = f"keepline.alive.{stream_name('EVENTS', self.me.shard)}"
        self._known: dict[str, _Peer] = {}

    def speaking(self, role: str) -> list[Presence]:
        return [peer.presence for peer in self._known.values() if peer.presence.role == role and not peer.silent]

    def silent(self) -> list[Presence]:
        """Each as it last described itself, but unready."""
        now = time.monotonic()
        return [
            msgspec.structs.replace(peer.presence, unready=f"silent for {now - peer.heard_at:.0f} s; is it frozen?")
            for peer in self._known.values()
            if peer.silent
        ]

    async def answer_roll_call(self, _: Msg) -> bytes:
        return msgspec.json.encode(msgspec.structs.replace(self._describe_self(), silent_peers=self.silent()))

    async def run(self) -> None:
        await self._connection.subscribe(ping_subject(self.me.id), cb=self._on_ping)
        await self._connection.subscribe(self._subject, cb=self._on_announcement)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._ping_the_overdue)
            while True:
                await self._announce()
                await anyio.sleep(_ANNOUNCE_SECONDS)

    async def _announce(self) -> None:
        if self._connection.is_connected:
            with suppress(nats.errors.Error):
                await self._connection.publish(self._subject, msgspec.json.encode(self._describe_self()))

    async def _on_announcement(self, message: Msg) -> None:
        with suppress(msgspec.MsgspecError):
            presence = msgspec.json.decode(message.data, type=Presence)
            is_new = presence.id not in self._known
            if presence.id != self.me.id and (not is_new or len(self._known) < _MAX_PEERS):
                self._known[presence.id] = _Peer(presence, time.monotonic())
                if is_new:
                    await self._announce()

    def _has_successor(self, peer: _Peer) -> bool:
        others = (other for other in self._known.values() if other.presence.role == peer.presence.role)
        return any(other.heard_at - other.presence.uptime_seconds > peer.heard_at for other in others)

    async def _on_ping(self, message: Msg) -> None:
        if may_answer(message.reply):
            with suppress(nats.errors.Error):
                await self._connection.publish(message.reply)

    async def _ping_the_overdue(self) -> None:
        while True:
            await anyio.sleep(_ANNOUNCE_SECONDS / 2)
            async with anyio.create_task_group() as pings:
                for peer in list(self._known.values()):
                    quiet = time.monotonic() - peer.heard_at
                    if peer.silent and (quiet > _SILENT_SECONDS or self._has_successor(peer)):
                        del self._known[peer.presence.id]
                    elif not peer.silent and quiet > _OVERDUE_SECONDS:
                        pings.start_soon(self._ping, peer)

    async def _ping(self, peer: _Peer) -> None:
        try:
            await self._requester.ask(ping_subject(peer.presence.id), b"", None, _PING_SECONDS)
        except NoAnswer as silence:
            if self._known.get(peer.presence.id) is not peer:
                return
            if silence.timed_out:
                peer.silent = await self._hears_itself()
            else:
                del self._known[peer.presence.id]

    async def _hears_itself(self) -> bool:
        """If not, it is this worker's connection that is stuck."""
        with suppress(NoAnswer):
            await self._requester.ask(ping_subject(self.me.id), b"", None, _PING_SECONDS)
            return True
        return False


def ping_subject(worker_id: str) -> str:
    return f"keepline.ping.{worker_id}"

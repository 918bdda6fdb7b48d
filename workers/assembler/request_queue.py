"""An assembler's place in its shard's queue group, and how the others take it from one that is frozen.

The server gives each request to any member, even a frozen one, and no client can end another's subscription. But a
subscription can be made to end by itself after a number of messages. So assemblers that have company subscribe for a
limited number, and subscribe anew long before it is reached. When one falls silent, the others send enough blank
messages to use up what it has left.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import anyio
import nats.errors
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from keepline.workers.runtime.peers import Peers

QUEUE = "assemblers"

_LEASE_MESSAGES = 1024
_RENEW_AFTER = _LEASE_MESSAGES // 4
_BLANKS_AT_ONCE = 64
# The server picks members at random, and a member has two subscriptions while it renews one.
_SPARE = 1.5

Handler = Callable[[Msg], Awaitable[None]]

log = logging.getLogger("keepline")


class Membership:
    """The subscription to one subject, while it is wanted."""

    def __init__(self, connection: Connection, subject: str, handler: Handler, renew_soon: Callable[[], None]) -> None:
        self.wanted = False
        self.subject = subject
        self._connection, self._handler, self._renew_soon = connection, handler, renew_soon
        self._subscription: Subscription | None = None
        self._limited, self._received = False, 0

    async def update(self, limited: bool) -> Subscription | None:
        """Returns a subscription that is no longer needed."""
        old = self._subscription
        if not self.wanted:
            self._subscription = None
        elif old is None or limited != self._limited or (limited and self._received >= _RENEW_AFTER):
            self._limited, self._received = limited, 0
            self._subscription = await self._connection.subscribe(self.subject, QUEUE, self._receive)
            if limited:
                # `subscribe(max_msgs=...)` would count only in this process, and not tell the server.
                await self._subscription.unsubscribe(limit=_LEASE_MESSAGES)
        return None if old is self._subscription else old

    async def _receive(self, message: Msg) -> None:
        self._received += 1
        if self._limited and self._received == _RENEW_AFTER:
            self._renew_soon()
        if message.reply:
            await self._handler(message)


class RequestQueue:
    def __init__(self, connection: Connection, peers: Peers, handlers: Mapping[str, Handler]) -> None:
        self._connection, self._peers = connection, peers
        self._changed = anyio.Event()
        self._members = [Membership(connection, *entry, self._wake) for entry in handlers.items()]
        self._evicted: set[str] = set()
        self._leaving = 0
        peers.on_change = self._wake

    def take(self, subjects: set[str]) -> None:
        """From now on, take requests on these subjects and on no others."""
        for member in self._members:
            if member.wanted != (member.subject in subjects):
                member.wanted = not member.wanted
                self._wake()

    async def stop_taking(self, subjects: set[str] | None = None) -> None:
        """Of all subjects by default. Returns once every request that was on its way has been handed over."""
        wanted = {member.subject for member in self._members if member.wanted}
        self.take(set() if subjects is None else wanted - subjects)
        while self._changed.is_set() or self._leaving:
            await anyio.sleep(0.01)

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                with anyio.move_on_after(1):
                    await self._changed.wait()
                self._changed = anyio.Event()
                silent = {one.id for one in self._peers.silent() if one.role == "assembler"}
                others = len(self._peers.speaking("assembler"))
                self._leaving += 1
                for member in self._members:
                    if old := await member.update(limited=bool(others or silent)):
                        self._leaving += 1
                        tasks.start_soon(self._drain, old)
                self._leaving -= 1
                if silent - self._evicted:
                    log.warning("an assembler is silent; taking it out of the queue group")
                    # Each assembler that speaks sends its share.
                    members = others + 1 + len(silent)
                    tasks.start_soon(self._send_blanks, int(_SPARE * _LEASE_MESSAGES * members / (others + 1)))
                self._evicted = silent

    def _wake(self) -> None:
        self._changed.set()

    async def _drain(self, subscription: Subscription) -> None:
        with suppress(nats.errors.Error), anyio.move_on_after(5):
            await subscription.drain()  # type: ignore[no-untyped-call]
        self._leaving -= 1

    async def _send_blanks(self, count: int) -> None:
        """A few at a time, so that real requests are answered in between."""
        with suppress(nats.errors.Error):
            for member in self._members:
                for _ in range(0, count, _BLANKS_AT_ONCE):
                    for _ in range(_BLANKS_AT_ONCE):
                        await self._connection.publish(member.subject.replace("*", "_"))
                    await self._connection.flush()

"""The connections that all integrations in a process share.

Frameworks call from any thread and any event loop, and have no moment at which to close a plug-in. So the
connections live on a loop of their own, open on first use and close at exit.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
from cachetools import LRUCache

from keepline.client.background import BackgroundLoop
from keepline.client.client import Client
from keepline.client.turn import Conversation

Value = TypeVar("Value")

# A conversation that falls out is read from the log again when it next speaks.
_MOST_CONVERSATIONS = 1024
_CLOSE_SECONDS = 5.0


@dataclass
class Server:
    url: str
    timeout: float
    options: Mapping[str, Any]
    # Until then, by the monotonic clock, those who may pass their history through do so without trying.
    resting_until: float = 0.0
    failure: str = ""
    _client: Client | None = None
    # A task that no caller owns: all who wait share one attempt, which goes on if the first of them is cancelled.
    _connecting: asyncio.Task[Client] | None = None
    _conversations: LRUCache[tuple[str, str, str | None], Conversation] = field(
        default_factory=lambda: LRUCache(_MOST_CONVERSATIONS)
    )

    async def conversation(self, agent: str, name: str, space: str | None) -> Conversation:
        if self._client is None:
            if self._connecting is None or self._connecting.done():
                self._connecting = asyncio.create_task(self._connect())
            await asyncio.shield(self._connecting)
        assert self._client is not None
        if (key := (agent, name, space)) not in self._conversations:
            # Frameworks change messages in place, which a prompt built from deltas would carry into the next.
            self._conversations[key] = Conversation(self._client.session(agent, name, deltas=False, space=space))
        return self._conversations[key]

    async def close(self) -> None:
        if self._client is not None:
            with anyio.move_on_after(_CLOSE_SECONDS), suppress(Exception):
                await self._client.close()

    async def _connect(self) -> Client:
        self._client = await Client.connect(self.url, retry_for=self.timeout, **self.options)
        return self._client


class _Connections:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._guard = threading.Lock()
        self._loop: BackgroundLoop | None = None
        self._servers: list[Server] = []

    def server(self, url: str, timeout: float, options: Mapping[str, Any]) -> Server:
        with self._guard:
            for server in self._servers:
                if (server.url, server.timeout, server.options) == (url, timeout, options):
                    return server
            self._servers.append(Server(url, timeout, options))
            return self._servers[-1]

    @property
    def loop(self) -> BackgroundLoop:
        with self._guard:
            self._loop = self._loop or BackgroundLoop()
            return self._loop

    def submit(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        return self.loop.submit(work)

    def close(self) -> None:
        with self._guard:
            loop, servers, self._loop, self._servers = self._loop, self._servers, None, []
        if loop is not None:
            for server in servers:
                loop.run(server.close())
            loop.close()


connections = _Connections()
atexit.register(connections.close)
if hasattr(os, "register_at_fork"):
    # A forked child has the parent's sockets but not its thread.
    os.register_at_fork(after_in_child=connections.start_afresh)

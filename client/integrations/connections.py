"""The connections that all integrations in a process share.

Frameworks call from any thread and any event loop, and have no moment at which to close a plug-in. So the
connections live on a loop of their own, open on first use and close at exit.
"""

import asyncio
import atexit
import os
import threading
from collections import OrderedDict
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from keepline.client.core import Client
from keepline.client.session import Session

Value = TypeVar("Value")

# A conversation that falls out is read from the log again when it next speaks.
_MOST_CONVERSATIONS = 1024
_CLOSE_SECONDS = 5.0


@dataclass
class Conversation:
    session: Session
    # Held from publishing a history until its prompt is assembled.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    # Of the model's last reply, until that reply is published.
    usage: Any = None
    # Calls in a row that shared nothing with the log.
    rewrites: int = 0
    warned: list[str] = field(default_factory=list)


@dataclass
class Server:
    url: str
    timeout: float
    options: Mapping[str, Any]
    # Until then, by the monotonic clock, those who may pass their history through do so without trying.
    resting_until: float = 0.0
    failure: str = ""
    _client: Client | None = None
    _connecting: asyncio.Task[Client] | None = None
    _conversations: OrderedDict[tuple[str, str], Conversation] = field(default_factory=OrderedDict)

    async def conversation(self, agent: str, name: str) -> Conversation:
        if self._client is None:
            if self._connecting is None or self._connecting.done():
                self._connecting = asyncio.create_task(self._connect())
            await asyncio.shield(self._connecting)
        assert self._client is not None
        if (agent, name) not in self._conversations:
            # Frameworks change messages in place, which a prompt built from deltas would carry into the next.
            self._conversations[agent, name] = Conversation(self._client.session(agent, name, deltas=False))
            if len(self._conversations) > _MOST_CONVERSATIONS:
                self._conversations.popitem(last=False)
        self._conversations.move_to_end((agent, name))
        return self._conversations[agent, name]

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()

    async def _connect(self) -> Client:
        self._client = await Client.connect(self.url, retry_for=self.timeout, **self.options)
        return self._client


class _Connections:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._guard = threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._servers: list[Server] = []

    def server(self, url: str, timeout: float, options: Mapping[str, Any]) -> Server:
        with self._guard:
            for server in self._servers:
                if (server.url, server.timeout, server.options) == (url, timeout, options):
                    return server
            self._servers.append(Server(url, timeout, options))
            return self._servers[-1]

    def submit(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        with self._guard:
            if self._running is None:
                loop = asyncio.new_event_loop()
                self._running = loop, threading.Thread(target=loop.run_forever, name="keepline", daemon=True)
                self._running[1].start()
            return asyncio.run_coroutine_threadsafe(work, self._running[0])

    def close(self) -> None:
        with self._guard:
            running, servers, self._running, self._servers = self._running, self._servers, None, []
        if running is not None:
            loop, thread = running
            asyncio.run_coroutine_threadsafe(_wind_down(servers), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


async def _wind_down(servers: list[Server]) -> None:
    closing = (asyncio.wait_for(server.close(), _CLOSE_SECONDS) for server in servers)
    await asyncio.gather(*closing, return_exceptions=True)
    rest = asyncio.all_tasks() - {asyncio.current_task()}
    for task in rest:
        task.cancel()
    await asyncio.gather(*rest, return_exceptions=True)


connections = _Connections()
atexit.register(connections.close)
if hasattr(os, "register_at_fork"):
    # A forked child has the parent's sockets but not its thread.
    os.register_at_fork(after_in_child=connections.start_afresh)

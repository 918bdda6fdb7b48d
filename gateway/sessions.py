"""The gateway as a client of the pipeline. What it keeps here is a cache of the log."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio
from cachetools import LRUCache
from msgspec.structs import asdict

from keepline.client import Client, Session
from keepline.gateway.directory import LIST_SESSION, Directory
from keepline.schemas.errors import bad_request
from keepline.workers.settings import Settings

_SESSIONS_KEPT = 256
_DIRECTORIES_KEPT = 64


class Borrowed(NamedTuple):
    # It remembers the request's history and prompt, so no other request has it meanwhile.
    session: Session
    # Held by one of the session's requests at a time, while it writes and assembles.
    lock: anyio.Lock


class Sessions:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._idle: LRUCache[tuple[str, str], Session] = LRUCache(_SESSIONS_KEPT)
        self._locks: WeakValueDictionary[tuple[str, str], anyio.Lock] = WeakValueDictionary()
        self._directories: LRUCache[str, Directory] = LRUCache(_DIRECTORIES_KEPT)

    @classmethod
    async def connect(cls, settings: Settings) -> "Sessions":
        retry_for = settings.gateway.timeout_seconds
        return cls(await Client.connect(settings.url, retry_for=retry_for, **asdict(settings.nats)))

    @contextmanager
    def borrow(self, agent: str, name: str) -> Iterator[Borrowed]:
        if name == LIST_SESSION:
            raise bad_request(f"the session name {LIST_SESSION} is the gateway's own")
        session = self._idle.pop((agent, name), None) or self.client.session(agent, name)
        try:
            yield Borrowed(session, self._locks.setdefault((agent, name), anyio.Lock(fast_acquire=True)))
        finally:
            self._idle[agent, name] = session

    def directory(self, agent: str) -> Directory:
        if agent not in self._directories:
            self._directories[agent] = Directory(self.client, agent)
        return self._directories[agent]

"""The gateway as a client of the pipeline. What it keeps here is a cache of the log."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import anyio
from cachetools import LRUCache
from msgspec.structs import asdict

from keepline.bus.transport import Transport
from keepline.client import Client, Context, Session, redact_secrets
from keepline.client.sync.echoes import Gist
from keepline.client.sync.fingerprints import Fingerprint
from keepline.client.sync.matching import Handed, History
from keepline.client.sync.synchronizer import read_history
from keepline.gateway.paths import Path
from keepline.schemas.bodies import Erased
from keepline.schemas.requests import FIND, AssembleRequest, FindReply, FindRequest
from keepline.schemas.subjects import Scope
from keepline.schemas.vocabulary import Format
from keepline.workers.settings import Settings

_SESSIONS_KEPT = 256
# Of the histories whose messages have been read, so that the next request need only hash them.
_BYTES_REMEMBERED = 256 * 1024 * 1024


class SharedSession(Session):
    """A session that other requests, at this gateway or another, may move to their own branches at any moment."""

    @property
    def erased(self) -> list[Erased]:
        return self._erased

    async def hold(self, history: History, tools: Iterable[Any], format: Format, path: Path | None) -> None:
        """`sync`. With a `path`, it raises `Parted` unless that proves the session to be this history's."""
        await self._synchronizer.sync(history, format, None, self._answering.headers(), tools, path)

    async def add_reply(self, messages: Iterable[Any], format: Format, usage: Any, path: str) -> None:
        await self._synchronizer.add_reply(messages, format, usage, self._answering.headers(), path)

    async def locate(self, history: History, tools: Iterable[Any], path: Path | None) -> tuple[int, int] | None:
        return await self._synchronizer.locate(history, tools, path)

    async def own_prompt(self, budget: int, format: Format, model: str | None, recall: bool) -> Context:
        """The prompt for the last history and its replies, wherever the session has gone since."""
        context = await self.assemble(budget, format=format, model=model, recall=recall)
        if context.head == self.synced_head or await self._synchronizer.holds_at(int(context.head)):
            return context
        asked = AssembleRequest(budget=budget, format=format, model=model, recall=recall, at=self.synced_head)
        return await self._assemble(asked, is_answered=True)


class Borrowed(NamedTuple):
    # It remembers the request's history and prompt, so no other request has it meanwhile.
    session: SharedSession
    # Held by one of the session's requests at a time, while it writes and assembles.
    lock: anyio.Lock


class Sessions:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._transport: Transport = client._transport
        self._idle: LRUCache[tuple[str, str], SharedSession] = LRUCache(_SESSIONS_KEPT)
        self._locks: WeakValueDictionary[tuple[str, str], anyio.Lock] = WeakValueDictionary()
        self._readings: dict[bytes, tuple[Fingerprint, Gist]] = {}
        self._bytes_read = 0

    @classmethod
    async def connect(cls, settings: Settings) -> "Sessions":
        own = settings.gateway
        redact = redact_secrets if own.redact else None
        return cls(
            await Client.connect(settings.url, retry_for=own.timeout_seconds, redact=redact, **asdict(settings.nats))
        )

    @contextmanager
    def borrow(self, agent: str, name: str) -> Iterator[Borrowed]:
        session = self._idle.pop((agent, name), None) or SharedSession(
            self._transport, agent, name, format="openai-chat", sole_writer=False, deltas=True
        )
        try:
            yield Borrowed(session, self._locks.setdefault((agent, name), anyio.Lock(fast_acquire=True)))
        finally:
            self._idle[agent, name] = session

    def read(self, messages: Sequence[Any]) -> list[Handed]:
        if self._bytes_read > _BYTES_REMEMBERED:
            self._readings, self._bytes_read = {}, 0
        handed, readings = read_history(messages, self._readings)
        new = len(readings.keys() - self._readings.keys())
        # A history grows at its end, and what is remembered of a message is at most about its size.
        self._bytes_read += sum(1000 + len(message.body) for message in handed[len(handed) - new :])
        self._readings |= readings
        return handed

    async def find(self, agent: str, path: Path) -> list[str]:
        """The sessions that a history may go on in, the likeliest first."""
        found = (await self._ask(agent, FindRequest([clue.key for clue in path.clues]))).sessions
        return path.sessions_among(found)

    async def erased(self, agent: str, session: str) -> list[Erased]:
        """What was erased from a session or, if none is named, from any of the agent's."""
        if session:
            return (await self.client.session(agent, session).state()).erased
        return (await self._ask(agent, FindRequest(erased=True))).erased

    async def _ask(self, agent: str, request: FindRequest) -> FindReply:
        return await self._transport.ask(Scope.named(agent, "_"), FIND, request, FindReply)


def new_names(run: str) -> list[str]:
    """For a conversation that has no session yet. The first of a run gets the run's own name."""
    own = secrets.token_hex(10)
    return [run, f"{run}/{own}"] if run else [own]

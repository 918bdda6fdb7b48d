"""The async client."""

import os
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Self

from keepline.client import connection
from keepline.client.access import Access
from keepline.client.redaction import Redactor
from keepline.client.session import Session
from keepline.client.transport import Transport
from keepline.schemas.vocabulary import Format

File = str | os.PathLike[str] | None

# A cluster takes up to about 9 s to replace a leader.
RETRY_SECONDS = 30.0


class Client:
    """A connection to keepline, for any number of agents and sessions. It reconnects by itself."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    @classmethod
    def connect(
        cls,
        url: str = connection.DEFAULT_URL,
        *,
        retry_for: float = RETRY_SECONDS,
        redact: Redactor | None = None,
        user: str | None = None,
        password: str | None = None,
        token: str | None = None,
        credentials: File = None,
        tls_ca: File = None,
        tls_cert: File = None,
        tls_key: File = None,
        **nats_options: Any,
    ) -> "_Connecting":
        """Use with `async with`, or `await` it and call `close`.

        A call is retried for `retry_for` seconds before it fails. `redact` rewrites each text in an event before the
        event leaves this process. `credentials` is a NATS `.creds` file or an NKey seed file. Other options go to
        nats-py's `connect`.
        """
        given = (user, password, token, credentials, tls_ca, tls_cert, tls_key)
        access = Access(*(os.fspath(value or "") for value in given))

        async def opened() -> Client:
            return cls(Transport(await connection.connect(url, access, **nats_options), retry_for, redact))

        return _Connecting(opened)

    def session(
        self, agent: str, name: str, *, format: Format = "openai-chat", sole_writer: bool = False, deltas: bool = True
    ) -> Session:
        """A handle on a session, which exists from its first event.

        `sole_writer` says that only this handle publishes to it, which saves each request a look at the stream.
        """
        return Session(self._transport, agent, name, format=format, sole_writer=sole_writer, deltas=deltas)

    async def close(self) -> None:
        await self._transport.connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _Connecting:
    def __init__(self, opened: Callable[[], Awaitable[Client]]) -> None:
        self._opened = opened

    def __await__(self) -> Generator[Any, None, Client]:
        return self._opened().__await__()

    async def __aenter__(self) -> Client:
        self._client = await self._opened()
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

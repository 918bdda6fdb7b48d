"""The async client."""

import os
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Self

from keepline.bus import connection
from keepline.bus.access import Access
from keepline.bus.transport import Transport
from keepline.client.session import Session
from keepline.schemas.event_texts import Redactor, redact_event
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
        """Connect to the NATS servers at `url`. Use with `async with`, or `await` it and call `close`.

        A call is retried for `retry_for` seconds before it fails. `redact` rewrites each text in an event before the
        event leaves this process. Sign in with `user` and `password`, a `token`, or `credentials`, which is a NATS
        `.creds` file or an NKey seed file. `tls_ca`, `tls_cert` and `tls_key` are PEM files. `nats_options` go to
        nats-py's `connect`. Raises `KeeplineError` if no server can be reached or the sign-in is refused.
        """
        given = (user, password, token, credentials, tls_ca, tls_cert, tls_key)
        access = Access(*(os.fspath(value or "") for value in given))
        rewrite = (lambda body: redact_event(body, redact)) if redact else None

        async def opened() -> Client:
            return cls(Transport(await connection.connect(url, access, **nats_options), retry_for, rewrite))

        return _Connecting(opened)

    def session(
        self,
        agent: str,
        name: str,
        *,
        format: Format = "openai-chat",
        sole_writer: bool = False,
        deltas: bool = True,
        space: str | None = None,
    ) -> Session:
        """A handle on the session `name` of `agent`, which exists from its first event.

        `format` is the default for its messages and prompts. `sole_writer` says that only this handle publishes to it,
        which saves each request a look at the stream. `deltas=False` fetches each prompt whole. Raises `bad_request`
        for a name that is empty or too long.

        With `space`, the session joins that space of the agent's when the handle is first used, and stays in it. That
        use raises `conflict` if the session is in another.
        """
        return Session(self._transport, agent, name, format=format, sole_writer=sole_writer, deltas=deltas, space=space)

    async def close(self) -> None:
        """Close the connection. Its sessions then raise `unavailable`."""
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

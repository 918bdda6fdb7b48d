"""Connecting to NATS, the same way for agents, workers and commands. All use of nats-py's private names is here."""

import asyncio
import logging
import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol
from urllib.parse import urlsplit
from weakref import WeakSet

import anyio
import nats.errors
from nats.aio.client import Client as Connection
from nats.aio.subscription import Subscription

from keepline.bus import local_token
from keepline.bus.access import Access, servers_of, without_secrets
from keepline.schemas.errors import KeeplineError

DEFAULT_URL = "nats://127.0.0.1:4222"
CONNECT_SECONDS = 5.0
OLDEST_SERVER = (2, 11)

# The options of nats-py that name who connects.
_SIGN_INS = frozenset({"user", "token", "user_credentials", "user_jwt_cb", "nkeys_seed", "nkeys_seed_str"})
_DENIAL = re.compile(r'permissions violation for (publish|subscription) to "(.*?)"', re.IGNORECASE)
_OPTIONS = {
    "max_reconnect_attempts": -1,
    "reconnect_time_wait": 0.25,
    # The server's own pings wait behind a long reply, and it would drop us for them. It sends none while it hears ours.
    "ping_interval": 0.5,
    "max_outstanding_pings": 60,
    # Room for the largest event while the socket drains.
    "pending_size": 8 * 1024 * 1024,
}

logger = logging.getLogger("keepline")


class Watcher(Protocol):
    def on_denial(self, action: str, subject: str) -> None:
        """The server refused to "publish" or a "subscription". It gives the subject in lower case."""

    def on_loss(self) -> None:
        """The connection broke, and replies that were on their way are gone."""


class SteadyConnection(Connection):
    """nats-py's client, mended where it would stop for good, and telling its watchers what it would only log."""

    def __init__(self) -> None:
        super().__init__()
        self.watchers: WeakSet[Watcher] = WeakSet()
        self.trouble = ""
        # See `skip_the_queue`.
        self.unqueued: WeakSet[Subscription] = WeakSet()

    async def close(self) -> None:
        try:
            await super().close()
        except asyncio.CancelledError:
            # Closing cancels a reconnection, and with it a future that closing then awaits. If that reached the
            # caller, its whole task group would end without an error.
            if (task := asyncio.current_task()) and task.cancelling():
                raise

    async def _connect_to_server(self, s: Any) -> None:
        await super()._connect_to_server(s)
        # uvloop raises at a write to a socket that has just closed, which would end the writer or the reconnection.
        for name in ("write", "writelines"):
            setattr(self._transport, name, partial(_write_unless_closed, getattr(self._transport, name)))

    async def _send_ping(self, future: asyncio.Future[Any] | None = None) -> None:
        # nats-py writes a ping ahead of the commands that it still holds, so `flush` could return before the server
        # had them.
        write_now(self)
        await super()._send_ping(future)

    async def _process_err(self, err_msg: str) -> None:
        if denial := _DENIAL.search(err_msg):
            for watcher in list(self.watchers):
                watcher.on_denial(denial[1].lower(), denial[2].lower())
        if denial or not self.is_connected:
            await super()._process_err(err_msg)
            return
        # nats-py would close, for instance when a user's rights are reloaded or the server is short of connections.
        error = nats.errors.Error(f"the server said {err_msg}")
        await self._error_cb(error)
        await self._process_op_err(error)

    async def _process_op_err(self, e: Exception) -> None:
        await super()._process_op_err(e)
        for watcher in list(self.watchers):
            watcher.on_loss()

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        subscription = self._subs.get(sid)
        if subscription is None or subscription._cb is None or subscription not in self.unqueued:
            await super()._process_msg(sid, subject, reply, data, headers)
            return
        try:
            await subscription._cb(self._build_message(sid, subject, reply, data, await self._process_headers(headers)))
        except Exception as error:
            # As nats-py does for a queued message. Otherwise it would stop reading the socket.
            await self._error_cb(error)

    # nats-py stops reading at a subject or status line that is not UTF-8, and a stream would send it again.
    def _build_message(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: Any) -> Any:
        return super()._build_message(sid, _mended(subject), _mended(reply), data, headers)

    async def _process_headers(self, headers: bytes) -> Any:
        try:
            return await super()._process_headers(headers)
        except (UnicodeError, IndexError):
            return None


async def connect(
    url: str,
    access: Access | None = None,
    seconds: float | None = CONNECT_SECONDS,
    on_trouble: Callable[[str], None] = lambda cause: logger.debug("NATS: %s", cause),
    **options: Any,
) -> SteadyConnection:
    """A connection that reconnects for ever. The first attempt gives up after `seconds`, or at once if refused."""
    connection, servers = SteadyConnection(), servers_of(url)
    callers_note = options.pop("error_cb", None)
    first = True

    async def note(error: Exception) -> None:
        connection.trouble = _cause(error)
        if first and _is_final(error):
            raise KeeplineError("forbidden", f"NATS at {without_secrets(url)}: {connection.trouble}{_advice(error)}")
        on_trouble(connection.trouble)
        if callers_note:
            await callers_note(error)

    options = {**_OPTIONS, **(access or Access()).nats_options(), **options}
    if not _SIGN_INS & options.keys() and (port := _local_port(servers)):
        # It is read at each reconnection, since a stack makes a new one at each start.
        options["token"] = partial(local_token.read_token, port)
    try:
        with anyio.fail_after(seconds):
            await connection.connect(servers, error_cb=note, **options)
    except BaseException as error:
        with suppress(Exception), anyio.CancelScope(shield=True):
            await connection.close()
        if not isinstance(error, OSError | nats.errors.Error):
            raise
        cause = connection.trouble or _cause(error)
        message = (
            f"cannot connect to NATS at {without_secrets(url)}: {cause}. Is the server, or `keepline up`, running?"
        )
        raise KeeplineError("unavailable", message) from None
    first = False
    if (version := server_version(connection)) < OLDEST_SERVER:
        await connection.close()
        found = "the server at {} is nats-server {}.{}.{}".format(without_secrets(url), *version)
        raise KeeplineError("unsupported_version", f"{found}; keepline needs 2.11 or later. Upgrade it")
    return connection


def skip_the_queue(connection: Connection, subscription: Subscription) -> None:
    """Let the task that reads the socket run a new subscription's callback, which saves waking a second task.

    Nothing is read meanwhile, so the callback must never wait for anything from the server.
    """
    # A message that is in the queue already would be overtaken.
    if isinstance(connection, SteadyConnection) and not subscription.delivered:
        connection.unqueued.add(subscription)


def write_now(connection: Connection) -> None:
    """nats-py leaves writing to a task of its own. That gathers a burst into one write, and delays a lone message."""
    if connection.is_connected and connection._transport and connection._pending:
        connection._transport.writelines(connection._pending)
        connection._pending, connection._pending_data_size = [], 0


async def drain(subscription: Subscription, seconds: float = 5) -> None:
    """End it once its messages are handled. If that fails, nats-py alone would subscribe again as it reconnects."""
    with suppress(nats.errors.Error), anyio.move_on_after(seconds):
        await subscription.drain()  # type: ignore[no-untyped-call]
        return
    subscription._closed = False
    with suppress(nats.errors.Error):
        await subscription.unsubscribe()


def server_version(connection: Connection) -> tuple[int, int, int]:
    version = connection.connected_server_version
    return version.major, version.minor, version.patch


def _local_port(servers: list[str]) -> int | None:
    """The port, if `servers` could name a stack on this machine and holds no credentials of its own."""
    first = urlsplit(servers[0] if "://" in servers[0] else f"nats://{servers[0]}")
    is_local = len(servers) == 1 and first.hostname in local_token.LOOPBACK_HOSTS and not first.username
    return (first.port or urlsplit(DEFAULT_URL).port) if is_local else None


def _write_unless_closed(write: Callable[[Any], None], data: Any) -> None:
    with suppress(RuntimeError):
        write(data)


def _mended(raw: bytes) -> bytes:
    return raw if raw.isascii() else raw.decode(errors="backslashreplace").encode()


def _cause(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"the server's certificate is not trusted: {error.verify_message}"
    if isinstance(error, nats.errors.SecureConnWantedError):
        return "TLS was asked for, and the server does not offer it"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed with {error.reason}"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return str(error).removeprefix("nats: ").strip("'") or (
        "timed out" if isinstance(error, TimeoutError) else "no answer"
    )


def _is_final(error: Exception) -> bool:
    return isinstance(error, ssl.SSLCertVerificationError | nats.errors.SecureConnWantedError) or bool(_advice(error))


def _advice(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "; check tls_ca and the host's name"
    if isinstance(error, ssl.SSLError) and re.search("CERTIFICATE|UNKNOWN_CA", str(error.reason)):
        return "; the server wants a client certificate that it trusts: check tls_cert and tls_key"
    if re.search("authorization|authentication (expired|revoked)", str(error), re.IGNORECASE):
        return (
            "; check the user and password, the token or the credentials file. `keepline up` lets in only its own user"
        )
    return ""

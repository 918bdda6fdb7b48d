"""Connecting to NATS, the same way for agents, workers and commands."""

import asyncio
import logging
import re
from typing import Any

import nats.errors
from nats.aio.client import Client as Connection

from keepline.schemas.errors import KeeplineError

DEFAULT_URL = "nats://127.0.0.1:4222"
CONNECT_SECONDS = 3.0

log = logging.getLogger("keepline")


def servers_of(url: str) -> list[str]:
    return [server.strip() for server in url.split(",")]


def without_secrets(url: str) -> str:
    return re.sub(r"(^|://|,)[^/,]*@", r"\1", url)


def reconnect_options() -> dict[str, Any]:
    return {
        "max_reconnect_attempts": -1,
        "reconnect_time_wait": 0.25,
        "ping_interval": 10,
        "max_outstanding_pings": 3,
        # Room for the largest event while the socket drains.
        "pending_size": 8 * 1024 * 1024,
    }


async def connect(url: str, seconds: float = CONNECT_SECONDS, **options: Any) -> Connection:
    """A connection that reconnects for ever. The first attempt gives up after `seconds`."""
    connection = Connection()
    latest: list[Exception] = []

    async def note(error: Exception) -> None:
        latest[:] = [error]
        log.debug("NATS: %r", error)

    try:
        async with asyncio.timeout(seconds):
            await connection.connect(servers_of(url), **{"error_cb": note, **reconnect_options(), **options})
    except (TimeoutError, OSError, ValueError, nats.errors.Error) as error:
        if latest:
            await connection.close()
        cause = str(latest[0] if latest else error) or "timed out"
        code: Any = "forbidden" if "authorization" in cause.lower() else "unavailable"
        hint = "" if code == "forbidden" else " Is `keepline up` running?"
        raise KeeplineError(code, f"cannot connect to NATS at {without_secrets(url)}: {cause}.{hint}") from None
    return connection

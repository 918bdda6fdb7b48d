"""FastStream's broker, on the connection that the client and the commands use too."""

import logging
import time
from contextlib import suppress
from typing import Any

import nats.errors
from faststream.nats import NatsBroker
from nats.aio.client import Client as Connection

from keepline.client.connection import connect
from keepline.workers.settings import Settings

_REPEAT_SECONDS = 10

log = logging.getLogger("keepline")


class Broker(NatsBroker):
    """FastStream's own connection stops reconnecting after one refused sign-in, and fails to stop while it is down."""

    def __init__(self, role: str, settings: Settings) -> None:
        super().__init__(logger=None)
        self._role, self._settings = role, settings
        self._logged: dict[str, float] = {}

    async def _connect(self) -> Connection:
        url, access = self._settings.url, self._settings.nats
        connection = await connect(url, access, None, self._note, name=f"keepline-{self._role}")
        self.config.connect(connection)
        return connection

    async def stop(self, *_: Any, **__: Any) -> None:
        if connection := self._connection:
            with suppress(nats.errors.Error, OSError):
                if connection.is_connected:
                    await connection.flush(2)
            with suppress(nats.errors.Error, OSError):
                await connection.close()

    def _note(self, cause: str) -> None:
        now = time.monotonic()
        self._logged = {old: when for old, when in self._logged.items() if now - when < _REPEAT_SECONDS}
        if cause not in self._logged:
            self._logged[cause] = now
            log.warning("NATS: %s", cause)

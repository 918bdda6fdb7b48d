"""FastStream's broker, on the kind of connection that the client and the commands use too."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import nats.errors
from cachetools import TTLCache
from faststream.nats import NatsBroker
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg

from keepline.bus.connection import connect
from keepline.bus.requester import NoAnswer
from keepline.schemas.subjects import may_answer
from keepline.workers.runtime.peers import Peers
from keepline.workers.runtime.roll_call import self_describer
from keepline.workers.settings import Settings

_MAX_WAITING = 4096

logger = logging.getLogger("keepline")


class Broker(NatsBroker):
    """FastStream's own connection stops reconnecting after one refused sign-in, and fails to stop while it is down."""

    def __init__(self, role: str, settings: Settings) -> None:
        super().__init__(logger=None, apply_types=False, graceful_timeout=None)
        self.link: Connection | None = None
        self._role, self._settings = role, settings
        self._logged_lately: TTLCache[str, bool] = TTLCache(maxsize=64, ttl=10)

    async def connect(self) -> Connection:
        if self.link is None:
            url, access = self._settings.url, self._settings.nats
            self.link = await connect(url, access, None, self._log_once, name=f"keepline-{self._role}")
            self.config.connect(self.link)
            # FastStream makes this private call only for its own connection. No worker starts without it.
            self._setup_logger()
        return self.link

    @cached_property
    def peers(self) -> Peers:
        """Once connected."""
        assert self.link
        return Peers(self.link, self_describer(self._role, self._settings))

    async def answer(self, subject: str, queue: str, respond: Callable[[Msg], Awaitable[bytes]]) -> None:
        """Subscribe to requests that are answered one at a time. At `NoAnswer` the caller is left to ask again."""
        connection = await self.connect()
        subscriber = self.subscriber(subject, queue, pending_msgs_limit=_MAX_WAITING, no_reply=True, decoder=_as_sent)

        @subscriber
        async def handle(request: Msg) -> None:
            try:
                # Any other reply subject would let a caller publish with the worker's rights.
                if may_answer(request.reply):
                    with suppress(NoAnswer, nats.errors.Error):
                        await connection.publish(request.reply, await respond(request))
            except Exception:
                logger.exception("a request on %s failed", subject)

        await subscriber.start()

    async def stop(self, *_: Any, **__: Any) -> None:
        if self.link:
            with suppress(nats.errors.Error, OSError):
                if self.link.is_connected:
                    await self.link.flush(2)
            with suppress(nats.errors.Error, OSError):
                await self.link.close()

    def _log_once(self, cause: str) -> None:
        if cause not in self._logged_lately:
            self._logged_lately[cause] = True
            logger.warning("NATS: %s", cause)


async def _as_sent(message: Any) -> Any:
    return message.raw_message

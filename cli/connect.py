"""Running a command's work against the server."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from keepline.client.connection import connect
from keepline.client.requester import NoAnswer
from keepline.client.transport import Transport
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope
from keepline.schemas.wire import Request
from keepline.workers.loop import run_loop
from keepline.workers.settings import Settings
from keepline.workers.streams import Streams

Value = TypeVar("Value")

_RETRY_SECONDS = 15.0


def with_streams(settings: Settings, work: Callable[[Streams], Awaitable[Value]]) -> Value:
    async def main() -> Value:
        connection = await connect(settings.url, settings.nats)
        try:
            return await work(Streams(connection, settings))
        except NoAnswer as silence:
            raise KeeplineError("unavailable", f"JetStream did not answer: {silence}") from None
        finally:
            await connection.close()

    return run_loop(main)


def with_transport(settings: Settings, work: Callable[[Transport], Awaitable[Value]]) -> Value:
    return with_streams(settings, lambda streams: work(Transport(streams.connection, _RETRY_SECONDS)))


def ask(settings: Settings, agent: str, session: str, verb: str, request: Request, shape: type[Value]) -> Value:
    scope = Scope.named(agent, session)
    return with_transport(settings, lambda transport: transport.ask(scope, verb, request, shape))

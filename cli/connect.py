"""Running a command's work against the server, or a store."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from keepline.bus.connection import connect
from keepline.bus.requester import NoAnswer
from keepline.bus.transport import Transport
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime.loop import run_loop
from keepline.workers.settings import Settings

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


@contextmanager
def opened_store(settings: Settings) -> Iterator[Store]:
    with StoreFiles(settings.store_path, write=False, max_bytes=settings.store.max_bytes) as files:
        yield Store(files)

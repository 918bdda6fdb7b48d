"""The same client without `await`. Its event loop runs in a thread of its own, so any thread may call it."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from keepline.client.connection import DEFAULT_URL
from keepline.client.core import Client
from keepline.client.session import Session
from keepline.schemas.errors import KeeplineError

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


class _Loop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        # A daemon, so that a program that forgets `close` can still exit.
        self._thread = threading.Thread(target=self._loop.run_forever, name="keepline", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._loop.is_closed()

    def run(self, work: Coroutine[Any, Any, Value]) -> Value:
        if self.closed:
            work.close()
            raise KeeplineError("unavailable", "the client is closed")
        outcome = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return outcome.result()
        finally:
            outcome.cancel()

    def close(self) -> None:
        async def cancel_the_rest() -> None:
            rest = asyncio.all_tasks() - {asyncio.current_task()}
            for task in rest:
                task.cancel()
            await asyncio.gather(*rest, return_exceptions=True)

        self.run(cancel_the_rest())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def _blocking(
    method: Callable[Concatenate[Session, Arguments], Coroutine[Any, Any, Value]],
) -> Callable[Concatenate["BlockingSession", Arguments], Value]:
    @wraps(method)
    def call(self: "BlockingSession", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        return self._loop.run(method(self._session, *args, **kwargs))

    return call


class BlockingSession:
    """`Session`, method for method."""

    def __init__(self, loop: _Loop, session: Session) -> None:
        self.agent, self.name, self.format = session.agent, session.name, session.format
        self._loop = loop
        self._session = session

    publish = _blocking(Session.publish)
    sync = _blocking(Session.sync)
    assemble = _blocking(Session.assemble)
    expand = _blocking(Session.expand)
    read = _blocking(Session.read)
    read_raw = _blocking(Session.read_raw)
    search = _blocking(Session.search)
    load = _blocking(Session.load)
    state = _blocking(Session.state)
    answer = _blocking(Session.answer)
    run_tool = _blocking(Session.run_tool)
    set_tools = _blocking(Session.set_tools)
    set_skills = _blocking(Session.set_skills)
    set_memory = _blocking(Session.set_memory)
    task = _blocking(Session.task)
    pin = _blocking(Session.pin)
    unpin = _blocking(Session.unpin)
    retract = _blocking(Session.retract)
    rewind = _blocking(Session.rewind)
    share = _blocking(Session.share)
    received = _blocking(Session.received)

    def child(self, task: str, *, agent: str | None = None, name: str | None = None) -> "BlockingSession":
        return BlockingSession(self._loop, self._loop.run(self._session.child(task, agent=agent, name=name)))


class BlockingClient:
    """`Client`, for programs without an event loop. It takes the same options."""

    def __init__(self, loop: _Loop, client: Client) -> None:
        self._loop = loop
        self._client = client

    @classmethod
    def connect(cls, url: str = DEFAULT_URL, **options: Any) -> Self:
        async def opened() -> Client:
            return await Client.connect(url, **options)

        loop = _Loop()
        try:
            return cls(loop, loop.run(opened()))
        except BaseException:
            loop.close()
            raise

    def session(self, agent: str, name: str, **options: Any) -> BlockingSession:
        return BlockingSession(self._loop, self._client.session(agent, name, **options))

    def close(self) -> None:
        if not self._loop.closed:
            self._loop.run(self._client.close())
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

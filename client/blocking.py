"""The same client without `await`. Its event loop runs in a thread of its own, so any thread may call it.

A forked child has its parent's sockets but not that thread. So in the child the first call starts a loop and a
connection of its own, and each session starts afresh from the log.
"""

import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from keepline.bus.connection import DEFAULT_URL
from keepline.client.background import BackgroundLoop
from keepline.client.client import Client
from keepline.client.session import Session
from keepline.schemas.errors import KeeplineError

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

# Loops and connections of the parent. They are kept untouched: closing them would disturb the parent's.
_inherited: list[object] = []
# By process, since a lock that a parent's thread held at the fork would never be released.
_reconnecting: dict[int, threading.Lock] = {}


def _blocking(
    method: Callable[Concatenate[Session, Arguments], Coroutine[Any, Any, Value]],
) -> Callable[Concatenate["BlockingSession", Arguments], Value]:
    @wraps(method)
    def call(self: "BlockingSession", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        self._follow_fork()
        return self._loop.run(method(self._session, *args, **kwargs))

    return call


class BlockingSession:
    """`Session`, method for method."""

    def __init__(self, loop: BackgroundLoop, session: Session, reopen: "_Reopen | None" = None) -> None:
        self.agent, self.name, self.format = session.agent, session.name, session.format
        self._loop = loop
        self._session = session
        self._reopen = reopen

    publish = _blocking(Session.publish)
    sync = _blocking(Session.sync)
    sync_reply = _blocking(Session.sync_reply)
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
    follow = _blocking(Session.follow)

    @property
    def synced_head(self) -> str:
        """`Session.synced_head`: the newest ref as `sync` or `sync_reply` left it."""
        return self._session.synced_head

    def child(
        self, task: str, *, agent: str | None = None, name: str | None = None, follow: bool = False
    ) -> "BlockingSession":
        """`Session.child`: a session of `agent` called `name` for `task`, which may `follow` this one's rules."""
        self._follow_fork()
        child = self._loop.run(self._session.child(task, agent=agent, name=name, follow=follow))
        return BlockingSession(self._loop, child, self._reopen)

    def _follow_fork(self) -> None:
        if self._loop.is_inherited:
            if self._reopen is None:
                raise KeeplineError("unavailable", "this session was made before a fork; make it again")
            fresh = self._reopen(self.agent, self.name)
            _inherited.append(self._session)
            self._session, self._loop = fresh._session, fresh._loop


_Reopen = Callable[[str, str], BlockingSession]


class BlockingClient:
    """`Client`, for programs without an event loop. It takes the same options."""

    def __init__(
        self, loop: BackgroundLoop, client: Client, reconnect: "Callable[[], BlockingClient] | None" = None
    ) -> None:
        self._loop = loop
        self._client = client
        self._reconnect = reconnect

    @classmethod
    def connect(cls, url: str = DEFAULT_URL, **options: Any) -> Self:
        """Connect to `url`, with the `options` and the errors of `Client.connect`. Use `with`, or call `close`."""

        async def opened() -> Client:
            return await Client.connect(url, **options)

        loop = BackgroundLoop()
        try:
            return cls(loop, loop.run(opened()), partial(cls.connect, url, **options))
        except BaseException:
            loop.close()
            raise

    def session(self, agent: str, name: str, **options: Any) -> BlockingSession:
        """A handle on the session `name` of `agent`, with the `options` and the errors of `Client.session`."""
        self._follow_fork()
        session = self._client.session(agent, name, **options)
        return BlockingSession(self._loop, session, partial(self.session, **options))

    def close(self) -> None:
        """Close the connection. Its sessions then raise `unavailable`."""
        if self._loop.is_inherited:
            self._reconnect = None
        else:
            # Another thread may be closing it too.
            with suppress(KeeplineError):
                self._loop.run(self._client.close())
            self._loop.close()

    def _follow_fork(self) -> None:
        with _reconnecting.setdefault(os.getpid(), threading.Lock()) if self._loop.is_inherited else nullcontext():
            if self._loop.is_inherited:
                if self._reconnect is None or self._loop.closed:
                    raise KeeplineError("unavailable", "the client is closed")
                fresh = self._reconnect()
                _inherited.append((self._loop, self._client))
                self._client, self._loop = fresh._client, fresh._loop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

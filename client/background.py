"""An event loop in a thread of its own, for callers that have no loop, or whose loop is not ours to use."""

import os
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

import anyio
from anyio.from_thread import BlockingPortal

from keepline.schemas.errors import KeeplineError

Value = TypeVar("Value")


class BackgroundLoop:
    def __init__(self) -> None:
        started: Future[BlockingPortal] = Future()

        # Not anyio's `start_blocking_portal`: left open, it waits for its thread at exit, when that cannot run.
        async def serve() -> None:
            async with BlockingPortal() as portal:
                started.set_result(portal)
                await portal.sleep_until_stopped()

        self.closed = False
        self._pid = os.getpid()
        self._lock = threading.Lock()
        # A daemon, so that a program that forgets `close` can still exit.
        self._thread = threading.Thread(target=anyio.run, args=(serve,), name="keepline", daemon=True)
        self._thread.start()
        self._portal = started.result()

    @property
    def is_inherited(self) -> bool:
        """After a fork the child has this object, but not its thread."""
        return self._pid != os.getpid()

    def submit(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        with self._lock:
            if self.closed:
                work.close()
                raise KeeplineError("unavailable", "the client is closed")
            return self._portal.start_task_soon(lambda: work)

    def run(self, work: Coroutine[Any, Any, Value]) -> Value:
        outcome = self.submit(work)
        try:
            return outcome.result()
        except CancelledError:
            raise KeeplineError("unavailable", "the client was closed during the call") from None
        finally:
            # After Ctrl-C the work must not go on unseen.
            outcome.cancel()

    def close(self) -> None:
        """Cancel the work in hand, and end the thread."""
        with self._lock:
            if not self.closed:
                self.closed = True
                self._portal.start_task_soon(self._portal.stop, True)
        self._thread.join()

"""The event loop that workers and commands run on."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import anyio

from keepline.schemas.errors import KeeplineError

Value = TypeVar("Value")


def run_loop(main: Callable[[], Coroutine[Any, Any, Value]]) -> Value:
    """Run on uvloop, and raise a task group's KeeplineError as itself."""
    try:
        return anyio.run(main, backend_options={"use_uvloop": True})
    except ExceptionGroup as group:
        named, _ = group.split(KeeplineError)
        cause: BaseException | None = named
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        raise cause or group from None

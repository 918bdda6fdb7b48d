"""The event loop that workers and commands run on."""

import logging
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

import anyio

from keepline.schemas.errors import KeeplineError

Value = TypeVar("Value")

logger = logging.getLogger("keepline")


def run_loop(main: Callable[[], Coroutine[Any, Any, Value]]) -> Value:
    """Run on uvloop, and raise a task group's first KeeplineError as itself. What else failed with it is logged."""
    try:
        return anyio.run(main, backend_options={"use_uvloop": True})
    except ExceptionGroup as group:
        failures = list(_members(group))
        first = next((error for error in failures if isinstance(error, KeeplineError)), None)
        if first is None:
            raise
        for text in dict.fromkeys(str(error) for error in failures if isinstance(error, KeeplineError)):
            if text != str(first):
                logger.error("%s", text)
        for error in failures:
            if not isinstance(error, KeeplineError):
                logger.error("another task failed too", exc_info=error)
        raise first from None


def _members(error: Exception) -> Iterator[Exception]:
    if isinstance(error, ExceptionGroup):
        for member in error.exceptions:
            yield from _members(member)
    else:
        yield error

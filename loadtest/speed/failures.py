"""The ways in which a call under test can fail."""

import nats.errors

from keepline.schemas.errors import KeeplineError


class WrongReply(Exception):
    """An answer came, but not the right one."""


FAILURES = (WrongReply, KeeplineError, TimeoutError, nats.errors.Error)


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise WrongReply(otherwise)


def describe(failure: BaseException) -> str:
    if isinstance(failure, BaseExceptionGroup):
        return describe(failure.exceptions[0])
    if isinstance(failure, TimeoutError):
        return "time-out"
    return f"{'wrong reply' if isinstance(failure, WrongReply) else 'error'}: {failure}"

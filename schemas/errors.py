"""One error root. Its code is the one in an error reply."""

from typing import Literal

ErrorCode = Literal[
    "bad_request",
    "not_found",
    "too_large",
    "budget_too_small",
    "behind",
    "overloaded",
    "conflict",
    "corrupt",
    "diverged",
    "full",
    "unsupported_version",
    "forbidden",
    "unavailable",
    "internal",
]


class KeeplineError(Exception):
    """Raised for every failure that keepline can name. `message` gives the cause."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def bad_request(message: str) -> KeeplineError:
    return KeeplineError("bad_request", message)


def quoted(value: object, limit: int = 80) -> str:
    """A user's value, short and escaped, for use inside a message."""
    text = repr(value[: limit + 1] if isinstance(value, str | bytes) else value)
    return text if len(text) <= limit else text[:limit] + "…"

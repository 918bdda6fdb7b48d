"""Failures, as HTTP statuses with a body that every provider's SDK can read."""

from typing import Any

from keepline.schemas.errors import KeeplineError

UNREACHABLE = frozenset({"unavailable", "behind", "overloaded"})
_STATUSES = {
    "bad_request": 400,
    "budget_too_small": 400,
    "forbidden": 403,
    "not_found": 404,
    "conflict": 409,
    "too_large": 413,
    "full": 507,
    **dict.fromkeys(UNREACHABLE, 503),
}
_TYPES = {401: "authentication_error", 403: "permission_error", 413: "request_too_large"}


class Refusal(KeeplineError):
    """A failure of the gateway's own, whose status does not follow from its code."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__("bad_request" if status < 500 else "internal", message)
        self.status = status


def status_of(error: KeeplineError) -> int:
    return error.status if isinstance(error, Refusal) else _STATUSES.get(error.code, 500)


def problem_of(error: KeeplineError) -> dict[str, Any]:
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": kind, "code": f"keepline_{error.code}", "message": f"keepline: {error.message}"}

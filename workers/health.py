"""Whether this process is ready for work. `/readyz` reports it.

A worker is ready once it has started, unless some part of it gives a reason. Each part clears only its own.
"""

_reasons: dict[str, str] = {}


def set_unready(reason: str, part: str = "worker") -> None:
    """`reason` is shown to whoever can reach the endpoint, so it names no payload."""
    _reasons[part] = reason


def set_ready(part: str = "worker") -> None:
    _reasons.pop(part, None)


def why_unready() -> str:
    """Empty when ready."""
    return "; ".join(_reasons.copy().values())

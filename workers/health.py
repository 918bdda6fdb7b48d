"""Whether this process is alive and ready for work. `/healthz` and `/readyz` report it.

A worker is ready once it has started, unless some part of it gives a reason. Each part clears only its own.
"""

import time

STARTING = "starting up"
STUCK_SECONDS = 60

_reasons: dict[str, str] = {}
_last_beat = time.monotonic()


def set_unready(reason: str, part: str = "worker") -> None:
    """`reason` is shown to whoever can reach the endpoint, so it names no payload."""
    _reasons[part] = reason


def set_ready(part: str = "worker") -> None:
    _reasons.pop(part, None)


def why_unready() -> str:
    """Empty when ready."""
    return "; ".join(_reasons.copy().values())


def beat() -> None:
    """Called from the event loop, to show that it turns."""
    global _last_beat
    _last_beat = time.monotonic()


def why_unhealthy() -> str:
    """Empty unless a restart would help. A server that is down is no reason."""
    silent = time.monotonic() - _last_beat
    return f"the event loop has been stuck for {silent:.0f} s" if silent > STUCK_SECONDS else ""

"""The 429 for a request that is past a limit of its key, as its provider would write it."""

import math
from datetime import datetime, timedelta

from keepline.gateway.limits import OverLimit
from keepline.gateway.upstream import RawHeaders
from keepline.pipeline.formats.neutral import Json

# Some SDKs ignore a longer wait, and others give up on it. A host that comes too early is told again.
_LONGEST_WAIT = 60


def response_to(error: OverLimit, is_anthropic: bool, now: datetime) -> tuple[RawHeaders, Json]:
    message = f"keepline: {error.message}"
    if error.seconds is None:
        headers = {"x-should-retry": "false"}
    else:
        seconds = min(math.ceil(error.seconds), _LONGEST_WAIT)
        headers, message = {"retry-after": str(seconds)}, f"{message}. Please try again in {seconds}s."
    for name, (limit, remaining, until_full) in error.standings.items():
        seconds = math.ceil(until_full)
        if is_anthropic:
            form, reset = f"anthropic-ratelimit-{name}-{{}}", f"{now + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"
        else:
            form, reset = f"x-ratelimit-{{}}-{name}", f"{seconds // 60}m{seconds % 60}s".removeprefix("0m")
        values = {"limit": limit, "remaining": remaining, "reset": reset}
        headers |= {form.format(word): str(value) for word, value in values.items()}
    body: Json
    if is_anthropic:
        body = {"type": "error", "error": {"type": "rate_limit_error", "message": message}, "request_id": None}
    else:
        kind = "requests" if error.limit == "requests" else "tokens"
        body = {"error": {"message": message, "type": kind, "param": None, "code": "rate_limit_exceeded"}}
    return [(name.encode(), value.encode()) for name, value in headers.items()], body

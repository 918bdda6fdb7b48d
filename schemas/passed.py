"""Requests that a gateway passed through with no budget. Only their number and time are kept, never their text."""

from typing import Annotated

import msgspec
from msgspec import Meta

# The gateway's verb for reporting them. No shard is mapped for it.
PASSED = "passed"

# Why a request went to the provider with no budget.
REASONS = {
    "side-request": "a title, a summary or another job beside the conversation",
    "provider-has-history": "the provider holds the history",
    "legacy-functions": "it has the legacy field `functions`",
    "other-api": "an API that keepline does not read",
    "unreadable": "keepline could not make a prompt of it",
    "too-heavy": "what no prompt can leave out is over the default budget",
    "would-refuse": "outside shadow mode keepline would have refused it",
    "unreachable": "keepline could not be reached",
}

MAX_REQUESTS = 10**15
_Milliseconds = Annotated[int, Meta(ge=1, le=10**14)]


class Passed(msgspec.Struct, frozen=True):
    """One agent's requests that passed through for one reason."""

    requests: Annotated[int, Meta(ge=1, le=MAX_REQUESTS)]
    last_ms: _Milliseconds

    def plus(self, other: "Passed | None") -> "Passed":
        if other is None:
            return self
        return Passed(min(self.requests + other.requests, MAX_REQUESTS), max(self.last_ms, other.last_ms))


class PassedReport(msgspec.Struct, frozen=True):
    """What passed through since a gateway's last report. It is sent again, unchanged, until it is answered."""

    # Random, and new at each start of a gateway.
    gateway: Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
    # Later than that of the gateway's last report, which is how a repeat is known.
    made_ms: _Milliseconds
    reasons: dict[str, Passed]


class PassedReply(msgspec.Struct, frozen=True):
    """The report is counted."""

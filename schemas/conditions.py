"""`following`: what followed a sequence in a session. It settles a conditional publish whose ack was lost."""

import msgspec

VERB = "following"
# A conditional publish carries a random value here, the same in each attempt.
STAMP = "Keepline-Stamp"
CONDITION = "Nats-Expected-Last-Subject-Sequence"


class Following(msgspec.Struct, frozen=True):
    """The session's first message after the request's `after`; `seq` is 0 if there is none."""

    seq: int = 0
    stamp: str = ""
    # The message is a stray ack, which is no event.
    stray: bool = False

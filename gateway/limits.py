"""A key's limits, and what its requests have used of them. No I/O but for the clock.

A rate is a bucket that holds a minute's worth and fills evenly, as the providers' own do. The libraries for this cannot
take a charge back or go into debt, and a round's cost is known only when it is over.

A request is admitted before anything of it is stored, and its input is charged then. Room for its reply is held until
it ends, so that requests which run side by side cannot all count on the same tokens. Once admitted, it waits where a
round needs more than is left, since what it has cost so far would otherwise be lost.
"""

import logging
import time
from typing import Literal, NamedTuple

import anyio

from keepline.gateway.errors import Refusal
from keepline.gateway.formats.wire import field
from keepline.pipeline.formats.neutral import Json
from keepline.workers.settings import KeyLimits

_MINUTE = 60.0
# Other requests may give tokens back, so a round that waits looks again this often.
_LOOK_SECONDS = 1.0
_HELD_BY_THE_PROVIDER = ("previous_response_id", "conversation", "cachedContent")

logger = logging.getLogger("keepline")


class Clock:
    def now(self) -> float:
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)


class Standing(NamedTuple):
    limit: int
    remaining: int
    seconds_until_full: float


class OverLimit(Refusal):
    """`seconds` is how long to wait, or None if the same request can never pass."""

    def __init__(
        self, key: "Quota", limit: Literal["requests", "tokens", "budget"], message: str, seconds: float | None
    ) -> None:
        super().__init__(429, message)
        self.key, self.limit, self.seconds = key.name, limit, seconds
        buckets = {"requests": key.requests, "tokens": key.tokens}
        self.standings = {name: bucket.standing() for name, bucket in buckets.items() if bucket}


class Bucket:
    def __init__(self, limit: int, clock: Clock) -> None:
        self.limit, self._clock = limit, clock
        # For replies that are still to come.
        self.held = 0
        self._level, self._at = float(limit), clock.now()

    def take(self, amount: int) -> None:
        """It may go into debt. A negative amount is given back."""
        self._level = min(self.level() - amount, self.limit)

    def level(self) -> float:
        now = self._clock.now()
        self._level, self._at = min(self._level + (now - self._at) * self.limit / _MINUTE, self.limit), now
        return self._level

    def seconds_until(self, level: int) -> float:
        # Rounded, so that a host that has waited as long as it was told is not short by a float's last digit.
        return max(round((level - self.level()) * _MINUTE / self.limit, 6), 0)

    def standing(self) -> Standing:
        return Standing(self.limit, max(int(self.level()) - self.held, 0), self.seconds_until(self.limit))


class Quota:
    """One key's. Its `name` is no secret."""

    def __init__(self, name: str, limits: KeyLimits) -> None:
        self.name, self.max_budget, self.clock = name, limits.max_budget, Clock()
        self.requests = Bucket(limits.requests_per_minute, self.clock) if limits.requests_per_minute else None
        self.tokens = Bucket(limits.tokens_per_minute, self.clock) if limits.tokens_per_minute else None


class QuotaMeter:
    """One request's use of its key's quota."""

    def __init__(self, key: Quota) -> None:
        self._key, self.max_budget = key, key.max_budget
        self.counts_tokens = bool(key.tokens or key.max_budget)
        # Charged for the next round or the running one, and held for its reply.
        self._charged = self._held = 0
        self._rounds = 0

    def arrive(self) -> None:
        if requests := self._key.requests:
            if seconds := requests.seconds_until(1):
                raise OverLimit(
                    self._key, "requests", f"this key may make {requests.limit:,} requests a minute", seconds
                )
            requests.take(1)

    def admit(self, tokens: int, reply: int) -> None:
        """For a prompt of so many tokens. It is called again if the request is passed through after all."""
        self.release()
        self._check_size(tokens)
        if not (bucket := self._key.tokens):
            return
        if tokens > bucket.limit:
            cause = f"the request has {tokens:,} tokens, and this key may use {bucket.limit:,} a minute"
            raise self._refusal("tokens", f"{cause}. Waiting will not help: send less, or set a lower budget", None)
        if seconds := bucket.seconds_until(tokens + bucket.held):
            cause = f"this key may use {bucket.limit:,} tokens a minute, and has {bucket.standing().remaining:,} left"
            raise self._refusal("tokens", f"{cause} for a request of {tokens:,}", seconds)
        self._charge(tokens)
        self._held = reply
        bucket.held += reply

    async def begin_round(self, tokens: int | None) -> None:
        """`tokens` is the count of what is about to be sent, unless that is what was admitted."""
        key, owed = self._key, []
        if tokens is not None:
            self._check_size(tokens)
            owed += [key.tokens] if key.tokens and tokens > self._charged else []
            self._charge(tokens)
        if self._rounds and key.requests:
            key.requests.take(1)
            owed.append(key.requests)
        self._rounds += 1
        # The debt of rounds that come to wait later is not this one's to wait for.
        until = key.clock.now() + max((bucket.seconds_until(0) for bucket in owed), default=0)
        while any(bucket.seconds_until(0) for bucket in owed) and (left := until - key.clock.now()) > 0:
            await key.clock.sleep(min(left, _LOOK_SECONDS))

    @property
    def charged(self) -> int:
        return self._charged

    def end_round(self, used: int, reported_input: int, is_deferred: bool) -> None:
        """A reply that `is_deferred` costs all that was held for it."""
        self._charge(used + self._held * is_deferred)
        self._charged = 0
        if self.max_budget and reported_input > self.max_budget:
            said = "the provider counted %d tokens of input under the key %s, whose largest budget is %d"
            logger.warning(said, reported_input, self._key.name, self.max_budget)

    def release(self) -> None:
        """Gives back what was not sent."""
        self._charge(0)
        if self._key.tokens:
            self._key.tokens.held -= self._held
        self._held = 0

    def _charge(self, tokens: int) -> None:
        if self._key.tokens:
            self._key.tokens.take(tokens - self._charged)
        self._charged = tokens

    def _check_size(self, tokens: int) -> None:
        if self.max_budget and tokens > self.max_budget:
            cause = f"the provider would get {tokens:,} tokens, and this key's largest budget is {self.max_budget:,}"
            raise self._refusal("budget", f"{cause}. Waiting will not help: send less", None)

    def refuse_unseen_history(self, body: Json) -> None:
        is_stored = field(body, "prompt", "id") or field(body, "thread", "type") not in (None, "create")
        if is_stored or any(map(body.get, _HELD_BY_THE_PROVIDER)):
            cause = f"this key's largest budget is {self.max_budget:,}, and what the provider holds cannot be counted"
            raise self._refusal("budget", f"{cause}. Waiting will not help: send the whole history", None)

    def _refusal(self, limit: Literal["tokens", "budget"], message: str, seconds: float | None) -> OverLimit:
        """A request that is refused costs nothing."""
        if self._key.requests and not self._rounds:
            self._key.requests.take(-1)
        return OverLimit(self._key, limit, message, seconds)

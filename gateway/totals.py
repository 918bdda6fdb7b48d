"""What the gateway has done with its requests, for the log, the metrics and the closing line."""

import logging
from collections import Counter

from keepline.gateway import metrics
from keepline.schemas.passed import REASONS

logger = logging.getLogger("keepline")


class RequestTotals:
    def __init__(self, is_shadow: bool = False) -> None:
        self._is_shadow = is_shadow
        self._requests = self._changed = 0
        self._tokens: Counter[str] = Counter()
        self._passed: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        # The agent and name of the first session served. A subagent's begins after its parent's.
        self.first_session: tuple[str, str] | None = None

    def add_request(self, tokens: int, is_changed: bool) -> None:
        """`tokens` are those of the host's own request."""
        self._requests += 1
        self._changed += is_changed
        self._add("host", tokens)

    def add_session(self, agent: str, name: str) -> None:
        self.first_session = self.first_session or (agent, name)

    def add_round(self, tokens: int) -> None:
        """Every round is sent, but the host would have made one request for them all."""
        self._add("keepline", tokens)

    def add_passed(self, reason: str, detail: str) -> None:
        self._passed[reason] += 1
        metrics.PASSED_THROUGH.labels(reason).inc()
        said = "a request passed through with no budget (%s, %d so far): %s: %s"
        logger.warning(said, reason, self._passed[reason], REASONS[reason], detail)

    def add_failed(self, how: str) -> None:
        self._failed[how] += 1

    def summary(self) -> str:
        """Empty if no request has come."""
        said = [self._savings()] if self._requests else []
        if self._passed:
            reasons = "; ".join(f"{count:,}: {REASONS[reason]}" for reason, count in self._passed.most_common())
            said.append(f"{_requests(self._passed.total())} passed through with no budget ({reasons})")
        if self._failed:
            said.append(f"{_requests(self._failed.total())} failed ({', '.join(sorted(self._failed))})")
        return ". ".join(said)

    def _savings(self) -> str:
        ours, theirs, requests = self._tokens["keepline"], self._tokens["host"], _requests(self._requests)
        change = f"{ours - theirs:,} more" if ours > theirs else f"{1 - ours / max(theirs, 1):.0%} fewer"
        if self._is_shadow:
            would = f"would have changed {self._changed:,} and sent {ours:,} ({change})"
            return f"shadow mode changed nothing: {theirs:,} tokens sent for {requests}; keepline {would}"
        if not self._changed:
            return f"{ours:,} tokens sent for {requests}, unchanged and within the budget"
        return f"{ours:,} tokens sent for {requests}; the command would have sent {theirs:,} ({change})"

    def _add(self, whose: str, tokens: int) -> None:
        self._tokens[whose] += tokens
        metrics.TOKENS.labels(whose).inc(tokens)


def _requests(count: int) -> str:
    return f"{count:,} request{'' if count == 1 else 's'}"

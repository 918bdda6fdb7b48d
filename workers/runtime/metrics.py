"""What `/metrics` reports. No label holds an agent or a session: there may be millions, and their names are private.

`labels()` takes a lock and a look-up, so a hot path keeps its result, or counts once a batch.
"""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_TOKENS = tuple(1000 * 2**power for power in range(11))

LAG = Gauge("keepline_lag_messages", "Messages that a stage has yet to handle.", ["stage"], registry=REGISTRY)
EVENTS = Counter("keepline_events", "Events that a stage has handled.", ["stage"], registry=REGISTRY)
REJECTED = Counter("keepline_rejected_events", "Events that were kept as rejected.", registry=REGISTRY)
EVICTIONS = Counter("keepline_evictions", "Evictions from a prompt.", registry=REGISTRY)
ERRORS = Counter("keepline_errors", "Errors, by their code.", ["code"], registry=REGISTRY)
REQUEST_SECONDS = Histogram(
    "keepline_request_seconds", "Time from a request to its reply.", ["verb"], buckets=_SECONDS, registry=REGISTRY
)
PROMPT_TOKENS = Histogram("keepline_prompt_tokens", "Tokens in a prompt.", buckets=_TOKENS, registry=REGISTRY)
SCRUBBED = Gauge(
    "keepline_scrubbed_sequence", "Text removed up to this sequence is gone from the store's file.", registry=REGISTRY
)
READY = Gauge("keepline_ready", "1 while /readyz says that the worker is ready.", registry=REGISTRY)


def observe_request(verb: str, seconds: float) -> None:
    _timer(verb).observe(seconds)


def observe_prompt(tokens: int, evicted: bool) -> None:
    PROMPT_TOKENS.observe(tokens)
    if evicted:
        EVICTIONS.inc()


@cache
def _timer(verb: str) -> Histogram:
    return REQUEST_SECONDS.labels(verb)

"""The span for a worker's part in an event."""

import time

from nats.aio.msg import Msg

from keepline.bus import tracing
from keepline.workers.jetstream.pull import Delivery

_STARTED_NS = time.time_ns()


def event_span(name: str, message: Msg, delivery: Delivery) -> tracing.Span:
    """The log keeps an event's `traceparent`, so a worker that reads old events must not add to their traces."""
    if not tracing.is_on() or delivery.time_ns < _STARTED_NS:
        return tracing.NO_SPAN
    span = tracing.continued(name, "consumer", message.headers)
    span.set({"messaging.system": "nats", "keepline.sequence": delivery.seq})
    return span

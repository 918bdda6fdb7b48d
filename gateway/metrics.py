"""What the gateway adds to `/metrics`."""

from prometheus_client import Counter, Gauge

from keepline.workers.runtime.metrics import REGISTRY

REQUESTS = Counter("keepline_gateway_requests", "Requests, by kind and status.", ["kind", "status"], registry=REGISTRY)
OPEN_REQUESTS = Gauge("keepline_gateway_open_requests", "Requests that are being served.", registry=REGISTRY)
RECALL_ROUNDS = Counter("keepline_gateway_recall_rounds", "Rounds spent on keepline's tools.", registry=REGISTRY)
PASSED_THROUGH = Counter(
    "keepline_gateway_passed_through", "Requests that were sent with no budget.", ["reason"], registry=REGISTRY
)
TOKENS = Counter(
    "keepline_gateway_tokens",
    "Tokens in the hosts' requests, and in those that keepline sent or in shadow mode would have.",
    ["request"],
    registry=REGISTRY,
)
LIMITED = Counter(
    "keepline_gateway_limited", "Requests that were past a limit of their key.", ["key", "limit"], registry=REGISTRY
)
RETRIES = Counter(
    "keepline_gateway_retries", "Prompts that were refused and tried again.", ["cause"], registry=REGISTRY
)

"""What the gateway adds to `/metrics`."""

from prometheus_client import Counter, Gauge

from keepline.workers.runtime.metrics import REGISTRY

REQUESTS = Counter("keepline_gateway_requests", "Requests, by kind and status.", ["kind", "status"], registry=REGISTRY)
OPEN_REQUESTS = Gauge("keepline_gateway_open_requests", "Requests that are being served.", registry=REGISTRY)
RECALL_ROUNDS = Counter("keepline_gateway_recall_rounds", "Rounds spent on keepline's tools.", registry=REGISTRY)

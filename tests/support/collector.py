"""A receiver of OTLP over HTTP, on loopback."""

import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.provider_stand_in import serving


class Collector:
    def __init__(self):
        self.base_url, self.bodies, self.headers, self.spans = "", [], [], []

    @property
    def variables(self):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.base_url, "OTEL_BSP_SCHEDULE_DELAY": "50"}

    def of(self, trace, name=""):
        found = (span for span in list(self.spans) if span.trace == trace and span.name.startswith(name))
        return sorted(found, key=lambda span: span.start)

    def wait(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, [span.name for span in self.spans]
            time.sleep(0.02)

    def take(self, body):
        self.bodies.append(body)
        for source in ExportTraceServiceRequest.FromString(body).resource_spans:
            for span in (span for scope in source.scope_spans for span in scope.spans):
                self.spans.append(
                    SimpleNamespace(
                        resource=_values(source.resource.attributes),
                        name=span.name,
                        kind=span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_").lower(),
                        trace=span.trace_id.hex(),
                        id=span.span_id.hex(),
                        parent=span.parent_span_id.hex(),
                        start=span.start_time_unix_nano,
                        end=span.end_time_unix_nano,
                        has_failed=span.status.code == span.status.STATUS_CODE_ERROR,
                        attributes=_values(span.attributes),
                    )
                )


def _values(attributes):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in attributes}


@contextmanager
def collecting():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            collector.headers.append(self.headers)
            collector.take(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *args):
            pass

    with serving(collector, Handler):
        yield collector

"""Spans, and the `traceparent` header that joins them across processes.

OpenTelemetry is imported only once `trace_with` has been called. Until then, and for work that is in no sampled trace,
a span is one shared object that does nothing.

A span holds names, numbers and codes. It never gets an exception's text, which may quote a message.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal, Self

from keepline.schemas.errors import KeeplineError

if TYPE_CHECKING:
    from opentelemetry import trace
    from opentelemetry.context import Context

# The only part of a trace's context that is read or sent. `tracestate` and `baggage` are free text, and the log keeps
# an event's headers for ever.
TRACEPARENT = "traceparent"

Attributes = Mapping[str, str | int | float | bool | list[str] | None]
Kind = Literal["server", "client", "producer", "consumer", "internal"]


class Span:
    """This one does nothing. In a `with` block, a span is the parent of each `child`, and it ends with the block."""

    is_recording = False

    def set(self, attributes: Attributes) -> None:
        """Those that are None are left out."""

    def fail(self, code: str) -> None:
        pass

    def headers(self) -> dict[str, str]:
        """What makes another process's span a child of this one."""
        return {}

    def end(self, error: BaseException | None = None) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        pass


NO_SPAN = Span()

_current: ContextVar[Span] = ContextVar("span", default=NO_SPAN)
_tracer: "trace.Tracer | None" = None


def trace_with(tracer: "trace.Tracer | None") -> None:
    global _tracer
    _tracer = tracer


def is_on() -> bool:
    return _tracer is not None


def begin(name: str, kind: Kind, traceparent: str | None) -> Span:
    """A span under another process's. Without a valid `traceparent` it begins a trace."""
    if _tracer is None:
        return NO_SPAN
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return _OpenSpan.under(TraceContextTextMapPropagator().extract({TRACEPARENT: traceparent or ""}), name, kind)


def continued(name: str, kind: Kind, headers: Mapping[str, str] | None) -> Span:
    """A span for a NATS message, if its sender is in a trace."""
    if _tracer is None or not headers:
        return NO_SPAN
    # Some NATS clients change the case of names.
    traceparent = next((value for header, value in headers.items() if header.lower() == TRACEPARENT), None)
    return begin(name, kind, traceparent) if traceparent else NO_SPAN


def child(name: str, kind: Kind) -> Span:
    """A task may outlive the span under which it was started. Its later work is then in no trace."""
    parent = _current.get()
    return parent.child(name, kind) if isinstance(parent, _OpenSpan) and parent.is_recording else NO_SPAN


class _OpenSpan(Span):
    def __init__(self, span: "trace.Span") -> None:
        self._span, self.is_recording = span, span.is_recording()

    @classmethod
    def under(cls, parent: "Context", name: str, kind: Kind) -> Span:
        from opentelemetry.trace import SpanKind

        return cls(_tracer.start_span(name, parent, SpanKind[kind.upper()])) if _tracer else NO_SPAN

    def child(self, name: str, kind: Kind) -> Span:
        from opentelemetry.trace import set_span_in_context

        return self.under(set_span_in_context(self._span), name, kind)

    def set(self, attributes: Attributes) -> None:
        if self.is_recording:
            self._span.set_attributes({name: value for name, value in attributes.items() if value is not None})

    def fail(self, code: str) -> None:
        from opentelemetry.trace import StatusCode

        if self.is_recording:
            self._span.set_attribute("error.type", code)
            self._span.set_status(StatusCode.ERROR)

    def headers(self) -> dict[str, str]:
        from opentelemetry.trace import set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        carrier: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(carrier, set_span_in_context(self._span))
        return {name: value for name, value in carrier.items() if name == TRACEPARENT}

    def end(self, error: BaseException | None = None) -> None:
        # A cancellation is no failure of this work.
        if isinstance(error, Exception):
            self.fail(error.code if isinstance(error, KeeplineError) else type(error).__name__)
        if self.is_recording:
            self.is_recording = False
            self._span.end()

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        _current.reset(self._token)
        self.end(error)

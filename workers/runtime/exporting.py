"""Starting and stopping OpenTelemetry's SDK, if its variables ask for traces. The SDK reads their values."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from keepline.bus import tracing

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_ASKING = ("OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_TURNING_OFF = {"OTEL_SDK_DISABLED": "true", "OTEL_TRACES_EXPORTER": "none"}
# The specification's defaults. Python's SDK has no exporter by default, and prefers gRPC, which the extra lacks.
_DEFAULTS = {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
# keepline has neither to export, so an exporter that is named for them is another program's.
_OTHER_SIGNALS = {"OTEL_METRICS_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none"}

logger = logging.getLogger("keepline")


@contextmanager
def exporting_traces(role: str, warn: Callable[[str], None] = logger.warning) -> Iterator[None]:
    """The variables may be meant for another program, so whatever is wrong with them is only a warning."""
    provider = None
    if asking := _asking_for_traces():
        try:
            provider = _configured(role)
        except Exception as error:
            warn(f"{asking} is set, but keepline exports no traces: {_cause(error)}")
    if provider is None:
        yield
        return
    tracing.trace_with(provider.get_tracer("keepline"))
    try:
        yield
    finally:
        tracing.trace_with(None)
        provider.shutdown()


def _asking_for_traces() -> str | None:
    if any(os.environ.get(name, "").strip().lower() == value for name, value in _TURNING_OFF.items()):
        return None
    return next(filter(os.environ.get, _ASKING), None)


def _configured(role: str) -> "TracerProvider":
    from opentelemetry import trace
    from opentelemetry.sdk._configuration import _OTelSDKConfigurator
    from opentelemetry.sdk.trace import TracerProvider

    logging.getLogger("opentelemetry.util.re").addFilter(_without_the_header)
    unset = {name: value for name, value in _DEFAULTS.items() if not os.environ.get(name)}
    # The last of a name wins, and OTEL_SERVICE_NAME wins over all.
    resource = [f"service.name=keepline-{role}", f"keepline.role={role}", os.environ.get("OTEL_RESOURCE_ATTRIBUTES")]
    with _variables(unset | _OTHER_SIGNALS | {"OTEL_RESOURCE_ATTRIBUTES": ",".join(filter(None, resource))}):
        _OTelSDKConfigurator().configure()  # type: ignore[no-untyped-call]
    if not isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        raise RuntimeError("the SDK has set up no tracer")
    return provider


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    """Only for a moment, since the command of `keepline run` must get the user's own."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _without_the_header(record: logging.LogRecord) -> bool:
    """The SDK quotes a header that it cannot read, and that is usually the collector's key."""
    record.msg, record.args = "an entry of an OTEL_EXPORTER_OTLP header variable is not NAME=VALUE", ()
    return True


def _cause(error: Exception) -> str:
    if isinstance(error, ImportError) or "otlp_proto_http" in str(error):
        return "that needs the extra `otel`, as in pip install '.[otel]' in keepline's folder"
    if "otlp_proto_grpc" in str(error):
        return "gRPC needs the package opentelemetry-exporter-otlp-proto-grpc"
    # These name an exporter or a protocol. Another error's text may quote a URL with a password.
    return str(error) if type(error) is RuntimeError else f"the SDK failed to start with {type(error).__name__}"

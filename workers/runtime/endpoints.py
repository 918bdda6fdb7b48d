"""/healthz, /readyz and /metrics. They run in threads, so they answer while the worker is busy or stuck."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from keepline.schemas.errors import KeeplineError
from keepline.workers.runtime import health, metrics
from keepline.workers.settings import HttpSettings

_MAX_CONNECTIONS = 64


@contextmanager
def serving_endpoints(settings: HttpSettings) -> Iterator[None]:
    if not settings.listen:
        yield
        return
    metrics.READY.set_function(lambda: not health.why_unready())
    try:
        server = _Server(settings.address)
    except OSError as error:
        raise KeeplineError("conflict", f"http.listen: cannot listen on {settings.listen}: {error.strerror}") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: tuple[str, int]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self._open: set[Any] = set()
        super().__init__(address, _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._open.add(request)
        return len(self._open) <= _MAX_CONNECTIONS

    def close_request(self, request: Any) -> None:
        self._open.discard(request)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A prober that hangs up early is no news."""


class _Handler(BaseHTTPRequestHandler):
    timeout = 5

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._send(200, generate_latest(metrics.REGISTRY), CONTENT_TYPE_LATEST)
        elif path in ("/healthz", "/readyz"):
            reason = health.why_unhealthy() if path == "/healthz" else health.why_unready()
            self._send(503 if reason else 200, f"{reason or 'ok'}\n".encode(errors="replace"))
        else:
            self._send(404, b"try /healthz, /readyz or /metrics\n")

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _send(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

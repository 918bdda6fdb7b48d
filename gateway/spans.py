"""The gateway's spans, in the words of OpenTelemetry's conventions for HTTP and for GenAI.

A path and a query may hold a key, and a body holds messages. So a span names only a route that keepline knows, and of a
body only a model's name.
"""

import re
from collections.abc import Mapping
from http import HTTPMethod
from typing import Any
from urllib.parse import unquote

from starlette.requests import Request

from keepline.bus import tracing
from keepline.gateway.downstream import Downstream
from keepline.gateway.upstream import UpstreamTarget
from keepline.gateway.usage import Reported

_MODEL = re.compile(r"[A-Za-z0-9_.:/@+\[\]-]{1,200}")
_SAID_IN_HEADERS = {
    b"keepline-handled": "keepline.handled",
    b"keepline-sent": "keepline.sent",
    b"keepline-passed-through": "keepline.passed_through",
    b"keepline-session": "gen_ai.conversation.id",
}


def of_request(request: Request, route: str | None) -> tracing.Span:
    if not tracing.is_on():
        return tracing.NO_SPAN
    method = _known(request.method)
    span = tracing.begin(f"{method} {route}" if route else method, "server", request.headers.get(tracing.TRACEPARENT))
    span.set({"http.request.method": method, "http.route": route})
    return span


def note_response(span: tracing.Span, host: Downstream) -> None:
    if not span.is_recording:
        return
    span.set({name: unquote(host.headers[key]) for key, name in _SAID_IN_HEADERS.items() if key in host.headers})
    span.set({"http.response.status_code": host.status or None})
    if host.status >= 500 or (host.has_failed_late and host.status < 400):
        span.fail(str(host.status) if host.status >= 500 else "error_in_reply")


def of_round(target: UpstreamTarget, chat: Mapping[str, Any] | None, number: int, tokens: int | None) -> tracing.Span:
    """`chat` is the host's request, if it is one for a model's reply in a format that keepline reads."""
    if not tracing.is_on():
        return tracing.NO_SPAN
    method, model = _known(target.method), _model((chat or {}).get("model"))
    span = tracing.child(method if chat is None else f"chat {model}" if model else "chat", "client")
    port = target.url.port or (443 if target.url.scheme == "https" else 80)
    span.set({"http.request.method": method, "server.address": target.url.host, "server.port": port})
    if chat is not None:
        span.set(
            {
                "gen_ai.operation.name": "chat",
                "gen_ai.provider.name": "anthropic" if target.provider == "anthropic" else "openai",
                "gen_ai.request.model": model,
                "gen_ai.request.stream": bool(chat.get("stream")),
                "keepline.round": number,
                "keepline.tokens": tokens,
            }
        )
    return span


def note_reply(span: tracing.Span, status: int, reported: Reported) -> None:
    usage = reported.usage
    is_cache_known = usage.prompt and not usage.cache_unknown
    span.set(
        {
            "http.response.status_code": status or None,
            "gen_ai.response.model": _model(reported.model),
            "gen_ai.usage.input_tokens": usage.prompt or None,
            "gen_ai.usage.output_tokens": reported.output,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read if is_cache_known else None,
            "gen_ai.usage.cache_creation.input_tokens": usage.written if is_cache_known else None,
        }
    )
    if status >= 400 or reported.has_failed:
        span.fail(str(status) if status >= 400 else "error_in_reply")


def of_recall(tools: list[str]) -> tracing.Span:
    """`tools` are keepline's own, so their names are not the model's words."""
    names = " ".join(sorted(set(tools)))
    span = tracing.child(f"execute_tool {names}", "internal")
    span.set({"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": names, "keepline.calls": len(tools)})
    return span


def _known(method: str) -> str:
    return method if method in HTTPMethod.__members__ else "_OTHER"


def _model(given: Any) -> str | None:
    return given if isinstance(given, str) and _MODEL.fullmatch(given) else None

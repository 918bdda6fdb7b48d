"""The ASGI application: what is done with each request."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

import anyio
from cachetools import LRUCache
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from keepline.client import Context, Session
from keepline.gateway import bodies, metrics
from keepline.gateway.access import Guard
from keepline.gateway.censor import Censor
from keepline.gateway.downstream import Downstream
from keepline.gateway.errors import UNREACHABLE, Refusal, status_of
from keepline.gateway.exchange import Exchange
from keepline.gateway.formats.anthropic import AnthropicWire
from keepline.gateway.formats.chat import ChatWire
from keepline.gateway.formats.responses import ResponsesWire
from keepline.gateway.formats.wire import Json, Wire
from keepline.gateway.hosts import Caller, SortedRequest, caller_of, sort_request
from keepline.gateway.managed import HostRequest, Managed
from keepline.gateway.sessions import Sessions
from keepline.gateway.tally import Tally
from keepline.gateway.unreadable import Unreadable
from keepline.gateway.upstream import Route, Target, Upstreams
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, quoted
from keepline.workers.runtime import metrics as shared_metrics
from keepline.workers.settings import Settings

# By a path's end, since a base URL may or may not hold a version: the format, and whether it only counts tokens.
_ROUTES: dict[str, tuple[type[Wire], bool]] = {
    "/chat/completions": (ChatWire, False),
    "/responses": (ResponsesWire, False),
    "/responses/input_tokens": (ResponsesWire, True),
    "/v1/messages": (AnthropicWire, False),
    "/v1/messages/count_tokens": (AnthropicWire, True),
}
# Without a rest, each request of an outage would wait out the whole time-out before it is passed through.
_REST_SECONDS = 10.0
_WARNINGS_REMEMBERED = 4096

log = logging.getLogger("keepline")


@dataclass
class _Visit:
    """One request, from its admission on."""

    request: Request
    host: Downstream
    agent: str
    target: Target
    body: bytes
    # For the metrics and the header Keepline-Handled.
    kind: str = "other"
    has_reached_the_provider: bool = False

    def set_kind(self, kind: str) -> None:
        self.kind = kind
        self.host.headers[b"keepline-handled"] = kind.encode()


class Gateway:
    def __init__(
        self, settings: Settings, tally: Tally | None = None, routes: Mapping[str, Route] | None = None
    ) -> None:
        self._all_settings, self._settings = settings, settings.gateway
        self._guard = Guard(settings.gateway, routes or {})
        self._upstreams = Upstreams(settings.gateway, (routes or {}).values())
        self._tally = tally
        self._sessions: Sessions | None = None
        self._censor = Censor(self.sessions, settings.gateway.redact)
        self._open = 0
        self._resting_until = 0.0
        self._warned: LRUCache[tuple[str, str, str], None] = LRUCache(_WARNINGS_REMEMBERED)
        metrics.OPEN_REQUESTS.set_function(lambda: self._open)

    async def sessions(self) -> Sessions:
        """The gateway may start before the pipeline does. Once connected, it reconnects by itself."""
        if self._sessions is None:
            connected = await Sessions.connect(self._all_settings)
            if self._sessions is None:
                self._sessions = connected
            else:
                await connected.client.close()
        return self._sessions

    async def close(self) -> None:
        await self._upstreams.close()
        if self._sessions:
            await self._sessions.client.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        host, visit = Downstream(send), None
        self._open += 1
        try:
            visit = await self._admit(Request(scope, receive), host)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_when_gone, receive, tasks.cancel_scope)
                tasks.start_soon(host.keep_alive)
                try:
                    await self._serve(visit)
                except KeeplineError as error:
                    await _fail(host, error)
                tasks.cancel_scope.cancel()
        except KeeplineError as error:
            await _fail(host, error)
        except ClientDisconnect:
            pass
        except Exception:
            log.exception("a request failed")
            await _fail(host, KeeplineError("internal", "the gateway failed; its log has the trace"))
        finally:
            self._open -= 1
            metrics.REQUESTS.labels(visit.kind if visit else "refused", host.status or "left").inc()

    async def _admit(self, request: Request, host: Downstream) -> _Visit:
        limit = self._settings.max_body_bytes
        path, agent, headers, route = self._guard.admit(request.scope["raw_path"].decode("latin-1"), request.headers)
        if headers.get("upgrade", "").lower() == "websocket":
            # On this status, and on no other, Codex turns to HTTP at once.
            raise Refusal(426, "the gateway serves no WebSocket; use HTTP")
        if self._open > self._settings.max_requests:
            raise KeeplineError("overloaded", f"{self._settings.max_requests} requests are open (gateway.max_requests)")
        if int(headers.get("content-length", 0)) > limit:
            raise bodies.too_large("the body", limit)
        target = self._upstreams.target(request.method, path, request.scope["query_string"], headers, route)
        return _Visit(request, host, agent, target, await bodies.read_within(request.stream(), limit))

    async def _serve(self, visit: _Visit) -> None:
        path, headers = visit.request.scope["path"].rstrip("/"), visit.request.headers
        if "anthropic-version" in headers:
            # The Vercel AI SDK adds no /v1. Without that header, a path with this end may be one of OpenAI's threads.
            path = "/v1/messages".join(path.rsplit("/messages", 1))
        route = next((route for end, route in _ROUTES.items() if path.endswith(end)), None)
        target, body, caller = visit.target, visit.body, caller_of(headers)
        visit.agent = visit.agent or self._settings.agent or caller.host or "gateway"
        parse = cache(partial(bodies.parse, body, headers.get("content-encoding", ""), self._settings.max_body_bytes))
        is_post = visit.request.method == "POST"
        if route and is_post:
            shape, only_counts = route
            wire = shape(parse())
            visit.set_kind("separate")
            if not wire.cannot_be_managed():
                request = sort_request(headers, wire.history(), bool(wire.tools), wire.continues_its_last_message())
                if request.kind != "separate" and await self._try_to_manage(visit, caller, wire, request, only_counts):
                    return
        # Other paths carry conversations too, such as the one at which OpenAI compacts them.
        if is_post and body and (route or "json" in headers.get("content-type", "")):
            clean = await self._censor.cleaner(visit.agent, caller, time.monotonic() >= self._resting_until)
            if clean and (cleaned := clean(parse())) != parse():
                target, body = target.for_new_body(), jsontext.dumps(cleaned)
        async with self._upstreams.ask(target, body) as response:
            await visit.host.relay(response)

    async def _try_to_manage(
        self, visit: _Visit, caller: Caller, wire: Wire, request: SortedRequest, only_counts: bool
    ) -> bool:
        """False if the request is to be passed through as it came."""
        if time.monotonic() >= self._resting_until:
            try:
                return await self._manage(visit, caller, wire, request, only_counts)
            except Unreadable as cause:
                log.warning("a request is passed through with no budget, since keepline cannot read it: %s", cause)
                visit.set_kind("unreadable")
                return False
            except KeeplineError as error:
                may_pass = self._settings.on_unreachable == "pass_through" and not visit.has_reached_the_provider
                if not may_pass or error.code not in UNREACHABLE:
                    raise
                log.warning("keepline cannot be reached, so requests are passed through with no budget: %s", error)
                self._resting_until = time.monotonic() + _REST_SECONDS
        visit.set_kind("unreachable")
        return False

    async def _manage(
        self, visit: _Visit, caller: Caller, wire: Wire, request: SortedRequest, only_counts: bool
    ) -> bool:
        began = time.monotonic()
        visit.set_kind("count" if only_counts else request.kind)

        def on_prompt(prompt: Json) -> None:
            visit.has_reached_the_provider = True
            if self._tally:
                self._tally.add(wire, prompt)

        def on_first_prompt(session: Session, context: Context) -> None:
            shared_metrics.observe_request("gateway", time.monotonic() - began)
            self._report(visit, session, context)

        exchange = Exchange(self._settings, self._upstreams, visit.target, wire, visit.host, on_prompt)
        asked = HostRequest(visit.agent, caller, visit.request.headers, wire, request)
        managed = Managed(self._settings, await self.sessions(), self._censor, asked, visit.host, exchange)
        if only_counts:
            return await managed.count()
        if request.kind == "turn":
            return await managed.turn(on_first_prompt)
        return await (managed.question() if request.kind == "question" else managed.extended())

    def _report(self, visit: _Visit, session: Session, context: Context) -> None:
        visit.host.headers[b"keepline-tokens"] = str(context.tokens).encode()
        shared_metrics.PROMPT_TOKENS.observe(context.tokens)
        for warning in context.warnings:
            if (key := (session.agent, session.name, warning)) not in self._warned:
                self._warned[key] = None
                log.info("session %s: %s", quoted(session.name), warning)


async def _cancel_when_gone(receive: Receive, work: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()


async def _fail(host: Downstream, error: KeeplineError) -> None:
    shared_metrics.ERRORS.labels(error.code).inc()
    if status_of(error) >= 500:
        log.warning("%s", error.message)
    await host.fail(error)

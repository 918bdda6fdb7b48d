"""The ASGI application: what is done with each request."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

import anyio
import anyio.to_thread
from cachetools import LRUCache
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from keepline.bus import tracing
from keepline.client import Session
from keepline.gateway import bodies, follow_ups, metrics, spans
from keepline.gateway.access import Guard
from keepline.gateway.censor import PATIENCE_SECONDS, Censor
from keepline.gateway.downstream import Downstream
from keepline.gateway.ends import RequestEnds
from keepline.gateway.errors import UNREACHABLE, Refusal, status_of
from keepline.gateway.formats.anthropic import AnthropicWire
from keepline.gateway.formats.chat import ChatWire
from keepline.gateway.formats.responses import ResponsesWire
from keepline.gateway.formats.wire import Wire
from keepline.gateway.hosts import Caller, caller_of, sort_request
from keepline.gateway.limits import OverLimit, QuotaMeter
from keepline.gateway.managed import HostRequest, Managed
from keepline.gateway.prompts import Draft, NoPrompt
from keepline.gateway.reporter import PassedReporter
from keepline.gateway.sessions import SessionPool
from keepline.gateway.totals import RequestTotals
from keepline.gateway.upstream import Route, Upstreams
from keepline.gateway.weighing import Scales, Weight
from keepline.gateway.wishes import wishes_of
from keepline.pipeline.formats.neutral import Json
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
_WARNINGS_REMEMBERED = 4096
# A larger body is counted in a thread, so that it holds up no other request.
_BYTES_WEIGHED_AT_ONCE = 100_000

logger = logging.getLogger("keepline")


@dataclass
class _Visit:
    """One request, from its admission on."""

    request: Request
    ends: RequestEnds
    agent: str
    caller: Caller
    # Gives the body, which is parsed only once and only if it is needed.
    parsed: Callable[[], Json]
    # None for a path that keepline does not manage.
    shape: type[Wire] | None
    only_counts: bool
    # For the metrics and the header Keepline-Handled.
    kind: str = "other"

    def set_kind(self, kind: str) -> None:
        self.kind = kind
        self.ends.host.headers[b"keepline-handled"] = kind.encode()


class Gateway:
    def __init__(self, settings: Settings, routes: Mapping[str, Route] | None = None) -> None:
        self._all_settings, self._settings = settings, settings.gateway
        self._guard = Guard(settings.gateway, routes or {})
        self._upstreams = Upstreams(settings.gateway, (routes or {}).values())
        self.totals = RequestTotals(settings.gateway.shadow)
        self.reporter = PassedReporter(self.sessions)
        self._sessions: SessionPool | None = None
        self._censor = Censor(self.sessions, settings.gateway.redact)
        self._scales = Scales()
        self._open = 0
        # Until the pipeline answers a probe again, no request that may pass through waits out its own time-out.
        self.is_resting = False
        self._warned: LRUCache[tuple[str, str, str], None] = LRUCache(_WARNINGS_REMEMBERED)
        metrics.OPEN_REQUESTS.set_function(lambda: self._open)

    async def sessions(self) -> SessionPool:
        """The gateway may start before the pipeline does. Once connected, it reconnects by itself."""
        if self._sessions is None:
            connected = await SessionPool.connect(self._all_settings)
            if self._sessions is None:
                self._sessions = connected
            else:
                await connected.client.close()
        return self._sessions

    async def close(self) -> None:
        await self._upstreams.close()
        await self.reporter.finish()
        if self._sessions:
            await self._sessions.client.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        route = _route_of(scope["path"].rstrip("/"), request.headers)
        host = Downstream(send, _ROUTES[route][0] is AnthropicWire if route else "anthropic-version" in request.headers)
        with spans.of_request(request, route) as span:
            await self._respond(request, route, host, span)
            spans.note_response(span, host)

    async def _respond(self, request: Request, route: str | None, host: Downstream, span: tracing.Span) -> None:
        visit = None
        self._open += 1
        try:
            visit = await self._admit(request, route, host)
            span.set({"keepline.agent": visit.agent})
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_when_gone, request.receive, tasks.cancel_scope)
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
            logger.exception("a request failed")
            await _fail(host, KeeplineError("internal", "the gateway failed; its log has the trace"))
        finally:
            self._open -= 1
            if visit and visit.ends.meter:
                visit.ends.meter.release()
            metrics.REQUESTS.labels(visit.kind if visit else "refused", host.status or "left").inc()
            # Hosts probe for the paths of other servers, and expect most to be missing.
            is_probe = visit and visit.kind == "other" and host.status == 404
            if request.method == "POST" and (host.status >= 400 or host.has_failed_late) and not is_probe:
                self.totals.add_failed(f"status {host.status}" if host.status >= 400 else "an error in the reply")

    async def _admit(self, request: Request, end: str | None, host: Downstream) -> _Visit:
        limit = self._settings.max_body_bytes
        raw_path = request.scope["raw_path"].decode("latin-1")
        path, agent, headers, route, space, quota = self._guard.admit(raw_path, request.headers)
        if headers.get("upgrade", "").lower() == "websocket":
            # On this status, and on no other, Codex turns to HTTP at once.
            raise Refusal(426, "the gateway serves no WebSocket; use HTTP")
        if self._open > self._settings.max_requests:
            raise KeeplineError("overloaded", f"{self._settings.max_requests} requests are open (gateway.max_requests)")
        if int(headers.get("content-length", 0)) > limit:
            raise bodies.too_large("the body", limit)
        target = self._upstreams.target(request.method, path, request.scope["query_string"], headers, route)
        body, caller = (
            await bodies.read_within(request.stream(), limit),
            caller_of(request.headers)._replace(space=space),
        )
        if route:
            caller = caller._replace(command=route.command, project=route.project)
        parsed = cache(partial(bodies.parse, body, headers.get("content-encoding", ""), limit))
        agent = agent or self._settings.agent or caller.host or "gateway"
        if meter := QuotaMeter(quota) if quota else None:
            meter.arrive()
            if meter.max_budget:
                host.headers[b"keepline-max-budget"] = str(meter.max_budget).encode()
        shape, only_counts = _ROUTES[end] if end and request.method == "POST" else (None, False)
        ends = RequestEnds(
            self._upstreams, target, body, host, meter, limit, costs_tokens=bool(body) and not only_counts
        )
        return _Visit(request, ends, agent, caller, parsed, shape, only_counts)

    async def _serve(self, visit: _Visit) -> None:
        visit.set_kind("other")
        if visit.request.method != "POST" or not visit.ends.body:
            await self._weigh_as_it_came(visit)
            await visit.ends.relay(None)
            return
        if visit.shape is None:
            passed: tuple[str, str] | None = ("other-api", quoted(visit.ends.target.url.path))
        elif (passed := await self._try_to_manage(visit, visit.shape)) is None:
            return
        # A count costs nothing, so it needs no budget.
        await self._pass_through(visit, None if visit.kind == "count" else passed)

    async def _try_to_manage(self, visit: _Visit, shape: type[Wire]) -> tuple[str, str] | None:
        """None once the request is served. Otherwise why it is to be passed through: a reason, and its details."""
        is_shadow = self._settings.shadow
        try:
            return await self._manage(visit, shape(visit.parsed()))
        except OverLimit:
            raise
        except Exception as error:
            is_down = isinstance(error, KeeplineError) and error.code in UNREACHABLE
            may_pass = is_shadow or isinstance(error, NoPrompt) or (is_down and self._settings.passes_through)
            if not may_pass or visit.ends.has_reached_the_provider:
                raise
            self.is_resting |= is_down
            reason = error.reason if isinstance(error, NoPrompt) else "unreachable" if is_down else "would-refuse"
            if reason in ("unreachable", "unreadable") and visit.kind != "count":
                visit.set_kind(reason)
            return reason, str(error) if isinstance(error, KeeplineError | NoPrompt) else type(error).__name__

    async def _manage(self, visit: _Visit, wire: Wire) -> tuple[str, str] | None:
        began, headers, named = time.monotonic(), visit.request.headers, f"the model {quoted(wire.model)}"
        only_counts = visit.only_counts
        visit.ends.chat = None if only_counts else wire.body
        visit.set_kind("count" if only_counts else "separate")
        if reason := wire.why_unmanaged():
            return reason, named
        request = sort_request(headers, wire.history(), bool(wire.tools), wire.has_prefill())
        if request.kind == "separate":
            return "side-request", named
        if self.is_resting:
            raise KeeplineError("unavailable", "it has not answered since it last failed")
        visit.set_kind("count" if only_counts else request.kind)
        if self._settings.shadow:
            await self._weigh_as_it_came(visit)
        else:
            wishes = wishes_of(headers, self._settings, visit.ends.max_budget)
            await _weigh(visit, partial(self._scales.within_budget, wire, request, wishes))

        def on_ready(session: Session, draft: Draft) -> None:
            shared_metrics.observe_request("gateway", time.monotonic() - began)
            self._report(session, draft)

        asked = HostRequest(visit.agent, visit.caller, headers, wire, request)
        managed = Managed(self._settings, await self.sessions(), self._censor, self.totals, asked, visit.ends)
        serve = managed.count if only_counts else managed.question if request.kind == "question" else None
        return None if await (serve() if serve else managed.stored(on_ready)) else ("side-request", named)

    async def _pass_through(self, visit: _Visit, why: tuple[str, str] | None) -> None:
        ends, shape, changed = visit.ends, visit.shape, None
        # Other paths carry conversations too, such as the one at which OpenAI compacts them.
        is_json = shape or "json" in visit.request.headers.get("content-type", "")
        if ends.meter and ends.max_budget and why and is_json:
            ends.meter.refuse_unseen_history(_object_in(visit))
        try:
            await self._weigh_as_it_came(visit)
        except OverLimit as error:
            if why and why[0] == "unreachable" and error.seconds is None and not self._settings.shadow:
                # A prompt will fit once keepline is back, so the host should try again.
                cause = "keepline cannot be reached, and the request is too large for its key to pass through"
                raise KeeplineError("unavailable", cause) from None
            raise
        if why:
            ends.host.headers[b"keepline-passed-through"] = why[0].encode()
        if shape and why and why[0] == "provider-has-history" and not (self._settings.shadow or self.is_resting):
            changed = await self._completed(visit, shape(visit.parsed()))
        if is_json:
            clean = await self._censor.cleaner(visit.agent, visit.caller, not self.is_resting)
            if clean and (cleaned := clean(changed or visit.parsed())) is not visit.parsed():
                changed = cleaned
        try:
            await ends.relay(changed)
        finally:
            # Hosts probe for the paths of other servers. What the provider does not have was sent to no model.
            if why and (shape or ends.host.status != 404):
                self.totals.add_passed(*why)
                self.reporter.add(visit.agent, why[0])

    async def _weigh_as_it_came(self, visit: _Visit) -> None:
        await _weigh(visit, partial(self._scales.as_it_came, visit.shape, visit.parsed, len(visit.ends.body)))

    async def _completed(self, visit: _Visit, wire: Wire) -> Json | None:
        """Most such requests need nothing added, so none is refused or held up for long while keepline is down."""
        with anyio.move_on_after(PATIENCE_SECONDS), suppress(KeeplineError):
            if wire.previous_id():
                return await follow_ups.completed(await self.sessions(), visit.agent, visit.caller.session, wire)
        return None

    def _report(self, session: Session, draft: Draft) -> None:
        shared_metrics.PROMPT_TOKENS.observe(draft.tokens)
        if self._settings.shadow and draft.is_prompt:
            logger.info(
                "session %s: keepline would have sent a prompt of %d tokens", quoted(session.name), draft.tokens
            )
        if not draft.blocks:
            return
        for warning in draft.blocks.warnings:
            if (key := (session.agent, session.name, warning)) not in self._warned:
                self._warned[key] = None
                logger.info("session %s: %s", quoted(session.name), warning)


async def _weigh(visit: _Visit, weight: Callable[[], Weight]) -> None:
    """Raises `OverLimit` unless the request's key has room for it."""
    ends = visit.ends
    if ends.meter and ends.meter.counts_tokens and ends.costs_tokens:
        is_small = len(ends.body) <= _BYTES_WEIGHED_AT_ONCE and "content-encoding" not in visit.request.headers
        ends.meter.admit(*(weight() if is_small else await anyio.to_thread.run_sync(weight, abandon_on_cancel=True)))


def _object_in(visit: _Visit) -> Json:
    """A body that cannot be read is the provider's to refuse."""
    with suppress(KeeplineError):
        return visit.parsed()
    return {}


def _route_of(path: str, headers: Mapping[str, str]) -> str | None:
    # Some of Anthropic's hosts leave out /v1, and OpenAI has paths that end in /messages too.
    optional = "/v1" if "anthropic-version" in headers else ""
    return next((end for end in _ROUTES if path.endswith(end.removeprefix(optional))), None)


async def _cancel_when_gone(receive: Receive, work: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()


async def _fail(host: Downstream, error: KeeplineError) -> None:
    if isinstance(error, OverLimit):
        metrics.LIMITED.labels(error.key, error.limit).inc()
    else:
        shared_metrics.ERRORS.labels(error.code).inc()
    if status_of(error) >= 500:
        logger.warning("%s", error.message)
    await host.fail(error)

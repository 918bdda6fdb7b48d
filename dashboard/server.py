"""The dashboard's web server. It only reads, and answers only those who have its token.

Pages are rendered here. A page's script asks for the same address every few seconds, and updates the regions
that are marked as live. It asks for /health apart, so that a slow page does not hold that up.
"""

import secrets
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from importlib.resources import files
from typing import Any

import anyio
import uvicorn
from anyio.abc import TaskGroup
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from keepline.bus.transport import Transport
from keepline.dashboard.address import FleetQuery, PageLinks, SessionQuery
from keepline.dashboard.failures import read_or_explain, ways_back
from keepline.dashboard.fleet_page import FleetPage
from keepline.dashboard.health import HealthWatch
from keepline.dashboard.jobs import Job
from keepline.dashboard.rendering import render
from keepline.dashboard.session_page import SessionPage
from keepline.ops.recorded import Given, recorded_at
from keepline.pipeline.prices import Prices
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import AssembleReply
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import Settings

# The first look at a very long session waits until its record has been made.
_RETRY_SECONDS = 300.0
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    # The token is in the address.
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}
_FILES = {"page.css": "text/css", "dashboard.css": "text/css", "live.css": "text/css", "live.js": "text/javascript"}
_STATUSES = {"bad_request": 400, "not_found": 404}

_Page = Callable[[Request], Awaitable[Response]]


class Dashboard:
    def __init__(self, streams: Streams, settings: Settings, token: str, tasks: TaskGroup) -> None:
        self._token = token
        self._transport = Transport(streams.connection, _RETRY_SECONDS)
        self._health = HealthWatch(streams, settings, tasks)
        self._fleet = FleetPage(streams, settings, tasks)
        self._session = SessionPage(self._transport, Prices(settings.prices), tasks)
        asking = {"/": self._fleet_page, "/session": self._session_page, "/request.json": self._request_body}
        pages = {path: partial(self._with_nats, page) for path, page in asking.items()}
        routes = pages | {"/health": self._health_page} | {f"/{name}": _file for name in _FILES}
        self.app = Starlette(
            routes=[Route(path, page) for path, page in routes.items()],
            middleware=[Middleware(BaseHTTPMiddleware, dispatch=self._guard)],
            exception_handlers={404: self._no_such_page},
        )

    async def _guard(self, request: Request, answer: _Page) -> Response:
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), self._token.encode()):
            refusal = "Open the address that `keepline dashboard` printed, with its token.\n"
            return PlainTextResponse(refusal, 401, _HEADERS)
        try:
            response = await answer(request)
        except KeeplineError as error:
            response = self._failure(request, error)
        response.headers.update(_HEADERS)
        return response

    async def _with_nats(self, page: _Page, request: Request) -> Response:
        """Without NATS every part of a page would fail in words of its own. Health says it once."""
        response = None if self._health.now().lacks_nats else await page(request)
        if response is None or self._health.now().lacks_nats:
            return self._page("failure.html", None, {"error": None, "ways_back": {}}, 503)
        return response

    async def _health_page(self, _: Request) -> Response:
        return self._page("health.html", None, {})

    async def _no_such_page(self, request: Request, _: Exception) -> Response:
        return self._failure(request, KeeplineError("not_found", "the dashboard has no such page"))

    async def _fleet_page(self, request: Request) -> Response:
        query = read_or_explain(request.query_params, FleetQuery)
        values = await self._fleet.values(query)
        return self._page("fleet.html", query, values, shown=values["fleet"])

    async def _session_page(self, request: Request) -> Response:
        query = read_or_explain(request.query_params, SessionQuery)
        fleet = (await self._fleet.snapshot(wait=False)).value
        # A prompt does not change, so a page that has it already is not sent it again.
        with_panel = "panel" in request.headers.get("Keepline-Regions", "panel").split()
        values = await self._session.values(query, fleet, with_panel)
        if error := values["place"].error:
            return self._failure(request, error)
        return self._page("session.html", query, values, shown=values["place"])

    async def _request_body(self, request: Request) -> Response:
        query = read_or_explain(request.query_params, SessionQuery)
        at = f"step:{query.step}" if isinstance(query.step, int) else None
        given = Given(query.budget, query.format, query.model, at=at)
        asked = given.over(await recorded_at(self._transport, query.scope, at))
        reply = await self._transport.ask(query.scope, "assemble", asked, AssembleReply)
        return Response(jsontext.dumps(reply.request), media_type="application/json")

    def _failure(self, request: Request, error: KeeplineError) -> Response:
        values = {"error": error, "ways_back": ways_back(request.query_params, PageLinks(self._token))}
        return self._page("failure.html", None, values, _STATUSES.get(error.code, 503))

    def _page(
        self,
        template: str,
        query: FleetQuery | SessionQuery | None,
        values: Mapping[str, object],
        status: int = 200,
        shown: Job[Any] | None = None,
    ) -> Response:
        """`shown` is the work that the page's figures come from."""
        common = {"query": query, "links": PageLinks(self._token, query), "health": self._health.now()}
        return HTMLResponse(render(template, **common, figures_job=shown, sent_at=time.time_ns(), **values), status)


async def _file(request: Request) -> Response:
    name = request.url.path.removeprefix("/")
    return Response(files("keepline.dashboard").joinpath("templates", name).read_bytes(), media_type=_FILES[name])


async def serve(streams: Streams, settings: Settings, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` is given the token."""
    token = secrets.token_urlsafe(24)
    async with anyio.create_task_group() as tasks:
        app = Dashboard(streams, settings, token, tasks).app
        # An access log would hold the token.
        config = uvicorn.Config(
            app, lifespan="off", ws="none", access_log=False, log_level="warning", timeout_graceful_shutdown=2
        )
        server = uvicorn.Server(config)
        # Once it has stopped, uvicorn raises the signal again for the handler that it found.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, server.handle_exit)
        on_ready(token)
        await server.serve([listener])
        tasks.cancel_scope.cancel()

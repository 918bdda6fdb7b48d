"""The provider's side: which one a request goes to, and with which headers."""

import re
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import NamedTuple

import anyio
import httpx2
from starlette.datastructures import Headers

from keepline.gateway.credentials import check_is_for
from keepline.gateway.errors import Refusal
from keepline.schemas.errors import bad_request
from keepline.workers.runtime.providers import FAILURES, provider_client, proxy_hint
from keepline.workers.settings import GatewaySettings

RawHeaders = list[tuple[bytes, bytes]]

# These describe one connection, or a body's framing on it.
_OF_ONE_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade host content-length expect".split()
)
_OF_THE_OLD_BODY = (b"content-encoding", b"accept-encoding")
_CONNECT_SECONDS = 10.0
# Anthropic's other paths, such as /api/hello, have no version.
_LACKS_VERSION = re.compile(r"/(messages|models|files|skills)(/|$)")
_VERSION = re.compile(r"v\d+(\.\d+)?((alpha|beta)\d*)?")


class Route(NamedTuple):
    """Where the requests under one key of `keepline run` would have gone without it."""

    provider: str
    # The origin of a base URL that the user has set. Empty for the provider's own.
    origin: str
    # The space that the command's sessions join, if any.
    space: str = ""
    # The command's name, and the folder in which it was started.
    command: str = ""
    project: str = ""


class UpstreamTarget(NamedTuple):
    """A request to a provider, but for its body."""

    method: str
    url: httpx2.URL
    headers: RawHeaders
    provider: str

    def with_headers(self, added: Mapping[str, str]) -> "UpstreamTarget":
        """They replace the host's own of the same names, which are in lower case."""
        raw = {name.encode(): value.encode() for name, value in added.items()}
        return self._replace(headers=[*passed_on(self.headers, raw), *raw.items()]) if raw else self

    def for_new_body(self) -> "UpstreamTarget":
        """The gateway writes this body and reads the reply, so it asks for no compression either way."""
        kept = passed_on(self.headers, (*_OF_THE_OLD_BODY, b"content-type"))
        return self._replace(headers=[*kept, (b"content-type", b"application/json"), (b"accept-encoding", b"identity")])


class Upstreams:
    def __init__(self, settings: GatewaySettings, routes: Iterable[Route] = ()) -> None:
        self._bases: dict[str, httpx2.URL] = {}
        # Those that nobody has named. keepline only takes it that a request is meant for them.
        self._defaults: set[str] = set()
        for provider in ("openai", "anthropic", "chatgpt"):
            url = settings.upstream or getattr(settings, f"{provider}_upstream")
            self._bases[provider] = checked_url(url)
            if not settings.upstream and url == getattr(GatewaySettings(), f"{provider}_upstream"):
                self._defaults.add(provider)
        self._origins = {route.origin: checked_url(route.origin) for route in routes if route.origin}
        self._has_one = bool(settings.upstream)
        self._client = provider_client(
            timeout=httpx2.Timeout(settings.upstream_seconds, connect=_CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32),
            # The client serves every caller, so it keeps no one's cookies.
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        )

    def target(
        self, method: str, path: str, query: bytes, headers: Headers, route: Route | None = None
    ) -> UpstreamTarget:
        """The request picks among the configured upstreams, by its key or its credential. It can name no other."""
        provider = _provider_of(path, headers)
        if route and not (provider == "chatgpt" and route == Route("openai", "")):
            provider = route.provider
        if route and route.origin:
            base = self._origins[route.origin]
        else:
            base = self._bases[provider]
            if provider in self._defaults:
                check_is_for(provider, method, headers, query)
        # The Vercel AI SDK expects /v1 in its base URL. A base URL that the user has chosen is left as it is.
        is_our_base = not route.origin if route else provider in self._defaults
        if provider == "anthropic" and is_our_base and _LACKS_VERSION.match(path):
            path = f"/v1{path}"
        prefix = base.raw_path.rstrip(b"/")
        is_anthropic = _is_anthropic(path, headers) or bool(route and route.provider == "anthropic")
        # ChatGPT's paths have no version, and an upstream is often given with its own.
        if _has_version(prefix, is_anthropic) or (provider == "chatgpt" and not self._has_one):
            path = path.removeprefix("/v1") if path.startswith("/v1/") else path
        try:
            url = base.copy_with(raw_path=prefix + path.encode("latin-1") + (query and b"?" + query))
        except (httpx2.InvalidURL, UnicodeError):
            raise bad_request("the path or the query has a character that a URL cannot hold") from None
        return UpstreamTarget(method, url, passed_on(headers.raw), provider)

    @asynccontextmanager
    async def ask(self, target: UpstreamTarget, body: bytes) -> AsyncIterator[httpx2.Response]:
        """Leaving the block closes the connection, which tells the provider to stop."""
        with _as_refusal(target.url):
            request = httpx2.Request(target.method, target.url, headers=target.headers, content=body)
            response = await self._client.send(request, stream=True)
            try:
                yield response
            finally:
                with anyio.CancelScope(shield=True):
                    await response.aclose()

    async def close(self) -> None:
        await self._client.aclose()


def passed_on(headers: Iterable[tuple[bytes, bytes]], but: Collection[bytes] = ()) -> RawHeaders:
    lowered = ((name.lower(), value) for name, value in headers)
    return [
        (name, value)
        for name, value in lowered
        if name not in _OF_ONE_HOP and name not in but and not name.startswith(b"keepline-")
    ]


def _provider_of(path: str, headers: Headers) -> str:
    if "chatgpt-account-id" in headers:
        return "chatgpt"
    has_its_kind_of_key = "x-api-key" in headers and "authorization" not in headers
    return "anthropic" if _is_anthropic(path, headers) or has_its_kind_of_key else "openai"


def _is_anthropic(path: str, headers: Headers) -> bool:
    return (
        "/v1/messages" in path
        or path.endswith("/api/hello")
        or "anthropic-version" in headers
        or headers.get("authorization", "").startswith("Bearer sk-ant-")
    )


def _has_version(prefix: bytes, is_anthropic: bool) -> bool:
    """An earlier version may be that of a proxy's own API, as in /v1/ACCOUNT/mistral, and /v1 must then follow."""
    segments = prefix.decode().split("/")
    is_openais_base = not is_anthropic and segments[-1] in ("openai", "openapi", "compat")
    return any(map(_VERSION.fullmatch, segments if is_openais_base else segments[-1:]))


def checked_url(upstream: str, what: str = "an upstream") -> httpx2.URL:
    """The error leaves the value out, since it may hold a password."""
    try:
        url = httpx2.URL(upstream)
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query or url.fragment:
        raise bad_request(f"{what} must be an http:// or https:// URL without a user, a query or a fragment")
    return url


@contextmanager
def _as_refusal(url: httpx2.URL) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        # The text of an error in our own request may quote a header.
        cause = type(error).__name__ if isinstance(error, httpx2.LocalProtocolError) else str(error)
        status = 504 if isinstance(error, httpx2.TimeoutException) else 502
        message = f"the upstream {url.netloc.decode()} failed: {cause or type(error).__name__}"
        raise Refusal(status, message + proxy_hint(error, url)) from None

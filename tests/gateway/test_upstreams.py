"""How a provider is reached. The gateway and the summarizer use the proxies and certificates that OpenAI's SDK does."""

import os
import socket
import ssl
import sys
from contextlib import ExitStack, aclosing

import openai
import pytest
from starlette.datastructures import Headers

from keepline.gateway.errors import Refusal
from keepline.gateway.upstream import Upstreams
from keepline.workers.runtime.loop import run_loop
from keepline.workers.settings import GatewaySettings, SummarizerSettings
from keepline.workers.summarizer.model import Endpoint, Unavailable
from support.command import keepline
from support.gateway import AnthropicHost
from support.proxies import ANSWER, HttpProxy, NoProxy, Provider, SocksProxy, certify_localhost, listening


async def by_the_gateway(url):
    upstreams = Upstreams(GatewaySettings(upstream=url))
    target = upstreams.target("POST", "/v1/chat/completions", b"", Headers())
    try:
        async with upstreams.ask(target, b"{}") as response:
            return await response.aread() == ANSWER
    finally:
        await upstreams.close()


async def by_the_summarizer(url):
    async with aclosing(Endpoint(SummarizerSettings(url=url))) as endpoint:
        return (await endpoint.ask([])).text == "Hello."


async def by_the_sdk(url):
    async with openai.AsyncOpenAI(base_url=url, api_key="made-up", max_retries=0) as sdk:
        return (await sdk.chat.completions.create(model="m", messages=[])).choices[0].message.content == "Hello."


@pytest.fixture(params=[by_the_gateway, by_the_summarizer, by_the_sdk])
def reaches(request):
    return lambda url: run_loop(lambda: request.param(url))


@pytest.fixture(autouse=True)
def setenv(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_")]:
        monkeypatch.delenv(name)
    return monkeypatch.setenv


@pytest.fixture
def serve():
    with ExitStack() as running:
        yield lambda handler, **options: running.enter_context(listening(handler, **options))


@pytest.fixture
def secure(serve, tmp_path):
    """The URL of a provider with TLS, and its certificate."""
    context, certificate = certify_localhost(tmp_path)
    return f"https://localhost:{serve(Provider, tls=context).port}", certificate


@pytest.mark.parametrize(
    ("variable", "kind", "scheme", "is_used"),
    [
        ("HTTP_PROXY", "http://", "http", True),
        ("http_proxy", "", "http", True),
        ("HTTP_PROXY", "http://", "https", False),
        ("HTTPS_PROXY", "http://", "https", True),
        ("HTTPS_PROXY", "http://", "http", False),
        ("ALL_PROXY", "http://", "https", True),
        ("ALL_PROXY", "socks5://", "http", True),
        ("ALL_PROXY", "socks5://", "https", True),
        ("all_proxy", "socks5h://", "https", True),
    ],
)
def test_a_request_goes_by_the_proxy_for_its_scheme(reaches, serve, secure, setenv, variable, kind, scheme, is_used):
    proxy, (url, certificate) = serve(SocksProxy if "socks" in kind else HttpProxy), secure
    setenv(variable, f"{kind}me:hunter%2F2@127.0.0.1:{proxy.port}")
    setenv("SSL_CERT_FILE", str(certificate))
    assert reaches(url if scheme == "https" else f"http://localhost:{serve(Provider).port}")
    assert proxy.seen == [("localhost", "me:hunter/2")] * is_used


@pytest.mark.parametrize(
    ("variable", "value", "host", "is_exempt"),
    [
        ("NO_PROXY", "fd00::/8", "127.0.0.1", False),
        ("NO_PROXY", "10.0.0.0/8,.internal.test,[::1]:80,10.0.0.0/99", "127.0.0.1", False),
        ("NO_PROXY", "fd00::/8, 127.0.0.0/8", "127.0.0.1", True),
        ("no_proxy", "127.0.0.1", "127.0.0.1", True),
        ("no_proxy", "LOCALHOST", "localhost", True),
        ("NO_PROXY", "*", "localhost", True),
        ("NO_PROXY", "::1", "[::1]", True),
        ("NO_PROXY", "::/64", "[::1]", True),
    ],
)
def test_no_proxy_exempts_names_addresses_and_networks(reaches, serve, setenv, variable, value, host, is_exempt):
    try:
        provider = serve(Provider, host="::1" if host == "[::1]" else "127.0.0.1")
    except OSError:
        pytest.skip("loopback has no IPv6 address here")
    proxy = serve(SocksProxy)
    setenv("ALL_PROXY", f"socks5://127.0.0.1:{proxy.port}")
    setenv(variable, value)
    assert reaches(f"http://{host}:{provider.port}")
    assert proxy.seen == ([] if is_exempt else [(host, "")])


@pytest.mark.parametrize("place", ["SSL_CERT_FILE", "SSL_CERT_DIR", "the system's store"])
def test_a_certificate_is_trusted_once_it_is_in(reaches, secure, setenv, monkeypatch, place):
    url, certificate = secure
    with pytest.raises((Refusal, Unavailable, openai.APIConnectionError)):
        reaches(url)
    if place.startswith("SSL_"):
        setenv(place, str(certificate if place == "SSL_CERT_FILE" else certificate.parent))
    elif sys.platform == "linux":
        paths = ssl.get_default_verify_paths()._replace(openssl_cafile=str(certificate))
        monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    else:
        pytest.skip("the store is not a file here")
    assert reaches(url)


# After a SOCKS5 handshake that failed, httpx2 leaves the socket to the collector.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("ask", [by_the_gateway, by_the_summarizer])
@pytest.mark.parametrize("kind", ["http", "socks5"])
@pytest.mark.parametrize("is_down", [True, False], ids=["down", "no proxy"])
def test_a_proxy_that_fails_is_named_without_its_password(ask, serve, secure, setenv, kind, is_down):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        port = unheard.getsockname()[1] if is_down else serve(NoProxy).port
        setenv("https_proxy", f"{kind}://me:hunter2@127.0.0.1:{port}")
        with pytest.raises((Refusal, Unavailable), match="a proxy is set in https_proxy") as failure:
            run_loop(lambda: ask(secure[0]))
    assert "hunter2" not in str(failure.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ALL_PROXY", "socks4://me:hunter2@127.0.0.1:9"),
        ("https_proxy", "http://me:hunter2/x@127.0.0.1:9"),
        ("NO_PROXY", "xn--"),
        ("SSL_CERT_FILE", "/nonexistent"),
        ("SSL_CERT_FILE", __file__),
    ],
    ids=["scheme", "password", "exempt name", "no file", "no certificate"],
)
def test_a_variable_that_cannot_be_used_is_named_at_the_start(stack, variable, value):
    given = {"HTTP_PROXY": "http://127.0.0.1:9", variable: value}
    said = keepline("gateway", "--listen", "127.0.0.1:0", url=stack.url, status=1, **given).stderr.decode()
    assert (variable in said, "HTTP_PROXY" in said, "hunter2" in said) == (True, False, False)


@pytest.mark.slow
def test_under_run_only_the_gateway_goes_by_the_proxy(stack, serve, tmp_path):
    provider, proxy = serve(Provider), serve(SocksProxy)
    given = {"ALL_PROXY": f"socks5h://127.0.0.1:{proxy.port}", "NO_PROXY": "fd00::/8"}
    given["OPENAI_BASE_URL"] = f"http://127.0.0.1:{provider.port}/v1"
    program = "import openai; openai.OpenAI(api_key='made-up').post('/anything', cast_to=object, body={})"
    keepline("run", "--data", tmp_path / "data", "--", sys.executable, "-c", program, url=stack.url, **given)
    assert (provider.seen, proxy.seen) == (["/v1/anything"], [("127.0.0.1", "")])


def test_messages_without_a_version_are_managed_only_if_they_are_anthropics(start):
    at, versioned = start(), {"anthropic-version": "2023-06-01"}
    request = AnthropicHost("", stream=False).request()
    asked = [("/messages", versioned), ("/messages/count_tokens", versioned), ("/v1/threads/1/messages", {})]
    answers = [at.http.post(path, json=request, headers={"keepline-session": "s", **more}) for path, more in asked]
    assert [answer.headers.get("keepline-handled") for answer in answers] == ["turn", "count", "other"]
    assert [seen.path for seen in at.provider.seen] == [path for path, _ in asked]

import os
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from support.gateway import HOSTS, events_of, gateway
from support.streaming_stand_in import streaming_stand_in


@pytest.fixture(autouse=True)
def no_authorities(monkeypatch):
    """Each new HTTP client reads a whole bundle of certificates, which takes longer than its request on loopback."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", os.devnull)


@pytest.fixture(params=HOSTS, ids=lambda kind: kind.format)
def kind(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["streamed", "whole"])
def stream(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["within", "over"])
def over(request):
    """Whether a host's history is over its budget."""
    return request.param


@pytest.fixture
def start(stack, name):
    """Starts a provider with a script, and a gateway in front of it whose agent is the test's own."""
    with ExitStack() as running:

        def started(script=(), *, reshape=lambda reply: reply, nats=stack.url, **settings):
            provider = running.enter_context(streaming_stand_in(script, reshape=reshape))
            url = running.enter_context(gateway(nats, provider.base_url, **{"agent": name, **settings}))
            http = running.enter_context(httpx.Client(base_url=url, timeout=120))

            def kinds(session):
                return [event.kind for event in events_of(stack.url, name, session)]

            return SimpleNamespace(provider=provider, sent=provider.requests, url=url, http=http, kinds=kinds)

        yield started

"""Errors, broken streams, hosts that leave, and a keepline or a gateway that is gone."""

import json
import socket
from urllib.parse import urlsplit

import httpx
import pytest

from keepline.gateway import downstream
from keepline.ops.stack import claim_port
from support.gateway import BUDGET, AnthropicHost, ChatHost, events_of, gateway_process, old_work
from support.provider_stand_in import Reply
from support.streaming_stand_in import Failure, Staged, streaming_stand_in

pytestmark = pytest.mark.slow

SEARCH, READ = ("keepline_search", {"query": "push"}), ("read", {"path": "a"})
IN_S = {"Keepline-Session": "s"}


def request_of(kind, stream, over=False):
    return kind("", stream=stream, over=over).request() | {"stream": stream}


@pytest.mark.parametrize("status", [400, 429, 529])
def test_a_providers_error_passes_unchanged_and_the_retry_rewinds_nothing(start, kind, stream, status):
    headers = {"retry-after": "7", "x-should-retry": "true", "anthropic-ratelimit-tokens-remaining": "0"}
    at = start([Failure(status, b'{"error":  {"message": "No."}}', headers)])
    refused = at.http.post(kind.path, json=request_of(kind, stream), headers=IN_S)
    assert (refused.status_code, refused.content) == (status, b'{"error":  {"message": "No."}}')
    assert {name: refused.headers[name] for name in headers} == headers
    # Claude Code tries a failed stream again with no `stream` at all.
    again = at.http.post(kind.path, json=kind("", stream=False).request(), headers=IN_S)
    assert "Done." in json.dumps(again.json())
    assert at.kinds("s") == ["tools", "message", "message", "message"]


def test_an_error_in_a_later_round_is_an_event_of_a_stream_or_the_status_of_a_whole_reply(start, kind, stream):
    at = start([Reply("Looking.", [SEARCH]), Failure(529)])
    host = kind(at.url, stream=stream, over=True, Keepline_Session="s")
    answer = host.post()
    assert answer.status_code == (200 if stream else 529)
    assert "Busy." in answer.text.strip().split("\n\n")[-1]
    assert "keepline_search" not in answer.text
    assert host.step() == ("Done.", [])
    assert at.sent[2] | {"stream": None} == at.sent[1] | {"stream": None}


def test_a_stream_that_breaks_ends_as_the_providers_did_and_is_not_stored(start, kind, over):
    at = start([Staged("Half a thought.", stop_after=3, breaks=True)])
    host = kind(at.url, stream=True, over=over, Keepline_Session="s")
    assert host.post().content.split(b"\n\n")[:-1] == at.provider.gave[0].split(b"\n\n")[:3]
    assert at.kinds("s") == ["tools", *["message"] * (1 + len(host.history))]


def test_a_stream_that_breaks_in_a_later_round_ends_in_an_error(start, kind):
    at = start([Reply("Looking.", [SEARCH]), Staged("Half a thought.", stop_after=3, breaks=True)])
    assert "ended before its reply" in kind(at.url, stream=True, over=True).post().text.strip().split("\n\n")[-1]


def test_text_arrives_while_the_provider_is_still_writing_and_silence_is_filled(start, kind, monkeypatch):
    monkeypatch.setattr(downstream, "KEEP_ALIVE_SECONDS", 0.05)
    reply = Staged("AlphaOmega", [SEARCH], stop_after=4)
    at = start([reply], budget=BUDGET)
    with at.http.stream("POST", kind.path, json=request_of(kind, True, over=True)) as answer:
        lines = answer.iter_lines()
        assert any("Alpha" in line for line in lines)
        assert any("keep-alive" in line or "ping" in line for line in lines)
        reply.released.set()
        assert any("Do" in line for line in lines)


@pytest.mark.parametrize(("stream", "stop_after"), [(True, 0), (True, 3), (False, 0)])
def test_a_host_that_leaves_cancels_the_provider(start, stream, stop_after):
    reply = Staged("Never finished.", stop_after=stop_after)
    at, body = start([reply]), json.dumps(request_of(ChatHost, stream))
    with socket.create_connection(("127.0.0.1", urlsplit(at.url).port)) as host:
        head = f"POST {ChatHost.path} HTTP/1.1\r\nHost: localhost\r\nKeepline-Session: s\r\nContent-Length: {len(body)}"
        host.sendall(f"{head}\r\n\r\n{body}".encode())
        assert reply.stopped.wait(100)
    assert reply.abandoned.wait(100)
    assert at.kinds("s") == ["tools", "message", "message"]


def test_a_provider_that_cannot_be_reached_is_named(start):
    port = claim_port()
    answer = start(upstream=f"http://127.0.0.1:{port}").http.post(ChatHost.path, json=request_of(ChatHost, True))
    assert (answer.status_code, f"127.0.0.1:{port} failed" in answer.json()["error"]["message"]) == (502, True)


def test_a_reply_in_another_format_reaches_the_host_as_it_is(start, kind, over):
    at = start(reshape=lambda reply: {"result": "fine"})
    assert kind(at.url, stream=False, over=over).post().json() == {"result": "fine"}


def test_without_keepline_a_request_fails_clearly_or_passes_through(start):
    nowhere, request = f"nats://127.0.0.1:{claim_port()}", request_of(ChatHost, False)
    strict, lenient = start(nats=nowhere), start(nats=nowhere, on_unreachable="pass_through")
    refused = strict.http.post(ChatHost.path, json=request)
    assert (refused.status_code, "cannot connect to NATS" in refused.text, strict.sent) == (503, True, [])
    for _ in range(2):
        assert lenient.http.post(ChatHost.path, json=request).headers["keepline-handled"] == "unreachable"
    assert lenient.sent == [request, request]


def test_a_budget_that_is_too_small_is_the_hosts_error(start):
    answer = start().http.post(ChatHost.path, json=request_of(ChatHost, False), headers={"Keepline-Budget": "5"})
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "keepline_budget_too_small")


def test_killing_the_gateway_in_mid_stream_loses_no_stored_turn(stack, start, name):
    cut = Staged("Never finished.", stop_after=3)
    script = [Reply("Looking.", [SEARCH], thinking="Hm."), Reply("Reading.", [READ], thinking="So."), cut]
    with streaming_stand_in(script) as provider, gateway_process(stack.url, provider.base_url) as process:
        host = AnthropicHost(process.url, stream=True, over=True, Keepline_Agent=name)
        host.step()
        request, headers = host.request() | {"stream": True}, host.options["default_headers"]
        with httpx.stream("POST", process.url + host.path, json=request, headers=headers, timeout=120) as answer:
            assert cut.stopped.wait(100)
            process.kill()
            with pytest.raises(httpx.TransportError):
                answer.read()
        host.url = start(upstream=provider.base_url).url
        assert host.step() == ("Done.", [])
    assert provider.requests[3] == provider.requests[2]
    assert "Looking." in json.dumps(provider.requests[3])
    assert [event.kind for event in events_of(stack.url, name, answer.headers["keepline-session"])] == [
        "tools",
        *["message"] * (7 + len(old_work())),
    ]

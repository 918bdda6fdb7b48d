"""Keys, limits, and what passes to which provider."""

import gzip
import json
import logging

import pytest
import zstandard

from keepline.gateway.app import Gateway
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.workers.settings import GatewaySettings, Settings
from support.gateway import BUDGET, AnthropicHost, ChatHost, ResponsesHost
from support.provider_stand_in import Reply
from support.streaming_stand_in import Staged, streaming_stand_in

CHAT, REQUEST = ChatHost.path, ChatHost("", stream=False).request()
BODY = json.dumps(REQUEST).encode()
ONE, TWO = "first-key-0123456789", "second-key-0123456789"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "example.test"}, 403),
        ({"Host": "127.0.0.1.example.test:80"}, 403),
        ({"Origin": "https://example.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://[::1]:3000"}, 404),
    ],
)
def test_on_loopback_a_foreign_host_or_origin_is_refused(start, headers, status):
    at = start()
    assert at.http.get("/v1/models", headers=headers).status_code == status
    assert len(at.provider.seen) == (status == 404)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"listen": "0.0.0.0:0"}, "needs gateway.keys"),
        ({"keys": ("agent:hunter2",)}, "entry 1 of gateway.keys"),
        ({"keys": (f"a:{ONE}", f"b:{ONE}")}, "another agent's key"),
        ({"upstream": "https://user:hunter2@example.test"}, "without a user"),
        ({"upstream": "example.test"}, "http:// or https://"),
    ],
)
def test_settings_that_are_unsafe_are_refused_without_quoting_a_secret(settings, cause):
    with pytest.raises(KeeplineError, match=cause) as refusal:
        Gateway(Settings(gateway=GatewaySettings(**settings)))
    assert "hunter2" not in str(refusal.value) and ONE not in str(refusal.value)


def test_a_key_reaches_only_its_own_agents_sessions(start, name):
    search = Reply(calls=[("keepline_search", {"query": "marmalade"})])
    at = start([Reply("Noted."), search], keys=(f"{name}-one:{ONE}", f"{name}-two:{TWO}"))
    for headers in ({}, {"Keepline-Key": "wrong"}):
        assert at.http.post(CHAT, json=REQUEST, headers=headers).status_code == 401
        assert at.http.get("/v1/models", headers=headers).status_code == 401
    assert (
        at.http.post(CHAT, json=REQUEST, headers={"Keepline-Key": TWO, "Keepline-Agent": f"{name}-one"}).status_code
        == 403
    )
    first = ChatHost(f"{at.url}/key/{ONE}", stream=False, Keepline_Session="same")
    first.say("The password is marmalade-7.")
    first.step()
    ChatHost(at.url, stream=False, over=True, Keepline_Key=TWO, Keepline_Session="same").step()
    assert ["marmalade-7" in json.dumps(request) for request in at.sent] == [True, False, False]
    assert [seen.path for seen in at.provider.seen] == [CHAT] * 3
    assert not any(name.startswith("keepline") for seen in at.provider.seen for name in seen.headers)


def test_credentials_betas_and_unknown_fields_pass_and_no_credential_is_kept(start, stack, caplog):
    caplog.set_level(logging.DEBUG, "keepline")
    at = start([Reply(calls=[("keepline_search", {"query": "push"})])], budget=BUDGET)
    headers = {"authorization": "Bearer sk-ant-oat-made-up-7", "anthropic-beta": "oauth-2025-04-20,other", "x-odd": "1"}
    fields = {"metadata": {"user_id": "u"}, "not_invented_yet": [1.5, None]}
    request = AnthropicHost("", stream=False, over=True).request() | fields
    assert at.http.post("/v1/messages?beta=true", json=request, headers=headers).status_code == 200
    for seen in at.provider.seen:
        assert (seen.path, headers.items() <= seen.headers.items()) == ("/v1/messages?beta=true", True)
        assert fields.items() <= json.loads(seen.body).items()
    log = b"".join(path.read_bytes() for path in (stack.data / "nats").rglob("*.blk"))
    assert (len(at.provider.seen), b"Never push" in log, b"made-up-7" in log) == (2, True, False)
    assert "made-up-7" not in caplog.text


def test_each_credential_goes_to_its_own_provider(start):
    with streaming_stand_in() as claude, streaming_stand_in() as chatgpt:
        at = start(anthropic_upstream=claude.base_url, chatgpt_upstream=f"{chatgpt.base_url}/backend-api/codex")
        at.http.get("/v1/models", headers={"authorization": "Bearer sk-proj-x"})
        at.http.get("/v1/models?limit=1", headers={"x-api-key": "x"})
        at.http.post(CHAT, json=REQUEST, headers={"authorization": "Bearer sk-ant-x"})
        packed = zstandard.compress(json.dumps(ResponsesHost("", stream=False).request()).encode())
        at.http.post("/v1/responses", content=packed, headers={"ChatGPT-Account-ID": "a", "Content-Encoding": "zstd"})
    paths = [[seen.path for seen in each.seen] for each in (at.provider, claude, chatgpt)]
    assert paths == [["/v1/models"], ["/v1/models?limit=1", CHAT], ["/backend-api/codex/responses"]]
    assert (len(chatgpt.requests), chatgpt.seen[0].body) == (1, packed)


def test_the_path_is_added_to_the_upstream_and_cannot_leave_it(start):
    with streaming_stand_in() as provider:
        at = start(upstream=f"{provider.base_url}/api/v1/")
        assert at.http.post(CHAT, json=REQUEST).status_code == 200
        assert at.http.get("/v1/%2e%2e/admin").status_code == 400
    assert [seen.path for seen in provider.seen] == ["/api/v1/chat/completions"]


@pytest.mark.parametrize(
    ("content", "headers", "status", "cause"),
    [
        (gzip.compress(BODY), {"Content-Encoding": "gzip"}, 200, "Done."),
        (b" " * (2**20 + 1), {}, 413, "the body is over"),
        (gzip.compress(b" " * 2**24), {"Content-Encoding": "gzip"}, 413, "decompressed body is over"),
        (zstandard.compress(b" " * 2**24), {"Content-Encoding": "zstd"}, 413, "decompressed body is over"),
        (BODY, {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (BODY, {"Content-Encoding": "br"}, 415, "not supported"),
        (b"{", {}, 400, "not valid JSON"),
        (b"[" * 100_000, {}, 400, "not valid JSON"),
        (b'{"messages": "hello"}', {}, 400, "must be a list of objects"),
        (BODY, {"Keepline-Budget": "many"}, 400, "whole number"),
        (BODY, {"Keepline-Session": "s" * 600}, 400, "longer than the limit"),
    ],
    ids=range(11),
)
def test_a_bad_request_is_refused_with_its_cause(start, content, headers, status, cause):
    at = start(max_body_mb=1)
    answer = at.http.post(CHAT, content=content, headers=headers)
    assert (answer.status_code, cause in answer.text, len(at.sent)) == (status, True, status == 200)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start_of_body", "repeated", "times", "end", "cause"),
    [
        (b'{"messages": [', b"{},", 40_000_000, b"{}]}", "2,000,000 JSON values"),
        (b'{"messages": [], "other": [', b'"",', 5_000_000, b'""]}', "2,000,000 JSON values"),
        (b'{"messages": [', b'{"role": "user", "content": "a"},', 100_000, b"{}]}", "the limit is 100,000"),
    ],
    ids=["objects", "strings", "messages"],
)
def test_a_small_body_that_would_fill_the_memory_is_refused_unparsed(start, start_of_body, repeated, times, end, cause):
    at, body = start(), gzip.compress(start_of_body + repeated * times + end, 1)
    answer = at.http.post(CHAT, content=body, headers={"Content-Encoding": "gzip"})
    assert (answer.status_code, cause in answer.text, at.provider.seen) == (413, True, [])


def test_commas_and_brackets_in_a_text_are_no_values():
    table = json.dumps({"content": '1,"2",[3],{4}\\\n' * 1_000_000})
    assert not jsontext.has_too_many_values(table)
    assert jsontext.has_too_many_values(f"[{table}{',0' * 2_000_000}]")


def test_past_the_limit_of_open_requests_one_is_refused_at_once(start):
    reply = Staged("Slow.", stop_after=1)
    at = start([reply], max_requests=1)
    with at.http.stream("POST", CHAT, json=REQUEST | {"stream": True}):
        assert at.http.get("/v1/models").status_code == 503


def test_a_websocket_gets_the_status_on_which_codex_falls_back(start):
    assert (
        start().http.get("/v1/responses", headers={"Connection": "Upgrade", "Upgrade": "websocket"}).status_code == 426
    )

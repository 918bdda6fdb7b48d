"""What the gateway says of requests that it did not manage, and of those that it would have changed."""

import json
import logging

import pytest

from keepline.gateway.totals import RequestTotals
from keepline.ops.stack import claim_port
from keepline.workers.runtime.metrics import REGISTRY
from support.checker import count_tokens
from support.dashboard import dashboard
from support.gateway import BUDGET, AnthropicHost, ChatHost, ResponsesHost
from support.operating import eventually
from support.provider_stand_in import Reply
from support.streaming_stand_in import verbatim

TITLE = {"role": "system", "content": "You are a title generator."}


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"keepline_gateway_{name}_total", labels) or 0


@pytest.mark.parametrize(
    ("kind", "path", "fields", "reason"),
    [
        (ResponsesHost, None, {"previous_response_id": "resp_1"}, "provider-has-history"),
        (ResponsesHost, None, {"conversation": "conv_1"}, "provider-has-history"),
        (ChatHost, None, {"functions": [{"name": "read"}]}, "legacy-functions"),
        (ChatHost, None, {"messages": [TITLE, {"role": "user", "content": "Hi"}], "tools": None}, "side-request"),
        (ChatHost, "/v1beta/models/gemini-4-pro:generateContent", {}, "other-api"),
        (AnthropicHost, "/model/anthropic.claude-opus-4-6-v1/invoke", {}, "other-api"),
        (AnthropicHost, "/v1/projects/a/locations/b/publishers/anthropic/models/c:rawPredict", {}, "other-api"),
    ],
)
def test_a_request_that_passes_through_is_named_in_the_header_the_log_and_a_metric(
    start, caplog, over, kind, path, fields, reason
):
    at, before = start(), metric("passed_through", reason=reason)
    host = kind(at.url, stream=False, over=over)
    host.path = path or host.path
    answer = host.post(**fields)
    assert (answer.status_code, answer.headers["keepline-passed-through"]) == (200, reason)
    assert at.provider.seen[0].body == host.body
    assert eventually(lambda: f"({reason}, 1 so far)" in caplog.text)
    assert metric("passed_through", reason=reason) == before + 1


def test_a_request_that_reached_no_model_is_not_counted(start):
    at, before = start(), metric("passed_through", reason="other-api")
    assert [at.http.get("/v1/models").status_code, at.http.post("/api/show", json={}).status_code] == [404, 404]
    assert metric("passed_through", reason="other-api") == before


def test_the_closing_line_counts_each_kind_of_request():
    totals = RequestTotals()
    totals.add_request(9000, is_changed=True), totals.add_round(2000), totals.add_round(2500)
    totals.add_passed("other-api", "/invoke"), totals.add_failed("status 429"), totals.add_failed("status 401")
    assert totals.summary().split(". ") == [
        "4,500 tokens sent for 1 request; the command would have sent 9,000 (50% fewer)",
        "1 request passed through with no budget (1: an API that keepline does not read)",
        "2 requests failed (status 401, status 429)",
    ]


def test_a_stream_that_ends_in_an_error_counts_as_failed(start, monkeypatch, over):
    failed = []
    monkeypatch.setattr(RequestTotals, "add_failed", lambda _, how: failed.append(how))
    begun = {"type": "message_start", "message": {"id": "one", "content": [], "usage": {"input_tokens": 1}}}
    at = start([verbatim([begun, {"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}}])])
    assert AnthropicHost(at.url, stream=True, over=over).post().content == at.provider.gave[0]
    assert eventually(lambda: failed) == ["an error in the reply"]


@pytest.mark.slow
def test_the_dashboard_says_what_the_gateway_sent(start, stack, name, over):
    ChatHost(start().url, stream=False, over=over, Keepline_Session="s").step()
    with dashboard(stack.url) as served:
        page = served.get("session", agent=name, session="s", step=1 + 8 * over).text
    assert (">same content<" if over else ">as it came<") in page


def test_shadow_mode_changes_no_byte_and_reports_what_would_have_been_sent(start, kind, stream, over, caplog):
    caplog.set_level(logging.INFO, "keepline")
    shadow, live = start([Reply("Reading.", [("read", {"path": "a"})])], shadow=True), start()
    before = {whose: metric("tokens", request=whose) for whose in ("host", "keepline")}
    host = kind(shadow.url, stream=stream, over=over, Keepline_Session="s")
    answer = host.post()
    assert (shadow.provider.seen[0].body, answer.content) == (host.body, shadow.provider.gave[0])
    theirs, ours = (int(answer.headers[name]) for name in ("keepline-tokens", "keepline-shadow-tokens"))
    assert [metric("tokens", request=whose) - count for whose, count in before.items()] == [theirs, ours]
    assert (ours <= BUDGET < theirs if over else ours == theirs) and over == ("would have sent" in caplog.text)
    assert theirs >= count_tokens(kind.format, json.loads(host.body))
    assert int(kind(live.url, stream=stream, over=over).post().headers["keepline-tokens"]) == ours


@pytest.mark.parametrize("trouble", ["too small a budget", "no keepline", "a bad header", "no JSON"])
def test_in_shadow_mode_no_trouble_of_keeplines_reaches_the_host(start, stack, trouble):
    at = start(shadow=True, nats=f"nats://127.0.0.1:{claim_port()}" if trouble == "no keepline" else stack.url)
    body = b"{" if trouble == "no JSON" else json.dumps(ChatHost("", stream=False).request()).encode()
    headers = {"Keepline-Budget": {"too small a budget": "5", "a bad header": "many"}.get(trouble, "9000")}
    answer = at.http.post(ChatHost.path, content=body, headers=headers | {"Content-Type": "application/json"})
    assert ([seen.body for seen in at.provider.seen], answer.content) == ([body], at.provider.gave[0])
    assert answer.headers["keepline-passed-through"] == ("unreachable" if trouble == "no keepline" else "would-refuse")

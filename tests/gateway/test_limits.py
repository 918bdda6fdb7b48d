"""The limits of a key. The clock moves only when a test, an SDK or the gateway waits."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import anthropic
import anyio
import openai
import pytest
from starlette.datastructures import Headers

from keepline.gateway import limits, metrics
from keepline.gateway.access import Guard
from keepline.gateway.app import Gateway
from keepline.gateway.usage import Reported
from keepline.ops.stack import claim_port
from keepline.schemas.errors import KeeplineError
from keepline.workers.settings import KeyLimits, load_settings
from support.checker import count_tokens
from support.gateway import BUDGET, AnthropicHost, ChatHost, ResponsesHost, old_work
from support.provider_stand_in import Reply
from support.streaming_stand_in import Failure, Staged, verbatim

ONE, TWO, THREE = (f"{word}-key-0123456789" for word in ("first", "second", "third"))
SEARCH = Reply(calls=[("keepline_search", {"query": "old3x7"})])
PLENTY = 1_000_000


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, now=lambda: clock.seconds)

    def wait(seconds):
        clock.seconds += seconds

    async def sleep(seconds):
        wait(seconds)
        await anyio.sleep(0)

    clock.wait, clock.sleep = wait, sleep
    monkeypatch.setattr(limits, "Clock", lambda: clock)
    for sdk in (openai, anthropic):
        monkeypatch.setattr(sdk._base_client, "time", SimpleNamespace(**vars(time) | {"sleep": wait}))
    return clock


@pytest.fixture
def limited(start, name):
    """A gateway whose agent has the keys ONE and TWO. Its URL and its client use the first."""

    def started(script=(), *, settings=None, **own):
        keys = (f"{name}:{ONE}", f"{name}:{TWO}")
        at = start(script, keys=keys, limits={name: KeyLimits(**own)}, **settings or {})
        at.other, at.url, at.http.headers["Keepline-Key"] = f"{at.url}/key/{TWO}", f"{at.url}/key/{ONE}", ONE
        return at

    return started


def used(at, limit=PLENTY):
    """The tokens that the key has used, from the refusal of a request that can never fit."""
    refusal = at.http.post("/upload", content=bytes(4 * limit + 4))
    return limit - int(refusal.headers["x-ratelimit-remaining-tokens"])


def billed(at, kind):
    return sum(count_tokens(kind.format, request) + 1 for request in at.sent)


def is_for_good(response):
    return (response.status_code, response.headers.get("x-should-retry")) == (429, "false")


def test_each_key_gets_the_most_particular_of_each_limit(tmp_path):
    (config := tmp_path / "keepline.toml").write_text(
        '[gateway.limits."a:night"]\nrequests_per_minute = 1\n'
        "[gateway.limits.a]\nrequests_per_minute = 2\nmax_budget = 20\n"
        '[gateway.limits."*"]\nrequests_per_minute = 3\n'
    )
    keys = {"KEEPLINE_GATEWAY_KEYS": f"a:night={ONE},a:{TWO},b:c:{THREE}"}

    def limits_of(settings):
        admitted = (Guard(settings.gateway, {}).admit(f"/key/{key}", Headers()) for key in (ONE, TWO, THREE))
        return [(one.agent, (own := one.quota) and (own.requests.limit, own.max_budget)) for one in admitted]

    assert limits_of(load_settings(config, keys)) == [("a", (1, 20)), ("a", (2, 20)), ("b:c", (3, None))]
    variable = {"KEEPLINE_GATEWAY_LIMITS": '{"a:night": {"requests_per_minute": 5}}'}
    assert limits_of(load_settings(config, keys | variable)) == [("a", (5, None)), ("a", None), ("b:c", None)]


@pytest.mark.parametrize(
    ("keys", "table", "cause"),
    [
        (f"a:night={ONE}", {"a:day": {}}, r"entry 1 of gateway.limits matches no key.*\*, a, a:night"),
        (f"a:{ONE}", {"a": {}, ONE: {"max_budget": 1}}, "entry 2 of gateway.limits matches no key"),
        ("", {"*": {}}, "there are none"),
        (f"a:{ONE}", {ONE: {"tokens_per_minute": 0}}, "gateway.limits.*>= 1"),
        (f"a:{ONE}", {"a": {"tokens_a_minute": 1}}, "unknown field `tokens_a_minute`"),
        (f"a:day={ONE},a:night={ONE}", {}, "a second name"),
    ],
)
def test_bad_limits_stop_the_start_and_quote_no_key(keys, table, cause):
    variables = {"KEEPLINE_GATEWAY_KEYS": keys, "KEEPLINE_GATEWAY_LIMITS": json.dumps(table)}
    with pytest.raises(KeeplineError, match=cause) as refusal:
        Gateway(load_settings(None, variables))
    assert ONE not in str(refusal.value)


def test_past_its_requests_a_key_gets_the_providers_own_error_and_nothing_is_stored(limited, kind, stream, name):
    at = limited(requests_per_minute=2, tokens_per_minute=PLENTY)
    at.http.get("/v1/models")
    kind(at.url, stream=stream).step()
    sdk = anthropic if kind is AnthropicHost else openai
    with pytest.raises(sdk.RateLimitError, match="2 requests a minute") as refusal:
        kind(at.url, stream=stream, Keepline_Session="refused").step()
    headers, body = refusal.value.response.headers, refusal.value.response.json()
    assert headers["retry-after"] == "30"
    if kind is AnthropicHost:
        assert anthropic.types.ErrorResponse.model_validate(body).error.type == "rate_limit_error"
        assert [headers[f"anthropic-ratelimit-requests-{word}"] for word in ("limit", "remaining")] == ["2", "0"]
        assert headers["anthropic-ratelimit-tokens-limit"] == str(PLENTY)
        assert datetime.fromisoformat(headers["anthropic-ratelimit-requests-reset"]).tzinfo == UTC
    else:
        assert (refusal.value.type, refusal.value.code, [*body]) == ("requests", "rate_limit_exceeded", ["error"])
        words = ("limit", "remaining", "reset")
        assert [headers[f"x-ratelimit-{word}-requests"] for word in words] == ["2", "0", "1m0s"]
    assert (len(at.provider.seen), at.kinds("refused")) == (2, [])
    assert metrics.LIMITED.labels(name, "requests")._value.get() == 1
    kind(at.other, stream=stream).step()


@pytest.mark.parametrize("limit", [{"requests_per_minute": 1}, {"tokens_per_minute": BUDGET + 500}])
def test_an_sdk_waits_as_long_as_it_is_told_and_its_one_retry_passes(limited, kind, clock, limit):
    at = limited(**limit)
    kind(at.url, stream=False, over=True).step()
    host = kind(at.url, stream=False, over=True, Keepline_Session="second")
    told = int(host.post().headers["retry-after"])
    assert at.kinds("second") == []
    host.options["max_retries"] = 1
    host.step()
    assert (len(at.sent), clock.seconds) == (2, pytest.approx(told, abs=2))


def test_a_request_that_can_never_fit_says_so_and_is_not_retried(limited, kind, clock):
    at = limited(tokens_per_minute=1500, requests_per_minute=1)
    host = kind(at.url, stream=True, over=True, Keepline_Session="large")
    host.options["max_retries"] = 3
    with pytest.raises((openai.RateLimitError, anthropic.RateLimitError), match="Waiting will not help") as refusal:
        host.step()
    assert "retry-after" not in refusal.value.response.headers
    assert (clock.seconds, at.provider.seen, at.kinds("large")) == (0, [], [])
    # The refusal cost nothing.
    kind(at.url, stream=True).step()


def test_every_round_is_charged_what_the_provider_reports(limited, kind, stream):
    at = limited([SEARCH], tokens_per_minute=PLENTY, requests_per_minute=10)
    kind(at.url, stream=stream, over=True).step()
    assert (len(at.sent), used(at)) == (2, billed(at, kind))
    refusal = at.http.post("/upload", content=bytes(5 * PLENTY))
    assert refusal.headers["x-ratelimit-remaining-requests"] == "8"


def test_a_request_that_passes_through_is_charged_too(limited, kind, stream):
    at = limited(tokens_per_minute=PLENTY)
    marked = {"x-codex-turn-metadata": '{"request_kind": "prewarm"}'}
    assert kind(at.url, stream=stream, **marked).post().headers["keepline-passed-through"] == "side-request"
    assert used(at) == billed(at, kind)


def test_without_a_usage_what_was_sent_and_the_size_of_the_reply_are_charged(limited, stream):
    settings = {"reshape": lambda reply: reply | {"usage": None}}
    at = limited([Reply("word" * 500)], settings=settings, tokens_per_minute=PLENTY)
    sent = int(ChatHost(at.url, stream=stream).post().headers["keepline-tokens"])
    assert used(at) == sent + 500


def test_counts_and_failures_cost_no_tokens(limited):
    at = limited([Failure(529)], tokens_per_minute=PLENTY)
    host = AnthropicHost(at.url, stream=False)
    assert host.post().status_code == 529
    assert AnthropicHost(at.url, stream=False, Keepline_Budget="5").post().status_code == 400
    assert at.http.post("/v1/messages/count_tokens", json=host.request()).status_code == 200
    assert used(at) == 0


def test_a_provider_that_is_down_or_only_reports_an_error_costs_no_tokens(limited):
    down = limited(tokens_per_minute=PLENTY, settings={"upstream": f"http://127.0.0.1:{claim_port()}"})
    assert ChatHost(down.url, stream=False).post().status_code == 502
    busy = limited([verbatim([{"type": "error", "error": {"message": "Busy."}}])], tokens_per_minute=PLENTY)
    assert "Busy." in AnthropicHost(busy.url, stream=True).post().text
    assert used(down) == used(busy) == 0


def test_a_reply_in_the_background_or_in_another_apis_format_is_charged(limited):
    queued = verbatim({"id": "resp_1", "background": True, "status": "queued", "output": []})
    at = limited([queued], tokens_per_minute=PLENTY, max_budget=PLENTY)
    assert ResponsesHost(at.url, stream=False).post(background=True, max_output_tokens=50_000).status_code == 200
    assert 50_000 < used(at) < 51_000

    other = Reported()
    reply = json.dumps({"candidates": [{"content": {"parts": [{"text": "word" * 5000}]}}]}).encode()
    other.take_body(reply, {"content-type": "application/json"}, PLENTY)
    assert 5000 < other.tokens(sent=0) < 5100


def test_history_that_the_provider_holds_passes_the_largest_budget_at_no_path(limited):
    at = limited(max_budget=BUDGET)
    assert is_for_good(at.http.post("/v1/responses/compact", json={"previous_response_id": "resp_1"}))


def test_requests_side_by_side_cannot_count_on_the_same_tokens(limited):
    held = Staged("Done.")
    at = limited(lambda _: held, tokens_per_minute=2500)
    with ThreadPoolExecutor(8) as pool:
        try:
            posts = [pool.submit(ChatHost(at.url, stream=False).post, max_tokens=1000) for _ in range(8)]
            deadline = time.monotonic() + 60
            while len(at.sent) + sum(post.done() for post in posts) < 8 and time.monotonic() < deadline:
                time.sleep(0.01)
        finally:
            held.released.set()
    assert sorted(post.result().status_code for post in posts) == [200] * 3 + [429] * 5
    assert used(at, 2500) == billed(at, ChatHost)


def test_a_host_that_leaves_pays_for_its_input_and_holds_nothing(limited):
    held = Staged("Done.", stop_after=1)
    at = limited([held], tokens_per_minute=PLENTY)
    request = ChatHost("", stream=True).request() | {"stream": True}
    with at.http.stream("POST", ChatHost.path, json=request) as response:
        sent = int(response.headers["keepline-tokens"])
    assert held.abandoned.wait(60)
    assert used(at) == sent


@pytest.mark.parametrize("limit", [{"requests_per_minute": 1}, {"tokens_per_minute": BUDGET}])
def test_a_hidden_round_waits_for_the_limit(limited, clock, limit):
    times = []

    def script(_):
        times.append(clock.seconds)
        return SEARCH if len(times) == 1 else Reply("Found.")

    at = limited(script, **limit)
    assert ChatHost(at.url, stream=True, over=True).step() == ("Found.", [])
    assert times[0] == 0 and 5 < times[1] <= 61


def test_limits_hold_in_shadow_mode(limited):
    at = limited(settings={"shadow": True}, tokens_per_minute=BUDGET + 500)
    assert is_for_good(ChatHost(at.url, stream=False, over=True, Keepline_Session="large").post())
    assert (at.provider.seen, at.kinds("large")) == ([], [])


@pytest.mark.parametrize("source", ["header", "setting", "default"])
def test_the_largest_budget_caps_every_other_in_every_round(limited, kind, source):
    at = limited([SEARCH], settings={"budget": 100_000} if source == "setting" else {}, max_budget=BUDGET)
    host = kind(at.url, stream=False, **{"Keepline_Budget": "100000"} if source == "header" else {})
    host.history += old_work()
    headers = host.post().headers
    assert (headers["keepline-sent"], headers["keepline-max-budget"]) == ("prompt", str(BUDGET))
    assert [count_tokens(kind.format, request) <= BUDGET for request in at.sent] == [True, True]


def test_a_smaller_budget_stands(limited):
    host = ChatHost(limited(max_budget=100_000).url, stream=False, over=True)
    assert int(host.post().headers["keepline-tokens"]) <= BUDGET


@pytest.mark.parametrize("marked", ["compaction", "auxiliary"])
def test_what_a_side_request_adds_is_within_the_largest_budget_too(limited, marked):
    def sent_under(max_budget):
        host = ChatHost(limited(max_budget=max_budget).url, stream=False, over=True, Keepline_Session=str(max_budget))
        host.step()
        host.say("word " * 2500)
        host.options["default_headers"]["x-claude-code-request-class"] = marked
        return int(host.post().headers["keepline-tokens"])

    assert sent_under(BUDGET) <= BUDGET < sent_under(2 * BUDGET)


def test_what_no_prompt_can_hold_does_not_pass_the_largest_budget(limited):
    at, system = limited(max_budget=BUDGET), "word " * BUDGET
    assert is_for_good(AnthropicHost(at.url, stream=False).post(system=system))
    assert AnthropicHost(at.url, stream=False, Keepline_Budget="100000").post(system=system).status_code == 400
    paused = AnthropicHost(at.url, stream=False)
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": system}}
    paused.history.append({"role": "assistant", "content": [search]})
    assert is_for_good(paused.post())
    assert at.provider.seen == []


def test_no_request_that_passes_through_is_over_the_largest_budget(limited):
    at, long = limited(max_budget=BUDGET), old_work()
    host, side = ChatHost(at.url, stream=False), {"x-codex-turn-metadata": '{"request_kind": "prewarm"}'}
    refused = [
        ChatHost(at.url, stream=False, over=True, **side).post(),
        host.post(functions=[{"name": "read", "description": json.dumps(long)}]),
        at.http.post("/v1beta/models/m:generateContent", json={"contents": long}),
        at.http.put("/v1/other", json={"contents": long}),
        ResponsesHost(at.url, stream=False).post(previous_response_id="resp_1"),
    ]
    assert all(is_for_good(one) and "largest budget is 4,000" in one.text for one in refused)
    assert at.provider.seen == []
    assert ChatHost(at.url, stream=False, **side).post().status_code == 200


def test_in_shadow_mode_a_request_over_the_largest_budget_is_refused(limited):
    at = limited(settings={"shadow": True}, max_budget=BUDGET)
    assert is_for_good(ChatHost(at.url, stream=False, over=True).post()) and not at.provider.seen


@pytest.mark.slow
def test_while_keepline_is_down_only_what_is_within_the_largest_budget_passes(limited):
    down = {"nats": f"nats://127.0.0.1:{claim_port()}", "on_unreachable": "pass_through", "timeout_seconds": 0.2}
    at = limited(settings=down, max_budget=BUDGET)
    assert ChatHost(at.url, stream=False, over=True).post().status_code == 503
    assert ChatHost(at.url, stream=False).post().headers["keepline-passed-through"] == "unreachable"
    assert len(at.sent) == 1


def test_a_provider_that_counts_more_than_the_largest_budget_is_reported(limited, caplog, name):
    settings = {"reshape": lambda reply: reply | {"usage": {"prompt_tokens": 9000, "completion_tokens": 1}}}
    ChatHost(limited(settings=settings, max_budget=BUDGET).url, stream=False).post()
    assert f"9000 tokens of input under the key {name}" in caplog.text

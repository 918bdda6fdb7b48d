"""A prompt that the provider refuses for something that keepline can change."""

import json

import pytest

from keepline.gateway.refusals import smaller_budget
from support.checker import count_tokens
from support.gateway import RULE, AnthropicHost, ChatHost, ResponsesHost, old_work
from support.provider_stand_in import Reply
from support.streaming_stand_in import Failure, verbatim

WINDOW = 3000


def error(message, status=400):
    return Failure(status, json.dumps({"type": "error", "error": {"message": message}}).encode())


def with_a_small_window(kind):
    def model(request):
        tokens = count_tokens(kind.format, request)
        return error(f"prompt is too long: {tokens} tokens > {WINDOW} maximum") if tokens > WINDOW else Reply("Done.")

    return model


def test_a_prompt_that_is_too_long_is_tried_smaller_and_the_session_remembers(start, kind, stream):
    at = start(with_a_small_window(kind))
    host = kind(at.url, stream=stream, over=True, Keepline_Budget="16000")
    host.history += old_work() * 3
    assert host.step() == ("Done.", [])
    host.say("Go on.")
    assert host.step() == ("Done.", [])
    assert [count_tokens(kind.format, request) > WINDOW for request in at.sent] == [True, False, False]
    assert all(RULE in json.dumps(request) for request in at.sent)


def test_the_second_refusal_reaches_the_host(start, kind, stream):
    at = start(lambda request: error("Your input exceeds the context window of this model."))
    answer = kind(at.url, stream=stream, over=True).post()
    assert (answer.status_code, answer.content, len(at.sent)) == (400, at.provider.gave[1], 2)


def test_a_refusal_of_the_hosts_own_request_is_the_hosts_to_act_on(start, kind):
    at = start(with_a_small_window(kind))
    host = kind(at.url, stream=False)
    host.history += old_work()
    assert (host.post().status_code, [seen.body for seen in at.provider.seen]) == (400, [host.body])


def test_a_refusal_inside_a_stream_is_tried_again_too(start):
    response = {"id": "refused", "object": "response", "output": []}
    failed = response | {"status": "failed", "error": {"code": "context_length_exceeded", "message": "Too much."}}
    events = [{"type": "response.created", "response": response}, {"type": "response.failed", "response": failed}]
    at = start([verbatim(events)])
    assert ResponsesHost(at.url, stream=True, over=True).post().content == at.provider.gave[1]


def test_a_model_that_takes_no_tools_is_asked_again_without_keeplines(start, stream):
    at = start(lambda request: error("made-up does not support tools") if request.get("tools") else Reply("Done."))
    host = ChatHost(at.url, stream=stream, over=True)
    for _ in range(2):
        assert host.step(model="made-up", tools=None) == ("Done.", [])
        host.say("Go on.")
    assert [bool(request.get("tools")) for request in at.sent] == [True, False, False]


def test_a_passing_failure_of_a_proxy_teaches_nothing(start):
    at = start([Failure(504, b"FUNCTION_INVOCATION_TIMEOUT")])
    host = ChatHost(at.url, stream=False, over=True)
    assert [host.post(tools=None).status_code for _ in range(2)] == [504, 200]
    assert at.sent[1]["tools"] == at.sent[0]["tools"]


def test_thinking_that_was_signed_under_keeplines_prompt_does_not_break_a_fork_that_fits(start, stream):
    at = start([Reply("One.", thinking="Hm."), Reply(calls=[("keepline_search", {"query": "push"})])])
    origin = AnthropicHost(at.url, stream=stream, over=True, Keepline_Session="origin")
    origin.step()
    fork = AnthropicHost(at.url, stream=stream, Keepline_Session="fork")
    fork.history = origin.history
    for _ in range(2):
        fork.say("Go on.")
        assert fork.step() == ("Done.", [])
    assert (len(at.provider.refusals), len(at.sent)) == (1, 4)


@pytest.mark.parametrize(
    ("status", "message", "budget"),
    [
        (400, "prompt is too long: 90211 tokens > 60000 maximum", 40_000),
        (400, "This model's maximum context length is 30,000 tokens. However, you requested 90000 tokens.", 20_000),
        (400, "Your input exceeds the context window of this model.", 45_000),
        (413, "<html>Request Entity Too Large</html>", 45_000),
        (429, "Request too large for gpt-4o on tokens per min: Limit 30000, Requested 90000.", None),
        (400, "temperature must be at most 1", None),
    ],
)
def test_the_smaller_budget_follows_from_the_limit_that_the_provider_names(status, message, budget):
    assert smaller_budget(status, message, 90_000) == budget

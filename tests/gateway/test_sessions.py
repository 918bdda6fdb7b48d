"""Which session a request belongs to, and the requests that are no turn of it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from keepline.gateway.hosts import caller_of
from support.checker import count_tokens
from support.gateway import RULE, AnthropicHost, ChatHost, ResponsesHost
from support.provider_stand_in import Reply
from support.streaming_stand_in import Failure

READ = ("read", {"path": "a"})


def long_text(arguments):
    return " ".join(f"word{n}" for n in range(900))


def after_many_steps(start, kind, script=(), **headers):
    at = start([*[Reply("Reading.", [READ])] * 5, *script], budget=5000)
    host = kind(at.url, stream=False, tool=long_text, **headers)
    for _ in range(5):
        host.step()
    assert count_tokens(kind.format, host.request()) > 5000
    return at, host


@pytest.mark.parametrize(
    ("headers", "session", "parent"),
    [
        ({"thread-id": "t", "session-id": "shared"}, "t", ""),
        ({"thread-id": "t2", "session-id": "shared", "x-codex-parent-thread-id": "t"}, "t2", "t"),
        ({"x-session-id": "c", "x-parent-session-id": "p", "keepline-session": "mine"}, "mine/c", "mine"),
        ({"x-session-id": "p", "keepline-session": "mine"}, "mine", ""),
        ({"x-claude-code-session-id": "s"}, "s", ""),
        ({"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"}, "s/a", "s"),
        (
            {"x-claude-code-session-id": "s", "x-claude-code-agent-id": "b", "x-claude-code-parent-agent-id": "a"},
            "s/b",
            "s/a",
        ),
        ({"keepline-session": "caf%C3%A9"}, "café", ""),
        ({}, "", ""),
    ],
)
def test_headers_name_a_session_and_each_subagent_has_its_own(headers, session, parent):
    assert caller_of(headers)[1:3] == (session, parent)


def test_a_subagents_session_records_its_parent_once(start):
    at = start([Reply(calls=[READ])])
    child = ChatHost(at.url, stream=False, x_session_id="child", x_parent_session_id="parent")
    child.step(), child.step()
    assert at.kinds("child") == ["task", "tools", *["message"] * 5]


@pytest.mark.parametrize("calls", [[READ], []], ids=["agents", "chats"])
def test_conversations_that_begin_alike_stay_apart_across_two_gateways(start, kind, calls):
    first = start(lambda request: Reply("Same words.", calls))
    # Anthropic joins messages of one role by itself.
    first.provider.overlooks = "same role"
    gateways, sessions = [first, start(upstream=first.provider.base_url)], {"red": set(), "blue": set()}
    hosts = {colour: kind("", stream=False) for colour in sessions}
    for step in range(4):
        for colour, host in hosts.items():
            answer = gateways[step % 2].http.post(kind.path, json=host.request())
            reply = answer.json()
            host.history += reply.get("output") or [
                reply["choices"][0]["message"]
                if "choices" in reply
                else {"role": "assistant", "content": reply["content"]}
            ]
            ids = [word for word in json.dumps(host.history[-1]).split('"') if word.startswith(("call_0", "toolu_0"))]
            host.history += host.results([(ids[0], "text")]) if calls else []
            host.say(f"I like {colour}.")
            if step:
                sessions[colour].add(answer.headers["keepline-session"])
    (red,), (blue,) = sessions.values()
    assert red != blue
    assert "rewind" not in first.kinds(red) + first.kinds(blue)


def test_requests_at_once_in_one_session_each_get_their_own_prompt(start):
    at = start(lambda request: Reply(request["messages"][-1]["content"]))

    def ask(number):
        host = ChatHost(at.url, stream=True, Keepline_Session="s")
        host.say(f"question {number}")
        return host.step()[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == [f"question {number}" for number in range(4)]
    assert [len(request["messages"]) for request in at.sent] == [3] * 4


@pytest.mark.parametrize(
    ("headers", "fields"),
    [
        ({"x-opencode-session-id": "s"}, {"instructions": "Name this chat."}),
        ({"session-id": "s"}, {"instructions": "You are a context summarization assistant."}),
        ({"thread-id": "s", "x-codex-turn-metadata": '{"request_kind": "prewarm"}'}, {}),
        ({"keepline-session": "s"}, {"previous_response_id": "resp_1"}),
    ],
)
def test_a_separate_request_passes_byte_for_byte_and_touches_no_session(start, headers, fields):
    at, body = start(), json.dumps({"model": "gpt-5", "input": [{"role": "user", "content": "Hi"}], **fields}, indent=3)
    answer = at.http.post("/v1/responses", content=body, headers=headers)
    assert (answer.headers["keepline-handled"], at.provider.seen[0].body, at.kinds("s")) == (
        "separate",
        body.encode(),
        [],
    )


def test_a_question_about_the_history_gets_the_prompt_and_is_not_stored(start):
    at, host = after_many_steps(
        start, AnthropicHost, [Reply("Done."), Reply("Run the tests.")], x_claude_code_session_id="s"
    )
    host.step()
    before = at.kinds("s")
    host.say("[SUGGESTION MODE: what next?]")
    assert host.step() == ("Run the tests.", [])
    assert "SUGGESTION" in json.dumps(at.sent[-1]["messages"][-1])
    assert (count_tokens("anthropic", at.sent[-1]) <= 5000, at.kinds("s")) == (True, before)


def test_when_a_host_compacts_the_originals_stay_within_reach(start):
    script = [Reply("Files were read."), Reply(calls=[("keepline_search", {"query": "word777"})])]
    at, host = after_many_steps(start, ResponsesHost, script, thread_id="s")
    host.say("You are performing a CONTEXT CHECKPOINT COMPACTION. Summarise.")
    summary, _ = host.step()
    assert count_tokens(host.format, at.sent[-1]) <= 5000
    host.history = [{"role": "user", "content": f"Another language model started to solve this problem. {summary}"}]
    host.step()
    last = at.sent[-1]["input"]
    assert (RULE in json.dumps(last), "word777" in last[-1]["output"], "CHECKPOINT" in json.dumps(last)) == (
        True,
        True,
        False,
    )
    assert "rewind" not in at.kinds("s")


def test_a_second_compaction_of_opencode_is_not_taken_for_the_first(start):
    at = start()
    host = ChatHost(at.url, stream=False, x_opencode_session_id="s")
    for number in range(3):
        host.say(f"Remember word{number}.")
        host.step()
        host.history = [{"role": "user", "content": "What did we do so far?"}]
        host.history.append({"role": "assistant", "content": f"Summary {number}."})
    assert all(f"word{number}" in json.dumps(at.sent[-1]) for number in range(3))
    assert "rewind" not in at.kinds("s")


def test_count_tokens_counts_the_prompt_and_stores_nothing(start):
    at, host = after_many_steps(start, AnthropicHost, Keepline_Session="s")
    before, request = at.kinds("s"), host.request()
    del request["max_tokens"]
    single = request | {"messages": [{"role": "user", "content": "One file."}]}
    with host.sdk() as sdk:
        assert 500 < sdk.messages.count_tokens(**request).input_tokens <= 5000
        assert sdk.messages.count_tokens(**single).input_tokens == count_tokens("anthropic", single)
    assert at.kinds("s") == before


def test_a_prefill_stays_last(start, over):
    at, begun = start(), {"role": "assistant", "content": "{"}
    host = AnthropicHost(at.url, stream=False, over=over)
    host.history.append(begun)
    host.post()
    assert json.loads(at.provider.seen[0].body)["messages"][-1] == begun


@pytest.mark.parametrize("words", ["Done.", "Something else."])
def test_a_fork_is_not_sent_its_thinking_on_the_strength_of_another_replys_prompt(start, words):
    """Both forks answer one history under one name: the first as it came, and the second under a prompt."""
    is_alike = words == "Done."
    running = start([Reply(words, thinking="Hm."), Reply("Done.", thinking="Hm."), *[Failure(429)] * (not is_alike)])
    first, second, retry = (AnthropicHost(running.url, stream=False, over=True, Keepline_Session="one") for _ in "123")
    first.step(extra_headers={"Keepline-Budget": "100000", "Keepline-Session": "elsewhere"})
    second.step()
    if not is_alike:
        # It takes the second reply off the branch, so that the first is then stored in its place.
        assert retry.post().status_code == 429
    first.say("Go on.")
    assert first.post().status_code == 200
    assert running.provider.refusals == []

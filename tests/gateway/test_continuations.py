"""Requests that go on from an earlier one: side requests, paused replies, and replies that the provider keeps."""

import json

import pytest

from support.checker import count_tokens
from support.gateway import BUDGET, AnthropicHost, ResponsesHost
from support.provider_stand_in import Reply
from support.streaming_stand_in import verbatim

SEARCH, READ = ("keepline_search", {"query": "push"}), ("read", {"path": "a"})


def begins_as(later, earlier):
    """Whether the later request reads all that the earlier one wrote to the provider's cache."""
    key = "messages" if "messages" in earlier else "input"
    is_opening_same = all(later.get(name) == earlier.get(name) for name in ("tools", "system", "instructions"))
    return is_opening_same and later[key][: len(earlier[key])] == earlier[key]


@pytest.mark.parametrize(
    ("text", "handled"),
    [("[SUGGESTION MODE: what next?]", "question"), ("You are performing a CONTEXT CHECKPOINT COMPACTION", "extended")],
)
def test_a_side_request_begins_as_the_turn_before_it(start, kind, over, text, handled):
    at = start()
    host = kind(at.url, stream=False, over=over, Keepline_Session="s")
    host.step()
    stored = at.kinds("s")
    host.say(text)
    assert host.post().headers["keepline-handled"] == handled
    assert (begins_as(at.sent[1], at.sent[0]), text in json.dumps(at.sent[1]), at.kinds("s")) == (True, True, stored)
    assert (at.provider.seen[1].body == host.body) != over


def test_a_side_requests_call_to_keepline_is_answered_and_not_stored(start, kind, stream):
    at = start([Reply("Done."), Reply(calls=[SEARCH]), Reply("Run the tests.")])
    host = kind(at.url, stream=stream, over=True, Keepline_Session="s")
    host.step()
    stored = at.kinds("s")
    host.say("[SUGGESTION MODE: what next?]")
    assert (host.step(), at.kinds("s")) == (("Run the tests.", []), stored)
    assert (begins_as(at.sent[2], at.sent[1]), json.dumps(at.sent[2]).count("Never push")) == (True, 2)


@pytest.mark.parametrize("tipped_by", ["the reply", "the question"])
def test_so_does_one_that_passes_the_budget_which_the_turn_kept(start, kind, over, tipped_by):
    long = " ".join(f"word{n}" for n in range(1100))
    at = start([Reply(long if tipped_by == "the reply" else "Done.")], budget=BUDGET)
    host = kind(at.url, stream=False, over=over, Keepline_Session="s")
    host.history[0] = {"role": "user", "content": "word " * 2000}
    host.step()
    host.say(f"[SUGGESTION MODE: {long * (tipped_by == 'the question')}]")
    assert BUDGET * (not over) < int(host.post().headers["keepline-tokens"]) <= 2 * BUDGET
    assert begins_as(at.sent[1], at.sent[0])


def test_a_reply_that_is_longer_than_the_budget_can_be_continued(start, over):
    at = start([Reply("word " * 3050)], budget=BUDGET)
    at.provider.overlooks = "the last message is an assistant message"
    host = AnthropicHost(at.url, stream=False, over=over, Keepline_Session="s")
    host.step(model="claude-sonnet-4-5"), host.step(model="claude-sonnet-4-5")
    assert (begins_as(at.sent[1], at.sent[0]), at.sent[1]["messages"][-1]) == (True, host.history[-2])


def test_a_recall_in_a_reviews_second_step_comes_after_the_hosts_result(start, kind):
    at = start([Reply("Done."), Reply(calls=[READ]), Reply(calls=[SEARCH]), Reply("Saved.")])
    host = kind(at.url, stream=False, over=True, Keepline_Session="s")
    host.step()
    host.say("Review the conversation above and consider saving to memory.")
    assert [host.step(), host.step()] == [("", ["read"]), ("Saved.", [])]
    assert begins_as(at.sent[3], at.sent[2])


def test_turns_after_a_person_has_asked_for_a_review_are_stored(start):
    host = AnthropicHost(start().url, stream=False, Keepline_Session="s")
    for text in ("Review the conversation above and update two things: the README and the log.", "Now the build."):
        host.step()
        host.say(text)
    assert host.post().headers["keepline-handled"] == "turn"


def test_a_continuation_lacks_what_the_host_has_removed_since_the_turn(start):
    at = start()
    at.provider.overlooks = "the last message is an assistant message"
    host = AnthropicHost(at.url, stream=False, over=True, Keepline_Session="s")
    host.history[-3] = {"role": "user", "content": "My card is 4000-1234."}
    host.step()
    host.history[-4] = {"role": "user", "content": "My card is [removed]."}
    host.post(resumption={"token": "made-up"})
    assert ["4000-1234" in json.dumps(request) for request in at.sent] == [True, False]


@pytest.mark.parametrize("found", [1, 3000], ids=["short", "past the budget"])
@pytest.mark.parametrize("how", ["pause_turn", "resumption"])
def test_a_paused_reply_is_resumed_from_the_prompt_that_it_began_with(start, over, how, found):
    content = [{"type": "text", "text": " ".join(f"found{n}" for n in range(found))}]
    if how == "pause_turn":
        content.append({"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "a"}})
    usage = {"input_tokens": 9, "cache_read_input_tokens": 0, "output_tokens": 1}
    paused = {"id": "one", "role": "assistant", "content": content, "stop_reason": "pause_turn", "usage": usage}
    at = start([verbatim(paused)], budget=BUDGET)
    at.provider.overlooks = "the last message is an assistant message"
    host = AnthropicHost(at.url, stream=False, over=over, Keepline_Session="s")
    host.step()
    assert host.post(**{"resumption": {"token": "made-up"}} if how == "resumption" else {}).status_code == 200
    first, second = at.sent
    assert (begins_as(second, first), second["messages"][len(first["messages"]) :]) == (True, host.history[-1:])


def test_a_thread_that_the_provider_continues_is_no_whole_history(start, over):
    at = start([Reply(calls=[READ])])
    at.provider.overlooks = "without a call"
    host = AnthropicHost(at.url, stream=False, over=over, Keepline_Session="s")
    host.step(extra_body={"thread": {"type": "create"}})
    stored, host.history = at.kinds("s"), host.history[-1:]
    answer = host.post(thread={"type": "continue", "previous_message_id": host.reply.id})
    assert (answer.headers["keepline-passed-through"], at.kinds("s")) == ("provider-has-history", stored)
    assert at.provider.seen[1].body == host.body


def go_on_by_id(at, host):
    """The ids of the calls that the provider then has results for, and of the reply that it is to go on from."""
    results = host.history[-1:] if "the text of a" in json.dumps(host.history[-1]) else []
    host.history = results or [{"role": "user", "content": "Go on."}]
    if isinstance(host, ResponsesHost):
        host.post(store=True, previous_response_id=host.reply.id)
        sent = at.sent[-1]
        return {each["call_id"] for each in sent["input"] if "call_id" in each}, sent["previous_response_id"]
    host.post(thread={"type": "continue", "previous_message_id": host.reply.id})
    sent = at.sent[-1]
    blocks = [block for each in sent["messages"] if isinstance(each["content"], list) for block in each["content"]]
    return {each["tool_use_id"] for each in blocks if "tool_use_id" in each}, sent["thread"]["previous_message_id"]


@pytest.mark.parametrize("headers", [{"Keepline_Session": "s"}, {}], ids=["named", "unnamed"])
@pytest.mark.parametrize("kind", [ResponsesHost, AnthropicHost])
@pytest.mark.parametrize(
    "script",
    [[[SEARCH, READ]], [[SEARCH], [READ]], [[SEARCH], [SEARCH]]],
    ids=["beside the host's call", "before the host's call", "past the limit of rounds"],
)
def test_a_request_that_names_a_reply_leaves_no_call_unanswered(start, kind, stream, script, headers):
    replies = []
    at = start([Reply("So.", calls) for calls in script], reshape=lambda it: replies.append(it) or it, max_rounds=1)
    at.provider.overlooks = "without a call"
    host = kind(at.url, stream=stream, over=True, **headers)
    host.step(**{"store": True} if kind is ResponsesHost else {"extra_body": {"thread": {"type": "create"}}})
    last = replies[-1]
    calls = {each.get("call_id", each["id"]) for each in last.get("output") or last["content"] if "name" in each}
    assert (go_on_by_id(at, host), len(calls)) == ((calls, last["id"]), len(script[-1]))
    assert count_tokens(kind.format, at.sent[0]) <= BUDGET

"""Replies that a gateway could spoil by putting them together again."""

import json

import pytest

from support.gateway import AnthropicHost, ChatHost, ResponsesHost
from support.provider_stand_in import Reply
from support.streaming_stand_in import Staged, verbatim

SEARCH = ("keepline_search", {"query": "push"})
SHELF = {"type": "object", "properties": {"shelf": {"type": "string"}}}
ASKS_FOR_JSON = {
    ChatHost: {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": SHELF}}},
    ResponsesHost: {"text": {"format": {"type": "json_schema", "name": "place", "schema": SHELF}}},
    AnthropicHost: {"output_config": {"format": {"type": "json_schema", "schema": SHELF}}},
}


def chunks(*deltas):
    envelope = {"id": "one", "object": "chat.completion.chunk", "created": 0, "model": "gpt-4o"}
    choices = [{"delta": delta} for delta in ({"role": "assistant"}, *deltas)]
    choices.append({"delta": {}, "finish_reason": "tool_calls"})
    events = [envelope | {"choices": [{"index": 0} | choice]} for choice in choices]
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return verbatim([*events, envelope | {"choices": [], "usage": usage}])


def call_in_pieces(name, *arguments):
    """Each piece has an id of its own."""
    first = {"id": "piece_0", "type": "function", "function": {"name": name, "arguments": ""}}
    rest = ({"id": f"piece_{n}", "function": {"arguments": text}} for n, text in enumerate(arguments, 1))
    return [{"tool_calls": [{"index": 0} | piece]} for piece in (first, *rest)]


def test_a_call_whose_pieces_each_have_a_new_id_is_one_call(start, over):
    at = start([chunks(*call_in_pieces("read", '{"pa', 'th": "loans', '.py"}'))])
    host = ChatHost(at.url, stream=True, over=over, Keepline_Session="s")
    assert [host.step(), host.step()] == [("", ["read"]), ("Done.", [])]
    assert (at.sent[1]["messages"][-2:], "loans.py" in host.history[-2]["content"]) == (host.history[-3:-1], True)


def test_so_is_such_a_call_to_keepline(start):
    at = start([chunks(*call_in_pieces("keepline_search", '{"que', 'ry": "pu', 'sh"}'))])
    assert ChatHost(at.url, stream=True, over=True).step() == ("Done.", [])
    turn, result = at.sent[1]["messages"][-2:]
    assert [call["function"]["arguments"] for call in turn["tool_calls"]] == ['{"query": "push"}']
    assert "Never push" in result["content"]


@pytest.mark.parametrize(("over", "tool"), [(False, "read"), (True, "read"), (True, "keepline_search")])
def test_a_signed_thought_that_came_in_pieces_goes_back_whole(start, over, tool):
    kind = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    pieces = [{"text": "The fine is "}, {"text": "set in loans.py."}, {"signature": "c2lnbmVk"}]
    thoughts = [{"reasoning_details": [kind | piece]} for piece in pieces]
    whole = [kind | {"text": "The fine is set in loans.py.", "signature": "c2lnbmVk"}]
    at = start([chunks(*thoughts, *call_in_pieces(tool, '{"path": "a", "query": "a"}'))])
    host, model = ChatHost(at.url, stream=True, over=over), "anthropic/claude-sonnet-4.6"
    if host.step(model=model)[1]:
        host.history[-2]["reasoning_details"] = whole
        host.step(model=model)
    assert at.sent[1]["messages"][-2]["reasoning_details"] == whole


def test_a_structured_reply_is_the_last_rounds_alone(start, kind, stream, over):
    at = start([*[Reply('{"shelf": "looking"}', [SEARCH], thinking="Hm.")] * over, Reply('{"shelf": "B4"}')])
    host = kind(at.url, stream=stream, over=over, Keepline_Session="s")
    assert json.loads(host.step(**ASKS_FOR_JSON[kind])[0]) == {"shelf": "B4"}
    host.say("And the atlas?")
    assert host.step() == ("Done.", [])
    assert (len(at.sent), "rewind" in at.kinds("s")) == (2 + over, False)


def test_the_reply_to_a_prefill_goes_on_from_the_prefill(start, stream):
    at = start([Reply('"looking"', [SEARCH]), Reply('"B4"}')])
    at.provider.overlooks = "the last message is an assistant message"
    host, begun = AnthropicHost(at.url, stream=stream, over=True), {"role": "assistant", "content": '{"shelf":'}
    host.history.append(begun)
    assert (host.step()[0], [request["messages"][-1] for request in at.sent]) == ('"B4"}', [begun, begun])


@pytest.mark.parametrize(("over", "after_recall"), [(False, False), (True, False), (True, True)])
def test_a_block_that_takes_the_index_of_an_incomplete_one_keeps_it(start, over, after_recall):
    def block(text, **ending):
        yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
        yield {"type": "content_block_stop", "index": 0, **ending}

    usage = {"input_tokens": 9, "cache_read_input_tokens": 0, "output_tokens": 1}
    events = [
        {"type": "message_start", "message": {"id": "one", "role": "assistant", "content": [], "usage": usage}},
        *block("A false start", incomplete=True),
        *block("The answer."),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]
    at = start([*[Reply("Looking.", [SEARCH])] * after_recall, verbatim(events)])
    lines = AnthropicHost(at.url, stream=True, over=over).post().text.splitlines()
    shown = [json.loads(line.removeprefix("data: ")) for line in lines if '"index"' in line][-6:]
    assert shown == [event | {"index": int(after_recall)} for event in events[1:7]]


@pytest.mark.parametrize(("over", "shadow"), [(False, False), (True, False), (True, True)])
def test_white_space_that_keeps_a_whole_reply_alive_arrives_at_once(start, kind, over, shadow):
    slow = Staged("Late.", stop_after=1)
    at = start([*[Reply(calls=[SEARCH])] * (over and not shadow), slow], shadow=shadow)
    host = kind(at.url, stream=False, over=over)
    with at.http.stream("POST", kind.path, json=host.request(), headers=host.options["default_headers"]) as answer:
        pieces = answer.iter_raw()
        assert next(pieces) == b"\n"
        slow.released.set()
        assert "Late." in json.dumps(json.loads(b"".join(pieces)))

"""Streams as providers other than the stand-in cut them."""

import json

import pytest

from keepline.gateway.formats.chat import ChatReply
from keepline.gateway.formats.responses import ResponsesReply
from keepline.gateway.sse import EventSplitter, named_event, unnamed_event
from keepline.schemas.vocabulary import RECALL_TOOLS


def through(reply, stream):
    reply.begin_round()
    shown = b""
    for event in EventSplitter().feed(stream):
        reply.take(event)
        shown += b"" if reply.must_wait() else reply.release()
    shown += reply.release()
    return [event.data for event in EventSplitter().feed(shown) if event.data]


def chunk(finish=None, **call):
    delta = {"tool_calls": [call]} if call else {}
    return unnamed_event({"id": "one", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


def calls_in(chunks):
    calls = {}
    for piece in (piece for each in chunks for piece in each["choices"][0]["delta"].get("tool_calls", ())):
        name, arguments = calls.get(piece["index"], ("", ""))
        calls[piece["index"]] = (
            name + piece["function"].get("name", ""),
            arguments + piece["function"].get("arguments", ""),
        )
    return calls


@pytest.mark.parametrize("size", [1, 2, 7])
def test_events_may_be_cut_anywhere(size):
    stream = ': hello\r\n\r\nevent: x\r\ndata: {"text":\r\ndata: "é\u2028"}\r\n\r\ndata:{"n":1}\n\n'.encode()
    splitter = EventSplitter()
    events = [event for at in range(0, len(stream), size) for event in splitter.feed(stream[at : at + size])]
    assert [event.data for event in events] == [{}, {"text": "é\u2028"}, {"n": 1}]


@pytest.mark.parametrize(
    ("rest", "shown"), [("search", {}), ("searcher", {0: ("keepline_searcher", "{}")}), ("", {0: ("keepline_", "{}")})]
)
def test_a_call_is_judged_by_its_whole_name(rest, shown):
    stream = chunk(index=0, id="a", function={"name": "keepline_"}) + chunk(index=0, function={"name": rest})
    chunks = through(ChatReply({}, RECALL_TOOLS), stream + chunk("tool_calls", index=0, function={"arguments": "{}"}))
    assert calls_in(chunks) == shown
    assert [each["choices"][0]["finish_reason"] for each in chunks] == [None] * (len(chunks) - 1) + [
        "tool_calls" if shown else "stop"
    ]


@pytest.mark.parametrize("numbering", [{"index": 0}, {}])
def test_calls_that_share_an_index_are_told_apart_by_their_ids(numbering):
    reply, names = ChatReply({}, RECALL_TOOLS), ["read", "keepline_expand", "write"]
    stream = b"".join(chunk(id=name, function={"name": name, "arguments": "{}"}, **numbering) for name in names)
    pieces = [each["choices"][0]["delta"].get("tool_calls", ()) for each in through(reply, stream + chunk("stop"))]
    assert [(piece["id"], piece.get("index")) for each in pieces for piece in each] == [
        (name, numbering.get("index")) for name in ("read", "write")
    ]
    assert [call["id"] for call in reply.round.messages[0]["tool_calls"]] == names


def test_responses_events_have_no_gaps_and_name_only_the_hosts_tools():
    items = [
        {"type": "function_call", "id": name, "call_id": name, "name": name} for name in ("keepline_expand", "read")
    ]
    response = {"id": "one", "tools": [{"name": "read"}, {"name": "keepline_expand"}], "output": []}
    events = [{"type": "response.created", "response": response}]
    events += [{"type": "response.output_item.done", "output_index": n, "item": item} for n, item in enumerate(items)]
    events += [{"type": "response.completed", "response": response}]
    stream = b"".join(named_event(event | {"sequence_number": n}) for n, event in enumerate(events))
    shown = through(ResponsesReply({"tools": [{"name": "read"}]}, RECALL_TOOLS), stream)
    assert [(each["sequence_number"], each.get("output_index")) for each in shown] == [(0, None), (1, 0), (2, None)]
    assert (shown[-1]["response"]["output"], "keepline" in json.dumps(shown[1:])) == (items[1:], False)

"""Recall rounds that the host never sees, in every format, through the official SDKs."""

import json
import re

import pytest

from support.checker import count_tokens
from support.gateway import RULE, AnthropicHost, ChatHost, ResponsesHost, old_work
from support.messages import prose
from support.provider_stand_in import Reply

SEARCH = ("keepline_search", {"query": "push"})


def read(path):
    return ("read", {"path": path})


def messages(request):
    return request.get("messages") or request["input"]


def test_a_long_session_stays_within_its_budget_and_recalls_an_early_result(start, kind, stream):
    steps = [Reply(f"Step {n}.", [read(f"file{n}")], thinking="Hm.") for n in range(12)]
    recall = Reply("Looking.", [("keepline_expand", {"ref": "5"})], thinking="Where?")
    at = start([*steps, recall, Reply("Found.", [read("last")], thinking="There."), Reply("Done.")], budget=6000)

    def tool(arguments):
        return " ".join(f"{arguments['path']}-word{n}" for n in range(150))

    host = kind(at.url, stream=stream, tool=tool, Keepline_Session="s")
    if kind is ResponsesHost:
        recall.calls = [("keepline_expand", {"ref": "7"})]
    for n in range(12):
        assert host.step() == (f"Step {n}.", ["read"])
    text, calls = host.step()
    assert (text.split() in (["Looking.", "Found."], ["Looking.Found."]), calls) == (True, ["read"])
    assert host.usage == (count_tokens(kind.format, at.sent[-1]), 2)
    assert "keepline_" not in host.reply.model_dump_json(warnings=False)
    assert host.step() == ("Done.", [])

    assert "file0-word75 " not in json.dumps(at.sent[-3])
    assert "file0-word75 " in json.dumps(at.sent[-2])
    assert json.dumps(at.sent[-1]).count("Looking.") == 1
    assert at.provider.refusals == []
    assert "rewind" not in at.kinds("s")
    for request in at.sent:
        assert count_tokens(kind.format, request) <= 6000
        assert RULE in json.dumps(request)
    # They come with the first eviction, and stay. Tools that came and went would break the provider's cache.
    first = next(n for n, request in enumerate(at.sent) if "file0-word75 " not in json.dumps(request) and n)
    assert [each["tools"] for each in at.sent] == [host.request()["tools"]] * first + [at.sent[-1]["tools"]] * (
        15 - first
    )
    assert "keepline_expand" in json.dumps(at.sent[-1]["tools"])


def test_a_reply_that_calls_both_sides_shows_only_the_hosts_call(start, kind, stream):
    at = start([Reply("Both.", [SEARCH, read("a")])])
    host = kind(at.url, stream=stream, over=True, Keepline_Session="s")
    assert [host.step(), host.step()] == [("Both.", ["read"]), ("Done.", [])]
    last = json.dumps(messages(at.sent[1]))
    assert (len(at.sent), "the text of a" in last, last.count("Never push")) == (2, True, 2)
    assert "rewind" not in at.kinds("s")


def test_at_the_limit_of_rounds_the_turn_ends_without_a_call(start, kind, stream):
    at = start(lambda request: Reply("Again.", [SEARCH]), max_rounds=2)
    host = kind(at.url, stream=stream, over=True)
    assert host.step()[1] == []
    assert [request.get("tool_choice") in ("none", {"type": "none"}) for request in at.sent] == [False, False, True]
    assert not re.search('_reason":"tool', host.reply.model_dump_json(warnings=False))


def test_a_host_that_forces_its_tool_keeps_its_choice_and_the_tools_of_its_other_turns(start, kind):
    at = start([Reply(calls=[read("a")])] * 2)
    host = kind(at.url, stream=False, over=True)
    assert [host.step(), host.step(tool_choice=kind.forcing)] == [("", ["read"])] * 2
    assert (at.sent[1]["tool_choice"], at.sent[1]["tools"]) == (kind.forcing, at.sent[0]["tools"])


def test_a_model_that_must_call_something_is_left_with_the_hosts_tools(start):
    at = start([Reply(calls=[SEARCH]), Reply(calls=[read("a")])], max_rounds=1)
    assert ChatHost(at.url, stream=True, over=True).step(tool_choice="required") == ("", ["read"])
    assert [(each["tool_choice"], len(each["tools"]) > 1) for each in at.sent] == [
        ("required", True),
        ("required", False),
    ]


def test_several_choices_get_the_prompt_without_recall(start):
    at = start()
    assert ChatHost(at.url, stream=False, over=True).step(n=2) == ("Done.", [])
    assert (at.sent[0]["n"], len(at.sent[0]["tools"])) == (2, 1)


def test_signed_thinking_is_replayed_in_place(start, stream):
    """The stand-in refuses a block that was changed, or whose prefix was."""
    at = start([Reply("One.", [SEARCH], thinking="First."), Reply("Two.", [read("a")], thinking="Second.")])
    host = AnthropicHost(at.url, stream=stream, over=True)
    host.step()
    assert [block.type for block in host.reply.content] == ["thinking", "text", "thinking", "text", "tool_use"]
    host.step()
    turns = [message["content"] for message in at.sent[2]["messages"] if message["role"] == "assistant"]
    assert [[block["type"] for block in turn] for turn in turns[-2:]] == [["thinking", "text", "tool_use"]] * 2


def test_a_turn_with_a_hidden_call_goes_back_with_the_providers_own_fields(start, stream):
    signature = {"google": {"thought_signature": "signed"}}

    def signed(reply):
        for call in reply["choices"][0]["message"].get("tool_calls", ()):
            call["extra_content"] = signature
        return reply

    at = start([Reply(calls=[SEARCH], thinking="Because.")], reshape=signed)
    ChatHost(at.url, stream=stream, over=True).step()
    turn = at.sent[1]["messages"][-2]
    assert (turn["reasoning_content"], turn["tool_calls"][0]["extra_content"]) == ("Because.", signature)


def test_a_stateless_round_replays_its_reasoning_and_keeps_its_instructions(start, stream):
    at = start([Reply(calls=[SEARCH], thinking="Sealed.")])
    ResponsesHost(at.url, stream=stream, over=True).step()
    second = at.sent[1]
    assert (second["store"], second["instructions"]) == (False, "Be brief.")
    assert [item.get("type") for item in second["input"][-4:]] == [
        None,
        "reasoning",
        "function_call",
        "function_call_output",
    ]
    assert second["input"][-3]["encrypted_content"]


@pytest.mark.parametrize(("model", "budget"), [("gpt-4", 4096), ("gpt-4o", 64_000)])
def test_the_budget_follows_from_the_models_window(start, model, budget):
    at = start()
    host = ChatHost(at.url, stream=False)
    host.history += [{"role": ("assistant", "user")[n % 2], "content": f"note{n} " * 200} for n in range(30)]
    whole = count_tokens(host.format, host.request())
    host.step(model=model)
    assert min(whole, budget) / 2 < count_tokens(host.format, at.sent[0]) <= budget
    assert (len(at.sent[0]["messages"]) == 32) == (whole < budget)


def test_a_reminder_reaches_the_provider_after_the_hosts_own_message_and_stays_from_the_host(start, kind):
    at = start([Reply("The one at ref 3."), Reply("Yes.")])
    host = kind(at.url, stream=False, over=True, Keepline_Session="s", Keepline_Budget="5000")
    host.history += old_work()[:4]
    host.history[1]["content"] = f"{prose('a', 200)}\nThe raku kiln takes a copper glaze.\n{prose('b', 200)}"
    host.history[-1] = {"role": "user", "content": "Which glaze was it for the raku kiln?"}
    assert host.step() == ("The one at ref 3.", [])
    host.say("Sure?")
    host.step()
    last = json.dumps(messages(at.sent[0])[-1])
    assert "a reminder of what has left" in last and "a copper glaze" in last
    assert "reminder" not in json.dumps(host.history) and at.provider.refusals == []

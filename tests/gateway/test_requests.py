"""What the provider gets: the host's bytes within the budget, and past it the host's own copy of all that stays."""

import base64
import io
import json
import random

import pypdf
import pytest

from keepline.client import BlockingClient
from support.checker import count_tokens
from support.gateway import BUDGET, RULE, AnthropicHost, ChatHost, ResponsesHost
from support.provider_stand_in import Reply

ASK = {"role": "user", "content": "Hello."}
SEARCH, READ = ("keepline_search", {"query": "push"}), ("read", {"path": "a"})
MARK, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}


def sent_for(at, host, **fields):
    """The provider's copy of the host's request, which is checked to be unchanged or else within the budget."""
    answer = host.post(**fields)
    assert (answer.status_code, "keepline-passed-through" in answer.headers) == (200, False), answer.text
    is_over = "Keepline-Budget" in host.options["default_headers"]
    assert answer.headers["keepline-sent"] == ("prompt" if is_over else "as-it-came")
    if is_over:
        assert count_tokens(host.format, at.sent[-1]) <= BUDGET < count_tokens(host.format, json.loads(host.body))
    else:
        assert at.provider.seen[-1].body == host.body
    return at.sent[-1]


def messages(request):
    return request.get("messages") or request["input"]


def marked(text, mark=MARK):
    return [{"type": "text", "text": text, "cache_control": mark}]


def test_the_reply_passes_byte_for_byte_and_the_turn_is_stored(start, kind, stream, over):
    at = start([Reply("Reading.", [READ], thinking="Hm.")])
    host = kind(at.url, stream=stream, over=over, Keepline_Session="s")
    assert host.post().content == at.provider.gave[0]
    assert (at.provider.seen[0].body == host.body, "keepline_search" in json.dumps(at.sent)) == (not over, over)
    replied = 3 if kind is ResponsesHost else 1
    assert at.kinds("s") == ["tools", *["message"] * (1 + len(host.history) + replied)]


def test_the_newest_messages_are_the_hosts_own_with_their_unknown_fields(start, kind, over):
    at = start([Reply("Reading.", [READ])])
    at.provider.overlooks = "fields that a request's message cannot have"
    host = kind(at.url, stream=True, over=over)
    host.step()
    host.history[-2:] = [message | {"made_up": [1.5, None]} for message in host.history[-2:]]
    assert messages(sent_for(at, host))[-2:] == host.history[-2:]


def test_a_model_that_reasons_and_takes_no_tools_in_chat_is_given_none(start, over):
    at = start()
    sent = sent_for(
        at, ChatHost(at.url, stream=False, over=over), model="gpt-5.6", reasoning_effort="medium", tools=None
    )
    assert not sent.get("tools")


def test_a_signed_compaction_block_stays_first(start, over):
    at, block = start(), {"type": "compaction", "content": "Summary.", "signature": "c2ln"}
    host = AnthropicHost(at.url, stream=False, over=over)
    host.history.insert(0, {"role": "assistant", "content": [block]})
    sent = sent_for(at, host)
    assert (sent["messages"][0]["content"][0], RULE in json.dumps(sent)) == (block, True)


def test_the_effort_that_an_empty_system_message_sets_lasts_until_it_is_set_again(start, over):
    at = start()
    host = AnthropicHost(at.url, stream=False, over=over)
    low, high = ({"role": "system", "content": [], "output_config": {"effort": each}} for each in ("low", "high"))
    host.history.insert(1, low)
    assert [each for each in sent_for(at, host)["messages"] if each["role"] == "system"] == [low]
    host.history += [{"role": "assistant", "content": "Done."}, ASK, high]
    assert sent_for(at, host)["messages"][-1] == high


def test_reminders_that_have_cleared_never_become_lasting_text(start, over):
    at = start()
    host = AnthropicHost(at.url, stream=False, over=over)
    reminder = {"role": "system", "content": "Mind the clock.", "clear_at": "next_user_message"}
    host.history = [one for each in host.history for one in ([each, reminder] if each["role"] == "user" else [each])]
    sent = sent_for(at, host)
    assert sent["messages"][-1] == reminder
    assert json.dumps(sent).count("Mind the clock.") == sent["messages"].count(reminder) <= 4


def test_the_hosts_cache_marks_stay_where_they_are_and_none_is_added(start, over):
    at = start()
    host = ChatHost(at.url, stream=False, over=over)
    system, last = {"role": "system", "content": marked("Be brief.")}, {"role": "user", "content": marked("Why?")}
    sent = sent_for(at, host, model="anthropic/claude-sonnet-4.6", messages=[system, *host.history[:-1], last])
    assert (sent["messages"][0], sent["messages"][-1], json.dumps(sent).count("cache_control")) == (system, last, 2)


def test_a_mark_on_the_whole_request_leaves_the_lifetime_of_the_others(start, over):
    at, system = start(), marked("Be brief.", HOUR)
    sent = sent_for(at, AnthropicHost(at.url, stream=False, over=over), system=system, cache_control=MARK)
    assert (sent["system"], sent["cache_control"], json.dumps(sent).count("cache_control")) == (system, MARK, 2)


def test_the_mark_on_a_result_that_had_to_be_shortened_is_not_lost(start):
    at = start([Reply(calls=[READ])])
    host = AnthropicHost(at.url, stream=False, over=True, tool=lambda _: " ".join(f"word{n}" for n in range(4000)))
    host.step()
    host.history[-1]["content"][0]["cache_control"] = HOUR
    sent = sent_for(at, host)
    assert (sent["messages"][-1]["content"][-1]["cache_control"], json.dumps(sent).count("cache_control")) == (HOUR, 1)


@pytest.mark.parametrize(
    "odd",
    [
        {"role": "function", "name": "weather", "content": "Rain."},
        {"role": "made_up", "content": "Rain."},
        {"role": "user", "parts": [{"text": "Rain."}]},
        {"role": "user", "content": [{"type": "text", "text": "Look."}, {"type": "made_up", "words": "Rain."}]},
    ],
    ids=["an old role", "a new role", "a field", "a block"],
)
def test_a_message_that_keepline_cannot_read_costs_only_itself(start, odd, over):
    at = start()
    at.provider.overlooks = "unknown role|empty content|cannot hold"
    host = ChatHost(at.url, stream=False, over=over, Keepline_Session="s")
    host.history.append(odd)
    assert sent_for(at, host)["messages"][-1] == odd
    host.history += [{"role": "assistant", "content": "Done."}, ASK]
    assert sent_for(at, host)["messages"][-3:] == host.history[-3:]
    assert "rewind" not in at.kinds("s")


@pytest.mark.parametrize(
    ("kind", "odd"),
    [
        (ChatHost, {"role": "made_up", "content": "Rain."}),
        (AnthropicHost, {"role": "system", "content": [], "output_config": {"effort": "low"}}),
    ],
)
def test_it_is_sent_too_if_another_client_stored_it_first_without_keeping_it(start, stack, name, kind, odd):
    at = start()
    at.provider.overlooks = "unknown role"
    host = kind(at.url, stream=False, over=True, Keepline_Session="s")
    host.history += [odd, {"role": "assistant", "content": "Done."}, ASK]
    with BlockingClient.connect(stack.url) as client:
        system = {"role": "system", "content": "Be brief."}
        client.session(name, "s", format=kind.format).sync([system, *host.history])
    assert sent_for(at, host)["messages"][-3:] == host.history[-3:]
    stored = len(at.kinds("s"))
    host.history += [{"role": "assistant", "content": "Done."}, ASK]
    assert (sent_for(at, host)["messages"][-5:], len(at.kinds("s"))) == (host.history[-5:], stored + 2)


def test_an_unknown_block_is_counted_and_leaves_with_its_step(start):
    at = start()
    host = AnthropicHost(at.url, stream=False, Keepline_Budget=str(BUDGET))
    for step in range(30):
        block = {"type": "made_up", "words": " ".join(f"odd{step}x{n}" for n in range(60))}
        host.history += [{"role": "assistant", "content": [block]}, ASK]
    sent = json.dumps(sent_for(at, host))
    assert ("odd0x30" in sent, "odd29x30" in sent) == (False, True)


def test_a_result_stays_with_a_call_that_only_the_provider_has(start, over):
    at = start()
    at.provider.overlooks = "result without a call"
    host = ResponsesHost(at.url, stream=False, over=over)
    host.history += [{"type": "item_reference", "id": "fc_1"}, *host.results([("a", "1")])]
    assert sent_for(at, host)["input"][-2:] == host.history[-2:]


@pytest.mark.parametrize(
    ("on_message", "on_request"),
    [({"prefix": True}, {}), ({"partial": True}, {}), ({}, {"continue_final_message": True})],
)
def test_a_prefill_in_chat_stays_last(start, over, on_message, on_request):
    at, begun = start(), {"role": "assistant", "content": "{"} | on_message
    at.provider.overlooks = "."
    host = ChatHost(at.url, stream=False, over=over)
    host.history.append(begun)
    assert sent_for(at, host, model="mistral-large-latest", **on_request)["messages"][-1] == begun


def pdf_of(pages):
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(612, 792)
    writer.write(file)
    source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(file.getvalue()).decode()}
    return {"type": "document", "source": source}


def video_of(size):
    data = base64.b64encode(random.Random(1).randbytes(size)).decode()
    return {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{data}"}}


@pytest.mark.parametrize(
    ("kind", "model", "block", "passes"),
    [
        (AnthropicHost, "claude-sonnet-4-5", lambda: pdf_of(70), None),
        (AnthropicHost, "claude-sonnet-4-5", lambda: pdf_of(200), "too-heavy"),
        (ChatHost, "qwen3-vl", lambda: video_of(500_000), None),
        (ChatHost, "gpt-4o", lambda: {"type": "text", "text": "word " * 70_000}, None),
    ],
    ids=["a document", "one that may pass the window", "a video", "a text"],
)
def test_the_default_budget_never_takes_away_what_the_person_has_just_sent(start, kind, model, block, passes):
    at = start()
    at.provider.overlooks = "cannot hold"
    host = kind(at.url, stream=False)
    host.history = [{"role": "user", "content": [block(), {"type": "text", "text": "What is this?"}]}]
    assert (host.post(model=model).headers.get("keepline-passed-through"), at.provider.seen[0].body) == (
        passes,
        host.body,
    )


def test_system_text_that_is_over_the_default_budget_is_for_the_provider_to_judge(start):
    at, system = start(), {"role": "system", "content": "word " * 7500}
    answer = ChatHost(at.url, stream=False).post(model="gpt-4", messages=[system, ASK])
    assert (answer.status_code, answer.headers["keepline-passed-through"]) == (200, "too-heavy")

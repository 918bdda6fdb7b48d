"""From a history that a provider accepts, keepline makes no request that it refuses."""

import json
import re

import pytest

from keepline.pipeline.formats.profiles import find_profile
from support import histories
from support.family_rules import FAMILIES
from support.format_kit import picture
from support.messages import FORMATS, assistant, directive, extend, prose, results, session_of, step, system, user
from support.messages import with_headers as headed
from support.prompts import entries, faults, text_in
from support.provider_items import PNG, events, result, said, text, told, use

ASK = user("Review the modules, please.")


def reply(session, model, budget=6000, format="openai-chat", family=None):
    found = session.ask("assemble", budget=budget, format=format, model=model)
    assert faults(found, budget, format, family=family or FAMILIES.get(model)) == [], found["head"]
    return found


def reads(ids, format="openai-chat", thinking=None):
    steps = [
        (assistant("", [(id, "look", {})], format, thinking), results([(id, prose(id, 600))], format)) for id in ids
    ]
    return [event for pair in steps for group in pair for event in group]


def calls(found):
    return [call for message in found["request"]["messages"] for call in message.get("tool_calls") or ()]


@pytest.mark.parametrize(("seed", "model"), [*enumerate(FAMILIES, 100)])
@pytest.mark.slow
def test_a_hostile_history_is_valid_for_each_family_after_every_event(seed, model):
    session = session_of()
    for event in histories.hostile(seed, turns=25):
        reply(extend(session, [event]), model, 4500)
    for format in FORMATS:
        reply(session, model, 9000, format)


def test_mistrals_own_ids_come_back_and_others_take_their_shape():
    ids = [f"r{n:08}" for n in range(12)]
    found = calls(reply(session_of(ASK, reads(ids), reads(["toolu_01"])), "mistral-large-latest"))
    assert found[-2]["id"] == ids[-1] and "keepline_expand" in text_in(found)


def test_kimis_long_ids_come_back_and_keeplines_take_their_shape():
    ids = [f"functions.look_through_the_whole_archive:{n}" for n in range(12)]
    found = calls(reply(session_of(ASK, reads(ids, thinking="Read on.")), "kimi-k2.6"))
    assert found[-1]["id"] == ids[-1] and re.fullmatch(r"functions\.keepline_expand:\d+", found[0]["id"])


@pytest.mark.parametrize("model", [None, "in-house-7b"])
def test_without_a_profile_keeplines_turns_copy_the_real_ones(model):
    session = session_of(ASK, reads([f"r{n:08}" for n in range(12)], thinking="Read on."))
    found = reply(session, model, family="kimi")
    assert "keepline_expand" in text_in(calls(found))
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", call["id"]) for call in calls(found))
    plain = reply(session_of(ASK, reads([f"call_{n}" for n in range(12)])), model)
    assert "reasoning_content" not in json.dumps(plain["request"])


def test_without_a_profile_keeplines_calls_are_signed_if_the_real_ones_are():
    history = reads([f"call_{n}" for n in range(12)])
    for body, _ in history[::2]:
        body["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "c2ln"}}
    assert "keepline_expand" in text_in(calls(reply(session_of(ASK, history), "in-house-7b", family="gemini")))


@pytest.mark.parametrize("model", ["deepseek-v4-pro", "in-house-7b"])
def test_unsigned_thinking_goes_back_to_any_model_but_claude(model):
    session = session_of(ASK)
    for n in range(12):
        turn = said({"type": "thinking", "thinking": f"Thought {n}."}, use(f"t{n}"))
        extend(session, events("anthropic", turn, told(result(f"t{n}", prose(n, 600)))))
    assert "Thought 11." in text_in(reply(session, model, format="anthropic", family="deepseek")["request"])
    assert "Thought 11." not in text_in(reply(session, "claude-sonnet-4-6", format="anthropic")["request"])


def test_a_reasoning_field_that_the_model_forbids_is_left_out_with_a_warning():
    found = reply(session_of(ASK, assistant("Four.", thinking="Add them."), ASK), "mistral-large-latest")
    assert found["request"]["messages"][1] == {"role": "assistant", "content": "Four."}
    assert "reasoning_content" in str(found["warnings"])


@pytest.mark.parametrize("model", ["qwen3.6-35b-a3b", "in-house-7b", None])
def test_keepline_adds_no_second_system_message(model):
    date = headed(system("It is now Tuesday."), key="keepline-dates")
    session = session_of(system("You help."), directive("memory", ["The database is db-7."]), ASK, date, ASK)
    messages = reply(session, model, family="qwen")["request"]["messages"]
    assert messages[0]["content"].startswith("You help.") and "db-7" in messages[0]["content"]
    assert "Tuesday" in text_in(messages[1:])


def test_a_user_turn_comes_first_after_one_large_paste():
    session = session_of(system("You help."), user("Hello"), assistant("Hi"), user(prose("log", 20_000)))
    found = reply(session, "gemini-3-pro", 8000)
    assert found["request"]["messages"][1] == {"role": "user", "content": "Hello"}
    assert "refs 4" in str(found["warnings"])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("model", [None, "mistral-large-latest"])
def test_the_model_can_tell_who_spoke(format, model):
    talk = [
        {"role": "user", "name": "Mira Kaya", "content": "Monday only."},
        {"role": "assistant", "name": "planner", "content": "Noted."},
        {"role": "user", "name": "Tomas", "content": [text("Friday only.")]},
    ]
    sent = entries(reply(session_of(events("openai-chat", *talk)), model, format=format)["request"])
    assert [name in text_in(each) for name, each in zip(("Mira", "planner", "Tomas"), sent, strict=True)] == [True] * 3
    assert all(" " not in each.get("name", "") for each in sent)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("written", ['{"command": "echo hel', "", "[1]"])
def test_arguments_that_were_cut_off_are_sent_as_valid_json(format, written):
    history = step("x", "bash", {}, "error: the arguments are not JSON")
    history[0][0]["tool_calls"][0]["function"]["arguments"] = written
    found = reply(session_of(ASK, history), "deepseek-v4-pro", format=format)
    assert ("echo hel" in text_in(found["request"])) == ("echo" in written)
    assert not written or "not a JSON object" in str(found["warnings"])


MCP_CONTENT = [
    {"type": "text", "text": "Title: Checkout", "annotations": None},
    {"type": "image", "data": PNG, "mimeType": "image/png"},
    {"type": "resource", "resource": {"uri": "notes://a", "text": "Buy milk"}},
    {"type": "resource_link", "uri": "notes://b", "name": "b"},
    {"type": "hologram", "words": "Unheard of"},
    {"type": "image", "caption": "No pixels"},
]


@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("content", [MCP_CONTENT, {"content": MCP_CONTENT, "isError": False}])
def test_mcp_content_is_read_and_an_unknown_block_costs_only_itself(source, target, content):
    request = reply(session_of(ASK, step("a", "shot", {}, content, source)), None, format=target)["request"]
    for words in ("Checkout", PNG, "Buy milk", "notes://b", "Unheard of", "No pixels"):
        assert words in text_in(request)
    assert "mimeType" not in json.dumps(request) and '"annotations": null' not in json.dumps(request)


def test_media_is_sent_under_its_true_type_and_only_to_a_model_that_takes_it():
    session = session_of(user("See.", "anthropic", image=picture(9, 9, "JPEG")))
    assert "image/jpeg" in text_in(reply(session, "claude-sonnet-4-6", format="anthropic")["request"])
    assert "left out" in str(reply(session, "deepseek-v4-pro")["warnings"])
    small = told({"type": "image_url", "image_url": {"url": f"data:image/jpg;base64,{PNG}", "detail": "low"}})
    sent = reply(session_of(events("openai-chat", small)), "gpt-4o")["request"]["messages"][0]["content"][0]
    assert sent["image_url"] == {"url": f"data:image/png;base64,{PNG}", "detail": "low"}
    drawing = told({"type": "image_url", "image_url": {"url": "data:image/svg+xml;base64,PHN2Zy8+"}})
    assert "svg" not in text_in(reply(session_of(events("openai-chat", drawing)), "gpt-4o")["request"])


@pytest.mark.parametrize("format", ["anthropic", "openai-chat"])
@pytest.mark.parametrize("mark", [{"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}])
def test_a_hosts_cache_marks_move_and_keep_their_lifetime(format, mark):
    session = session_of()
    for n in range(8):
        extend(session, events(format, said(text("Yes.")), told(text(f"Question {n}") | {"cache_control": mark})))
    request = reply(session, "claude-sonnet-4-6", format=format)["request"]
    assert json.dumps(request).count(json.dumps(mark)) == json.dumps(request).count("cache_control") > 0
    assert request["messages"][-1]["content"][-1]["cache_control"] == mark


@pytest.mark.parametrize(
    ("model", "name", "window"),
    [
        ("openai.gpt-5.5", "gpt-5.4", 922_000),
        ("azure/us/gpt-5.4", "gpt-5.4", 922_000),
        ("gpt-5.6-cyber", "gpt-5.6-cyber", 272_000),
        ("us.deepseek.v3.2", "deepseek-text", 0),
        ("databricks-gemini-3-pro", "gemini-3", 1_048_576),
        ("moonshotai/Kimi-K2.6", "kimi", 0),
        ("us.meta.llama3-1-70b-instruct-v1:0", "llama-3", 0),
        ("Qwen/Qwen3.6-35B-A3B", "qwen", 0),
        ("open-mistral-nemo", "mistral", 0),
        ("gemma3:27b", "gemma-3", 0),
        ("zai-org/GLM-4.5V", "glm", 0),
        ("glm-5.3-flash", "glm", 0),
    ],
)
def test_a_model_is_known_under_any_gateways_name(model, name, window):
    profile, warning = find_profile(model, "openai-chat")
    assert (profile.name, profile.window, warning) == (name, window, "")

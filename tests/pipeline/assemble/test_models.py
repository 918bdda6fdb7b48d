"""What a model's profile, its reported usage and its limits on media do to a prompt."""

import base64
import json

import pytest

from support.checker import count_tokens
from support.format_kit import picture
from support.messages import (
    FORMATS,
    assistant,
    busy_steps,
    directive,
    extend,
    prose,
    results,
    session_of,
    system,
    tool,
    user,
    with_headers,
)
from support.prompts import assemble, cached_sequence, cached_start, entries, evictions, level_of, raw_bytes, text_in

each_format = pytest.mark.parametrize("format", FORMATS)
REQUEST = user("Find out why the nightly build is red.")
PDF = base64.b64encode(b"%PDF-1.4\n1 0 obj<</Type/Pages/Count 1>>endobj 2 0 obj<</Type/Page>>endobj\n%%EOF").decode()


def report(session, reply, tokens, **headers):
    usage = json.dumps({"prompt_tokens": tokens})
    return extend(session, with_headers(assistant("Noted."), usage=usage, **{"prompt": reply["etag"]} | headers))


def test_an_unknown_model_gets_a_cautious_count_and_a_warning():
    session = session_of(REQUEST, busy_steps(3))
    known, unknown = (assemble(session, 8000, model=model) for model in ("gpt-4o", "acme-9000"))
    assert known["warnings"] == [] and "unknown model 'acme-9000'" in unknown["warnings"][0]
    assert unknown["tokens"] > 1.3 * known["tokens"]
    assert unknown["policy"] != known["policy"]


def test_a_budget_above_the_window_is_cut_to_it_with_a_warning():
    reply = session_of(REQUEST, busy_steps(40)).ask("assemble", budget=100_000, model="gpt-4")
    assert count_tokens("openai-chat", reply["request"], "cl100k_base") <= reply["tokens"] <= 8192
    assert "8,192" in reply["warnings"][0]


@pytest.mark.parametrize(("model", "real"), [(None, 1.4), ("claude-opus-5", 1.1)])
def test_reported_usage_corrects_the_estimate_in_either_direction(model, real):
    session, errors = session_of(REQUEST, busy_steps(10)), []
    for n in range(30):
        reply = assemble(session, 12_000, model=model)
        used = round(real * count_tokens("openai-chat", reply["request"]))
        errors.append(reply["tokens"] / used)
        assert used <= 12_000
        extend(report(session, reply, used), user("Go on with the next."), busy_steps(1, name=f"more{n}_"))
    assert not 0.9 < errors[0] < 1.4
    assert all(0.99 < error < 1.3 for error in errors[1:]), errors


def test_usage_of_one_model_says_nothing_of_another():
    session = session_of(REQUEST, busy_steps(5))
    claude, gpt = (assemble(session, 20_000, model=model) for model in ("claude-opus-5", "gpt-4o"))
    report(session, claude, 2 * claude["tokens"])
    assert assemble(session, 20_000, model="gpt-4o")["tokens"] < gpt["tokens"] + 30


def test_usage_that_a_providers_own_search_inflated_does_not_lock_a_session_out():
    session = session_of(system(prose("system", 1500)), REQUEST)
    first = assemble(session, 4000)
    second = assemble(extend(report(session, first, 40_000), user("And then?")), 4000)
    third = assemble(report(session, second, count_tokens("openai-chat", second["request"])), 4000)
    assert first["tokens"] < third["tokens"] < 1.1 * first["tokens"] < second["tokens"]


@pytest.mark.parametrize("model", ["claude-opus-5", "claude-sonnet-4-5"])
def test_breakpoints_keep_the_fixed_start_across_evictions_and_the_rest_between_them(model):
    session = session_of(system(prose("system", 400)), directive("tools", [tool("bash")]), REQUEST)
    sent, starts, misses = [], set(), 0
    for n in range(50):
        thinking = None if n else "Where to begin?"
        extend(session, assistant("", [(f"c{n}", "bash", {"command": f"./{n}.sh"})], "anthropic", thinking))
        extend(session, results([(f"c{n}", prose(f"out{n}", 200))], "anthropic"))
        request = assemble(session, 8000, "anthropic", model=model)["request"]
        assert "cache_control" in request["system"][-1]
        starts.add(json.dumps([request["tools"], request["system"]]))
        misses += cached_sequence(request)[: len(sent)] != sent
        sent = cached_start(request)
    assert len(starts) == 1
    assert 1 < misses <= evictions(session, budget=8000, format="anthropic", model=model)
    assert "cache_control" in entries(request)[0]["content"][-1]


@each_format
@pytest.mark.parametrize("media", [{"image": picture(1200, 900)}, {"document": PDF}], ids=["image", "document"])
def test_media_is_evicted_to_a_pointer_and_comes_back_whole(format, media):
    (data,) = media.values()
    attached = with_headers(user("The screen as it is now.", format, **media), origin="host")
    session = session_of(REQUEST, attached)
    assert data in text_in(assemble(session, 12_000, format))
    while level_of(session, "2", 12_000, format=format) == "full":
        extend(session, busy_steps(1, format=format, name=f"more{session.record.head}_"))
    assert data not in text_in(assemble(session, 12_000, format))
    assert json.loads(raw_bytes(session, "2")) == attached[0][0]
    assert data in text_in(assemble(extend(session, directive("pin", ref="2")), 12_000, format))


@each_format
def test_an_image_too_large_for_the_budget_is_a_pointer_at_once(format):
    image = picture(2000, 1500)
    session = session_of(REQUEST, assistant("", [("shot", "screenshot", {})], "anthropic"))
    extend(session, results([("shot", "Taken.")], "anthropic", image))
    assert image not in text_in(assemble(session, 1200, format))
    assert level_of(session, "3", 1200, format=format) in ("pointer", "excerpt")


def test_no_more_images_are_sent_than_the_provider_takes_and_the_newest_stays():
    session = session_of(REQUEST)
    for n in range(50):
        image = picture(20 + n, 20)
        extend(session, assistant("", [(f"s{n}", "screenshot", {})], "anthropic"))
        extend(session, results([(f"s{n}", "Taken.")], "anthropic", image))
        reply = assemble(session, 500_000, "anthropic")
        assert json.dumps(reply).count('"type": "image"') <= 20 and image in text_in(reply)


def test_an_estimate_that_falls_after_an_eviction_leaves_the_prompt_alone():
    """8,200 is 5% above a budget step, so the stepped and the exact view evict at different events."""
    session = session_of(REQUEST)
    extend(report(session, first := assemble(session, 8200), int(1.5 * first["tokens"])), user("Go on with it."))
    while not evictions(session, budget=8200):
        extend(session, busy_steps(1, 100, name=f"more{session.record.head}_"))
    before = assemble(session, 8200)
    after = assemble(report(session, before, before["tokens"] * 2 // 3), 8200)
    assert entries(after["request"])[:-1] == entries(before["request"])

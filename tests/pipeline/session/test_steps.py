import json

import pytest

from keepline.pipeline.prices import Prices
from keepline.pipeline.queries.fleet import Row, describe
from keepline.pipeline.session.tally import MAX_SPENDS
from keepline.schemas.errors import KeeplineError
from keepline.schemas.usage import Usage
from support.messages import FORMATS, assistant, directive, extend, results, session_of, step, user, with_headers


def paid(events, prompt=1000, output=10, model="gpt-4o"):
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "cached_tokens": prompt // 2}
    return with_headers(events, paid=json.dumps(usage), request=json.dumps({"answered_by": model}))


def three_steps(format):
    events = user("Begin.", format)
    for n in range(1, 4):
        calls = [(f"a{n}", "bash", {"command": f"run {n}"}), (f"b{n}", "keepline_search", {"query": "x"})]
        events += paid(assistant(f"Said {n}.", calls, format, thinking="Hm."), prompt=1000 * n)
        events += results([(f"a{n}", f"output {n}"), (f"b{n}", "no match")], format) + user(f"Go on {n}.", format)
    return events


def row_of(session):
    return describe(Row("a", "s"), session.record.tally.activity, Prices())


@pytest.mark.parametrize("format", FORMATS)
def test_a_turn_is_one_step_and_one_bill_however_many_events_it_has(format):
    row = row_of(session_of(three_steps(format)))
    assert (row.steps, row.recalls, row.prompt_tokens, row.unpriced_steps) == (3, 3, 3000, 0)
    assert row.usage == Usage(input=3000, cache_read=3000, output=30)
    assert row.cost == pytest.approx((3000 * 2.5 + 3000 * 1.25 + 30 * 10) / 1e6)


def test_the_last_usage_of_a_turn_counts_and_another_prompt_size_is_another_call():
    said = assistant("Part.", format="anthropic")
    row = row_of(session_of(user("Go."), paid(said, output=1), paid(said, output=40), paid(said, prompt=1100)))
    assert (row.steps, row.usage.prompt, row.usage.output) == (2, 2100, 50)


def test_a_cost_says_how_many_steps_it_leaves_out():
    session = session_of(user("Go."), assistant("No usage."), paid(assistant("No price."), model="home-made"))
    assert (row_of(session).cost, row_of(session).unpriced_steps) == (None, 2)
    row = row_of(extend(session, paid(assistant("Priced."))))
    assert (row.cost, row.unpriced_steps) == (pytest.approx(0.001975), 2)


def test_a_sessions_record_stays_small_with_any_number_of_models():
    session = session_of(*(paid(assistant("Hello."), model=f"model-{n}") for n in range(100)))
    assert len(session.record.tally.activity.spent) == MAX_SPENDS + 1
    assert row_of(session).usage.prompt == 100_000


@pytest.mark.parametrize("format", FORMATS)
def test_a_step_number_works_wherever_a_ref_does(format):
    session = session_of(three_steps(format))

    def prompt(**request):
        return json.dumps(session.ask("assemble", budget=8000, format=format, **request)["request"])

    assert "Go on 1." in prompt(at="step:2") and "Said 2." not in prompt(at="step:2")
    listing = session.ask("expand", ref="s2")["text"]
    assert "Said 2." in listing and "output 2" in listing and "Go on" not in listing
    assert "Said 3." in session.ask("expand", ref="step:2-3")["text"]
    extend(session, directive("pin", ref="step:1"), directive("retract", ref="step:2"))
    assert "output 2" not in prompt() and "Go on 2." in prompt() and "output 3" in prompt()
    extend(session, directive("rewind", ref="step:1"), step("c", "bash", {}, "anew", format))
    assert "output 1" in prompt() and "Go on 1." not in prompt()
    state = session.ask("state", steps_from="step:3")
    assert ([each["number"] for each in state["steps"]], state["rejected"]) == ([3, 4], [])


def test_a_step_that_does_not_exist_is_named():
    session = session_of(three_steps("openai-chat"), directive("pin", ref="step:9"))
    assert "its steps are 1 to 3" in session.ask("state")["rejected"][0]["reason"]
    for ref in ("step:0", "step:4", "step:2-4"):
        with pytest.raises(KeeplineError, match="its steps are 1 to 3"):
            session.ask("expand", ref=ref)


def test_a_steps_prompt_leaves_out_what_arrived_while_the_model_answered():
    share = directive("share", {"from": {"agent": "a", "session": "s", "ref": "1"}, "text": "Late news."})
    session = session_of(user("Go."), share, with_headers(assistant("Done."), request='{"head": "1"}'))
    assert session.ask("assemble", budget=8000, at="step:1")["head"] == "1"
    assert session.ask("state", steps_from="head")["links"] == [
        {"kind": "received", "ref": "2", "agent": "a", "session": "s"}
    ]


def test_a_logs_own_time_is_kept_and_advice_is_no_activity():
    session = session_of(with_headers(user("Go."), time="2025-01-02T03:04:05Z"))
    extend(session, with_headers(directive("score", ref="1", score=1), time="2026-01-01T00:00:00Z"))
    assert row_of(session).last_active == 1_735_787_045_000


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("tools", "saved"),
    [(["keepline_search"], 8000), (["keepline_search", "bash"], 18_000), (["bash", "keepline_expand"], 18_000)],
)
def test_a_step_that_only_recalls_is_spent_and_saves_nothing(format, tools, saved):
    asked = json.dumps({"tokens": 1000, "history_tokens": 10_000})
    calls = [(f"c{n}", tool, {}) for n, tool in enumerate(tools)]
    events = user("Begin.", format) + with_headers(assistant("Let me see.", calls, format), request=asked)
    events += results([(id, "found") for id, _, _ in calls], format)
    events += with_headers(assistant("Done.", format=format), request=asked)
    assert row_of(session_of(events)).saved_tokens == saved

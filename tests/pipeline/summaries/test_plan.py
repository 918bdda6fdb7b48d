"""Which summaries are planned, what the model is shown, and what the index makes of them. No server."""

import random
import re

import pytest

from keepline.pipeline.summaries import exchange
from keepline.pipeline.summaries.plan import MAX_RANGE_EVENTS, SummaryPlan
from keepline.pipeline.text import tokens
from support import histories
from support.messages import (
    FORMATS,
    assistant,
    busy_steps,
    directive,
    extend,
    prose,
    results,
    session_of,
    step,
    system,
    user,
)
from support.prompts import assemble, entries, pages, text_in

RANGE_TOKENS, FAN_IN = 1000, 3
SECRET = "hunter2"


def next_job(session, plan=None):
    plan = plan or SummaryPlan(RANGE_TOKENS, FAN_IN)
    plan.advance(session.memory, session.record.head)
    return plan.next_job()


def asked(session, job):
    messages = exchange.question(session.memory, job, RANGE_TOKENS, 100)
    return messages and messages[-1]["content"]


def summarise(session, plan=None, write=lambda job, question: f"About {job.span.first} to {job.span.last}."):
    """Do a summarizer's work, and return its jobs."""
    plan, jobs = plan or SummaryPlan(RANGE_TOKENS, FAN_IN), []
    while job := next_job(session, plan):
        jobs.append(job)
        if question := asked(session, job):
            assert not session.add(*exchange.summary_event(job, write(job, question))).rejected
        else:
            plan.pass_over(job)
    return jobs


def index_of(session, budget=4000):
    [index] = [
        one for one in entries(assemble(session, budget)["request"]) if one.get("tool_call_id") == "keepline_index"
    ]
    return index["content"]


def test_a_short_session_needs_none():
    assert next_job(session_of(system(prose("rules", 5000)), user("Go."), busy_steps(2))) is None


@pytest.mark.parametrize("format", FORMATS)
def test_ranges_hold_whole_steps_and_pile_up(format):
    steps = [step(f"c{n}", "bash", {"command": "make"}, prose("out", 550), format, text="Next.") for n in range(19)]
    session = session_of(*steps)
    jobs, size = summarise(session), 2 * len(steps[0])
    assert [tuple(job.span) for job in jobs if not job.sources] == [(n * size + 1, (n + 1) * size) for n in range(9)]
    assert [tuple(job.span) for job in jobs if job.sources] == [
        (1, 3 * size),
        (3 * size + 1, 6 * size),
        (6 * size + 1, 9 * size),
        (1, 9 * size),
    ]
    assert next_job(session) is None


def test_a_step_without_end_is_cut():
    session = session_of(*[results([("c", "ok")])] * (MAX_RANGE_EVENTS + 1))
    assert next_job(session).span == (1, MAX_RANGE_EVENTS)


@pytest.mark.parametrize("seed", range(10))
def test_a_running_plan_agrees_with_a_new_one_and_asks_within_bounds(seed):
    chance, session, running, made = random.Random(seed), session_of(), SummaryPlan(RANGE_TOKENS, FAN_IN), 0
    for event in histories.hostile(seed, turns=30):
        extend(session, [event])
        job = next_job(session, running)
        assert job == next_job(session)
        if job and chance.random() < 0.7:
            assert tokens.count(asked(session, job) or "") < RANGE_TOKENS + 100
            session.add(*exchange.summary_event(job, "Some work."))
            made += 1
    assert made
    assemble(session, 3000, FORMATS[seed % 3])


def test_the_model_sees_both_ends_of_a_large_result_and_no_reasoning_or_system_text():
    turn = assistant("Building.", [("c", "bash", {"command": "make"})], thinking=SECRET)
    output = f"first line\n{prose('log', 100_000)}\nlast line"
    session = session_of(system(SECRET), user("Fix it."), turn, results([("c", output)]), assistant("Done."))
    question = asked(session, next_job(session))
    assert all(part in question for part in ("User: Fix it.", "Agent called: bash", "first line", "last line"))
    assert SECRET not in question
    assert tokens.count(question) < RANGE_TOKENS + 100


def test_a_range_of_very_many_parts_is_bounded():
    session = session_of(results([(f"c{n}", f"result {n}") for n in range(2000)], "anthropic"), assistant("Done."))
    question = asked(session, next_job(session))
    assert tokens.count(question) < RANGE_TOKENS + 100
    assert "result 1999" in question


def test_the_index_shows_summaries_and_each_leads_down_to_the_originals():
    session, plan = session_of(user("Fix the build, please.")), SummaryPlan(RANGE_TOKENS, FAN_IN)
    for event in busy_steps(160):
        summarise(extend(session, [event]), plan)
    ref = re.search(r"^1-\d+ \(ref (\d+)\): About 1 to", index_of(session), re.MULTILINE)[1]
    depth = 0
    while narrower := re.search(r"ref (\d+) for 1-", text := "".join(pages(session, ref))):
        ref, depth = narrower[1], depth + 1
    listing = "".join(pages(session, re.search(r'Ref "(1-\d+)" lists the originals', text)[1]))
    assert depth >= 2
    assert re.search(r"^3 .*work0 line 0", listing, re.MULTILINE)
    assert pages(session, "3") == [prose("work0", 300)]


def test_a_summary_changes_no_prompt_until_the_next_eviction():
    session = session_of(user("Go."), busy_steps(30))
    before = assemble(session, 4000)
    assert summarise(session)
    assert assemble(session, 4000)["etag"] == before["etag"]
    assert "About 1 to" in index_of(extend(session, busy_steps(8, name="more")))


@pytest.mark.parametrize(
    "edit", [directive("retract", ref="3"), directive("retract", ref="3.1"), directive("rewind", ref="1")]
)
@pytest.mark.parametrize("moment", ["while the model works", "afterwards"])
def test_what_is_hidden_does_not_come_back_in_a_summary(edit, moment):
    def write(job, question):
        return f"The password is {SECRET}." if SECRET in question else "Nothing of note."

    session = session_of(user("Go."), step("c", "bash", {"command": "env"}, f"it is {SECRET}"), busy_steps(14))
    if moment == "afterwards":
        summarise(session, write=write)
        assert SECRET in pages(session, "32")[0]
        extend(session, edit)
    else:
        job = next_job(session)
        stale = exchange.summary_event(job, write(job, asked(session, job)))
        extend(session, edit, [stale])
    assert summarise(extend(session, busy_steps(10, name="later")), write=write)
    extend(session, busy_steps(10, name="last"))
    assert "Nothing of note." in index_of(session)
    assert SECRET not in text_in(assemble(session, 4000)["request"])
    assert SECRET not in "".join(pages(session, f"4-{session.record.head}"))
    assert session.ask("search", query="password")["hits"] == []


def test_a_retract_redoes_only_the_ranges_that_hold_it():
    session = session_of(user("Go."), busy_steps(40))
    first = summarise(session)
    again = summarise(extend(session, directive("retract", ref="3")))
    assert [job.span for job in again] == [job.span for job in first if job.span.first == 1]


def test_a_retracted_summary_stays_gone():
    session = session_of(user("Go."), busy_steps(5))
    summarise(session)
    extend(session, directive("retract", ref=str(session.record.head)))
    assert next_job(session) is None
    assert "About" not in index_of(extend(session, busy_steps(20, name="more")))


def test_a_wider_summary_does_without_a_range_that_was_passed_over():
    session, plan = session_of(user("Go."), busy_steps(13)), SummaryPlan(RANGE_TOKENS, FAN_IN)
    plan.pass_over(next_job(session, plan))
    wider = summarise(session, plan)[2]
    assert wider.span.first == 1
    assert asked(session, wider).count("About") == 2

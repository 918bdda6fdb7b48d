"""Lasting knowledge stays word for word. When it alone outgrows the budget it gives way in order, with a warning."""

import itertools
import re

import pytest

from keepline.schemas.errors import KeeplineError
from support.format_kit import picture
from support.messages import FORMATS, assistant, busy_steps, extend, prose, session_of, step, system, user, with_headers
from support.prompts import assemble, evictions, level_of, text_in

# In the order in which they give way.
LASTING = {
    "skill": step("skill", "Skill", {"skill": "deploy"}, prose("skill", 3000)),
    "plan": with_headers(assistant(prose("plan", 3000)), half_life="task"),
    "chat": user(prose("chat", 3000)),
    "instructions": step("agents", "Read", {"file_path": "AGENTS.md"}, prose("agents", 3000)),
}
FIRST, LATEST = user(prose("first request", 100)), user(prose("latest request", 100))


def is_shown(events, reply):
    return events[-1][0]["content"] in text_in(reply["request"])


def warned_refs(reply):
    return {ref for warning in reply["warnings"] if "gave way" in warning for ref in re.findall(r"\d+", warning)[1:]}


@pytest.mark.parametrize("format", FORMATS)
def test_lasting_items_stay_word_for_word_through_any_number_of_evictions(format):
    opening = system(prose("system", 300))
    session = session_of(opening, FIRST, *LASTING.values(), LATEST, busy_steps(80, 900))
    reply = assemble(session, 22_000, format)
    assert all(is_shown(events, reply) for events in (opening, FIRST, *LASTING.values(), LATEST))
    assert reply["warnings"] == []
    assert evictions(session, budget=22_000, format=format) > 5


@pytest.mark.parametrize(("goes", "stays"), list(itertools.combinations(LASTING, 2)))
def test_lasting_items_give_way_in_the_stated_order_whatever_their_age_and_never_silently(goes, stays):
    session = session_of(FIRST, LASTING[stays], LASTING[goes])
    ref = str(session.record.head)
    newer_skill = step("newer", "Skill", {"skill": "review"}, "Read it twice.")
    extend(session, newer_skill, with_headers(assistant("New plan: wait."), half_life="task"), LATEST)
    reply = assemble(extend(session, step("big", "fetch", {}, prose("page", 9000))), 6800)
    assert [is_shown(events, reply) for events in (LASTING[goes], LASTING[stays])] == [False, True]
    assert warned_refs(reply) == {ref}
    assert is_shown(FIRST, reply) and is_shown(LATEST, reply)


def test_the_first_and_the_latest_request_outlast_instruction_files():
    reply = assemble(session_of(FIRST, LASTING["instructions"], LATEST, busy_steps(3)), 3200)
    assert [is_shown(events, reply) for events in (FIRST, LASTING["instructions"], LATEST)] == [True, False, True]
    assert warned_refs(reply) == {"3"}


def test_older_human_text_goes_before_newer_and_the_first_request_stays():
    session, said = session_of(FIRST), [user(prose(f"chat{n}", 150)) for n in range(40)]
    for events in said:
        extend(session, events, assistant("Noted."))
    reply = assemble(session, 3000)
    shown = [is_shown(events, reply) for events in said]
    assert shown == sorted(shown) and not shown[0] and shown[-1]
    assert is_shown(FIRST, reply) and warned_refs(reply)


def test_a_request_larger_than_the_budget_becomes_an_excerpt_with_a_warning():
    session = session_of(system("Be brief."), user(f"Summarise this.\n{prose('paste', 20_000)}\nIn French."))
    reply = assemble(session, 2000)
    assert "Summarise this." in text_in(reply) and "In French." in text_in(reply)
    assert warned_refs(reply) == {"2"}


def test_the_proposal_that_a_short_reply_answers_stays():
    proposal = assistant("We could (a) retry, (b) wait or (c) roll back.")
    session = session_of(FIRST, proposal, user("no, do c"), busy_steps(60))
    assert is_shown(proposal, assemble(session, 4000))


def test_a_keyed_event_stays_until_the_eviction_after_a_newer_one():
    monday, tuesday = (with_headers(system(f"Today is {day}."), key="date") for day in ("Monday", "Tuesday"))
    session = session_of(system("Be brief."), monday, FIRST, busy_steps(30))
    assert is_shown(monday, assemble(session, 4000))
    reply = assemble(extend(session, tuesday, busy_steps(30, name="more")), 4000)
    assert (is_shown(monday, reply), is_shown(tuesday, reply), reply["warnings"]) == (False, True, [])


@pytest.mark.parametrize(
    "make",
    [
        lambda n: user(f"Never touch the table number {n}. {prose('why', 40)}"),
        lambda n: system(prose(f"update{n}", 60)),
        lambda n: with_headers(user(prose(f"pin{n}", 60)), half_life="session"),
        lambda n: with_headers(system(f"Slot {n} is taken."), key=f"slot{n}"),
        lambda n: step(f"s{n}", "Skill", {"skill": f"skill{n}"}, prose(f"skill{n}", 60)),
        lambda n: user(f"See picture number {n}, please.", image=picture(16 + n, 16)),
    ],
    ids=["constraints", "system updates", "pinned", "keys", "skills", "images"],
)
@pytest.mark.slow
def test_no_pile_of_lasting_items_makes_a_session_unusable(make):
    session = session_of(system("Be brief."), FIRST, *(make(n) + assistant("Noted.") for n in range(200)))
    reply = assemble(extend(session, LATEST, busy_steps(1, 100)), 3000, "anthropic")
    assert is_shown(FIRST, reply) and is_shown(LATEST, reply) and warned_refs(reply)
    assert level_of(session, str(session.record.head), 3000, format="anthropic") == "full"


def test_only_opening_system_text_that_does_not_fit_is_an_error():
    session = session_of(system(prose("system", 3000)), FIRST)
    with pytest.raises(KeeplineError, match="budget_too_small: the opening system text"):
        session.ask("assemble", budget=2500)
    assert is_shown(FIRST, assemble(session, 4000))


def test_one_huge_paste_does_not_push_a_greeting_out():
    reply = assemble(session_of(user("Hello"), assistant("Hi"), user(prose("log", 20_000))), 8000)
    assert reply["request"]["messages"][0]["content"] == "Hello" and warned_refs(reply) == {"3"}

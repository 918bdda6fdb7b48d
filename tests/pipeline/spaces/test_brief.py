"""What a brief says of a person's words and of the latest sessions."""

import json
import random

import pytest

from keepline.pipeline.in_memory import LocalSpace
from keepline.pipeline.spaces.brief import MAX_BRIEF_TOKENS, compose
from keepline.schemas import jsontext
from keepline.schemas.spaces import GatherPast, Past
from support import checker
from support.messages import FORMATS, assistant, directive, extend, prose, step, user, with_headers

WORK = step("c", "bash", {"command": "make"}, "ok")


def brief_after(*sessions):
    """Each session is a list of events, and has a day of its own."""
    space = LocalSpace()
    for day, events in enumerate(sessions):
        extend(space.new_session(), with_headers(events, time=f"2026-{day // 28 + 1:02}-{day % 28 + 1:02}T09:00:00Z"))
    return compose([space.new_session().ask_its_space(GatherPast(space="", own=""), Past)])


def said_in(*sessions):
    """The lines under the heading of rules and facts, without their dates and refs."""
    text = brief_after(*sessions).text.partition("The rest is background:\n")[2].partition("The latest sessions")[0]
    return [line.partition(": ")[2] or line for line in text.splitlines()]


def test_a_space_without_a_past_has_no_brief():
    assert brief_after().text == ""


@pytest.mark.parametrize(
    "sentence",
    [
        "Never push to main.",
        "Do not touch the migrations folder.",
        "Never exceed the rate limit of the payment API.",
        "Always use npm in this project.",
        "Always focus on the smallest change.",
        "Our staging database is on port 5433.",
        "We decided to stay on Postgres 14.",
        "I'm allergic to peanuts.",
        "不要修改数据库。",
    ],
)
def test_a_rule_or_a_fact_crosses_without_the_request_around_it(sentence):
    assert said_in(user(f"Fix the checkout. {sentence}") + WORK) == [sentence]


@pytest.mark.parametrize(
    "sentence",
    [
        "Don't touch the tests for now.",
        "Commit the changes we have so far.",
        "I deleted config.ru to start afresh.",
        "Use the other port instead.",
        "The loop opens a reader but never closes it.",
    ],
)
def test_what_belongs_to_one_job_does_not_cross(sentence):
    assert said_in(user(f"Fix the checkout. {sentence}") + WORK) == []


def test_what_a_person_did_is_a_fact_in_a_talk():
    assert said_in(user("I adopted a greyhound.") + assistant("Lovely.")) == ["I adopted a greyhound."]


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("Never push to main.", "You can push to main again."),
        ("Never push to main.", "The release is out and QA has signed off, so you may push now."),
        ("Never deploy on a Friday.", "The freeze is over."),
        ("Always use npm.", "Use pnpm instead of npm."),
        ("Always use npm.", "We switched to pnpm."),
        ("Always answer in French.", "Please stop answering in French."),
        ("Always run the linter before committing.", "Stop running the linter."),
        ("Antworte immer auf Englisch.", "Hör auf, auf Englisch zu antworten."),
        ("Responde siempre en inglés.", "Deja de responder en inglés."),
        ("Réponds toujours en anglais.", "Arrête de répondre en anglais."),
        ("My address is 12 Oak Street.", "That address is wrong."),
        ("Our staging database is on port 5433.", "The staging database has moved to port 6000."),
        ("My phone number is +44 20 7946 0018.", "Reach me on +44 20 7946 0999."),
    ],
)
def test_a_correction_in_a_later_session_comes_with_what_it_corrects(earlier, later):
    assert said_in(user(earlier), user("Tidy the footer."), user(later)) == [earlier, later]


def test_an_order_that_shares_a_word_by_chance_is_left_out():
    order = "Check whether the files now cover bootstrap, batching, tags, pruning, retries, leases and mirrors."
    assert said_in(user("Do not edit files."), user(order)) == ["Do not edit files."]


def test_a_rule_that_was_given_again_stands_after_its_lifting():
    rule, lifting = user("Never push to main."), user("You can push to main again.")
    assert said_in(rule, lifting, rule)[-1] == "Never push to main."


def test_an_unpinned_rule_does_not_cross():
    assert said_in(user("Never push to main.") + directive("unpin", ref="1")) == []


def test_a_session_is_told_by_its_first_and_last_request_and_their_outcomes():
    events = user("/mode") + user("Find out why the checkout is slow.") + WORK + assistant("An index was missing.")
    events += user("Rename the basket to the cart, please.") + WORK + assistant("Renamed.")
    events += user("Now write the release notes for it.") + WORK + assistant("The notes are written.")
    line = brief_after(events + user("Thanks!") + assistant("Any time.")).text.splitlines()[-2]
    assert line == (
        "2026-01-01 @0000000001:1-15 was asked: Find out why the checkout is slow. | It answered, at @0000000001:5: "
        "An index was missing. | and was later asked: Now write the release notes for it. | It answered, at "
        "@0000000001:13: The notes are written."
    )


@pytest.mark.parametrize("first", [assistant("It failed: the disk is full."), []], ids=["answered", "interrupted"])
def test_an_answer_stays_with_the_message_that_it_answers(first):
    events = user("Migrate the orders table to the new schema.") + WORK + first
    text = brief_after(events + user("Run the linter.") + WORK + assistant("No errors.")).text
    before, after = text.split("and was then told: Run the linter.")
    assert ("It failed" if first else "No closing answer") in before and "No errors." in after


@pytest.mark.parametrize("work", [WORK, []], ids=["with work", "without"])
def test_a_short_reply_is_not_made_to_follow_a_question_that_it_did_not_answer(work):
    events = user("Migrate the orders table to the new schema.") + WORK + assistant("Shall I drop the old one?")
    events += user("No.") + work + assistant("It stays. Shall I commit?")
    text = brief_after(events + user("Yes.") + WORK + assistant("Committed.")).text
    assert "and after other talk, which is left out, was told: Yes." in text and "then told" not in text


def test_a_small_budget_has_a_brief_whole_or_not_at_all():
    rules = [user(f"Never rename table{n} in the warehouse schema.") for n in range(14)]
    brief = brief_after(user("Our database is on port 5433."), *rules, user("Sorry, our database is on port 5434."))
    today = extend(LocalSpace().new_session(), user("Hello."), directive("brief", json.loads(jsontext.dumps(brief))))
    prompts = [json.dumps(today.ask("assemble", budget=budget)["request"]) for budget in range(500, 2500, 50)]
    assert {("table0" in one, "table7" in one, "end of the history" in one) for one in prompts} == {
        (False, False, False),
        (True, True, True),
    }


def test_work_that_was_cut_off_has_no_outcome():
    events = user("Find out why the checkout is slow.") + assistant("I will look.") + WORK
    assert "No closing answer is recorded." in brief_after(events).text


@pytest.mark.parametrize("seed", range(3))
def test_a_brief_fits_its_limit_keeps_the_newest_rules_and_says_that_it_is_cut(seed):
    chance = random.Random(seed)
    sessions = [
        user(f"Never touch table{n} {'在' * chance.randrange(60)}.\n\n{prose(f'ask{n}', chance.randrange(400))}")
        + assistant(prose(f"answer{n}", chance.randrange(2000)))
        for n in range(60)
    ]
    brief = brief_after(*sessions)
    assert "Never touch table59" in brief.text and "answer59" in brief.text and "Others did not fit" in brief.text
    for format in FORMATS:
        today = extend(LocalSpace().new_session(), user("Hello.", format))
        before = today.ask("assemble", budget=8000, format=format)["request"]
        extend(today, directive("brief", json.loads(jsontext.dumps(brief))))
        after = today.ask("assemble", budget=8000, format=format)["request"]
        assert 600 < checker.count_tokens(format, after) - checker.count_tokens(format, before) <= MAX_BRIEF_TOKENS

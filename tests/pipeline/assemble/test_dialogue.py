"""Old requests stand with their outcomes, and a person's rules outlast their messages."""

from itertools import pairwise

import pytest

from support.messages import FORMATS, assistant, busy_steps, directive, extend, prose, session_of, step, system, user
from support.prompts import assemble, cached_sequence, entries, text_in

each_format = pytest.mark.parametrize("format", FORMATS)


def job(n, answer_tokens=150, format="openai-chat"):
    return (
        user(f"Please set the price of product {n} to {n}.50.", format)
        + step(f"p{n}", "update_price", {"sku": f"product-{n}"}, "ok", format)
        + assistant(f"Product {n} now costs {n}.50, as you asked me. {prose(f'detail{n}', answer_tokens)}", (), format)
    )


def reads(numbers, tokens=500):
    return [one for n in numbers for one in step(f"r{n}", "read_file", {"path": f"m{n}.py"}, prose(f"m{n}", tokens))]


def said(reply):
    return [(one["role"], one["content"]) for one in entries(reply["request"]) if isinstance(one.get("content"), str)]


@each_format
@pytest.mark.parametrize("budget", [3000, 8000, 16_000])
@pytest.mark.slow
def test_a_request_is_followed_by_the_start_of_its_answer_or_both_have_left(format, budget):
    session = session_of(*(job(n, format=format) for n in range(60)), user("Now audit the shop."), busy_steps(30))
    text = text_in(assemble(session, budget, format)["request"])
    asked, answered = (
        [n for n in range(60) if words.format(n) in text] for words in ("product {} to", "Product {} now")
    )
    assert asked == answered and asked[0] == 0 and asked[-1] == 59


def test_a_chat_that_alternates_still_alternates():
    session = session_of(system("You are kind."))
    for n in range(80):
        roles = [one["role"] for one in entries(assemble(extend(session, user(prose(f"q{n}", 40))), 4000)["request"])]
        assert all(one != other for one, other in pairwise(roles)) and roles[-1] == "user"
        extend(session, assistant(prose(f"a{n}", 200)))


def test_a_request_that_was_never_answered_says_so():
    session = session_of(user("Why is it still so slow?"), busy_steps(3), user("Never mind, add an export."))
    asked, outcome = said(assemble(extend(session, busy_steps(40, name="later")), 4000))[:2]
    assert asked == ("user", "Why is it still so slow?") and outcome[0] == "assistant"
    assert "3 steps, refs 2-7" in outcome[1] and "before you had finished" in outcome[1]


def test_the_dialogue_keeps_its_bytes_across_evictions():
    session = session_of(*map(job, range(8)), user("Now audit the shop."), reads(range(30)))
    before = cached_sequence(assemble(session, 8000)["request"])
    extend(session, assistant("Audited."), *map(job, range(8, 11)), user("And again."), reads(range(30, 60)))
    # The tools, the missing system text, and all but the last exchange, whose answer was shown at more length.
    assert cached_sequence(assemble(session, 8000)["request"])[: 2 + 2 * 7] == before[: 2 + 2 * 7]


def test_an_old_answer_is_not_whole_once_a_later_one_has_left():
    early = "Thirteen steps are done, and next I will do step 14 of the plan."
    session = session_of(user("Work through the sixteen steps."), assistant(early), *map(job, range(3)))
    assert early in text_in(assemble(extend(session, user("Go on."), reads(range(20))), 4000))
    text = text_in(assemble(extend(session, *map(job, range(3, 70))), 4000))
    assert "Product 1 now" not in text and early not in text
    assert "Thirteen steps are done" in text and "later answers have left" in text


def test_equal_requests_with_equal_outcomes_become_one_with_a_count():
    beat = user("Heartbeat: is there anything to do?") + assistant("Nothing to do.")
    session = session_of(job(0), beat * 300, user("Now audit the shop."), reads(range(20)))
    text = text_in(assemble(session, 4000))
    assert text.count("Heartbeat") == 1 and "300 times" in text and "Product 0 now" in text


def test_an_answer_to_the_host_is_kept_like_any_other():
    report = user(f"<task-notification>The reviewer has finished. {prose('review', 900)}</task-notification>")
    session = session_of(
        user("Have it reviewed."), assistant("I have asked."), report, assistant("The review is clean.")
    )
    shown = said(assemble(extend(session, user("Now tidy up."), reads(range(30))), 6000))
    assert [role for role, _ in shown[:5]] == ["user", "assistant", "user", "assistant", "user"]
    assert shown[3][1] == "The review is clean." and "review line 40 " not in shown[2][1]


def test_work_that_a_skill_prompted_has_its_outcome_too():
    skill = user("Base directory for this skill: /skills/review\nReview the change.")
    session = session_of(job(0, 10), skill, busy_steps(2), assistant("I found two faults."), user("Go on."))
    text = text_in(assemble(extend(session, reads(range(30))), 6000))
    assert "I found two faults." in text and "later answers" not in text


def test_a_short_reply_keeps_the_question_that_it_answers():
    proposal = assistant(f"{prose('analysis', 400)}\nShall I (a) retry, (b) wait or (c) roll back?")
    session = session_of(user("Look at the outage."), proposal, user("do c"), *map(job, range(3)), reads(range(30)))
    assert "(c) roll back?" in text_in(assemble(session, 6000))


@pytest.mark.parametrize(
    ("tool", "arguments", "trace"), [("bash", {"command": "pytest -q"}, "pytest"), ("ship", {}, "ship")]
)
def test_a_claim_never_stands_without_a_trace_of_its_call(tool, arguments, trace):
    session = session_of(
        user("Check the build."), step("t", tool, arguments, prose("out", 400)), assistant("I did it.")
    )
    extend(session, user("Now review the modules."))
    for n in range(40):
        check = step(f"c{n}", "bash", {"command": f"npm run lint:{n}"}, "ok")
        text = text_in(assemble(extend(session, reads([n]), check), 4000))
        assert "I did it." in text and trace in text


def test_a_rule_never_stands_without_the_words_that_lifted_it():
    rule, lifting = "Do not run the database migrations.", "The freeze is over, so migrations are fine again."
    session = session_of(
        user(f"Fix the lexer. {rule}"), assistant("Fixed."), user(f"{lifting} Tidy up."), assistant("OK")
    )
    for n in range(14):
        extend(session, directive("task"), user(f"Now part {n}."), reads(range(6 * n, 6 * n + 6), 300))
        words = "\n".join(text for role, text in said(assemble(session, 6000)) if role == "user")
        assert 0 <= words.index(rule) < words.index(lifting)
        extend(session, assistant("Done."))
    assert "Fix the lexer" not in words and "Tidy up" not in words and "at ref 1;" in words


def test_a_lifting_outlasts_the_chat_around_it_while_the_first_request_shows_its_rule():
    session = session_of(user("Tidy the shop, but never delete an invoice."), assistant("Understood."))
    extend(
        session, user("Old invoices may go after all. Start with March."), assistant("Will do."), *map(job, range(80))
    )
    text = text_in(assemble(session, 3000))
    assert "never delete an invoice" in text and "Old invoices may go after all." in text and "March" not in text


def test_finished_briefs_leave_with_the_rules_that_were_only_theirs():
    session = session_of(user("Always answer in English."), assistant("I will."))
    for n in range(40):
        brief = user(f"JOB{n}: clear customer {n}. Do not touch their orders in this job. {prose(f'brief{n}', 150)}")
        extend(session, brief, busy_steps(1, name=f"sql{n}_"), assistant(f"Job {n} finished."), directive("task"))
    reply = assemble(extend(session, user("JOB40: clear customer 40."), reads(range(30))), 16_000)
    text = text_in(reply)
    shown = [n for n in range(40) if f"JOB{n}:" in text]
    assert len(shown) < 6 and all(f"Job {n} finished" in text for n in shown)
    assert text.count("in this job") == len(shown) and "Always answer in English." in text and not reply["warnings"]


@pytest.mark.parametrize("rule", ["Nunca subas cambios a la rama principal.", "Никогда не трогай главную ветку."])
def test_a_rule_lasts_though_its_tag_does_not_call_it_one(rule):
    """Tags from before a language was covered say no more than "a request"."""
    as_request = session_of(user("Look at the thing.")).memory.item(1).reading
    session = session_of(user("Hello there, how is it going?"), assistant("Fine."))
    session.add({"role": "user", "content": rule}, {}, as_request)
    for n in range(12):
        extend(session, assistant("Done."), directive("task"), user(f"Now part {n}."), reads(range(6 * n, 6 * n + 6)))
    assert ("user", rule) in said(assemble(session, 6000))


@pytest.mark.parametrize(
    ("line", "reply"),
    [
        ("**Option {label}: {way}**", "I like option 2, since it is a smaller change than the others. Please go on."),
        ("{label}. {way}", "2"),
        ("| {label} | {way} |", "Take the route in row 2 and tell me when it is done, with all of the details."),
        ("({letter}) {way}", "do b"),
    ],
)
def test_an_outcome_shows_the_option_that_the_reply_picked(line, reply):
    ways = zip("123", "abc", ("Cache the titles", "Page the list", "Buy a larger server"), strict=True)
    offered = [line.format(label=n, letter=letter, way=way) + f"\n{prose(n, 90)}" for n, letter, way in ways]
    answer = assistant("\n\n".join([prose("analysis", 120), *offered]))
    session = session_of(user("How do we make the page fast?"), answer, user(reply), assistant("Done."), job(0))
    text = text_in(assemble(extend(session, user("Now audit the shop."), reads(range(20))), 4000))
    assert "Page the list" in text and "Cache the titles" not in text and "Buy a larger" not in text


FINDINGS = " ".join(f"Module {n} takes its locks in the usual order and looks sound to me." for n in range(30))
VERDICT = "the worker holds the queue's lock while it waits for the disk"


@pytest.mark.parametrize(
    "rest",
    [
        f"{FINDINGS} In short, {VERDICT}. The logs agree. Let me know if you want more.",
        f"{FINDINGS} It hangs because {VERDICT}.",
        f"\n\n{FINDINGS}\n\nIt hangs because {VERDICT}. That is rare.\n\nShall I mend it?",
        f"\n\n## Root cause\n\nHere {VERDICT}.\n\n## Details\n\n{FINDINGS}\n\n- one\n- two",
        f"\n\n{FINDINGS}\n\nBref, {VERDICT}.\n\n```\nSo this is code.\n```\n\n| a | b |",
    ],
    ids=["words of conclusion", "one paragraph", "last paragraph", "heading", "before code"],
)
def test_an_outcome_keeps_the_opening_and_the_conclusion_as_whole_sentences(rest):
    answer = assistant(f"Great question! I went through all thirty modules of the service. {rest}")
    session = session_of(user("Why does the service hang?"), answer, *map(job, range(5)), reads(range(20)))
    outcome = said(assemble(session, 4000))[1][1]
    assert "I went through all thirty modules of the service." in outcome and f"{VERDICT}." in outcome
    assert not any(words in outcome for words in ("Great question", "Let me know", "Shall I", "is code", "Module 5"))


def test_an_outcome_shows_the_command_that_was_the_answer():
    answer = assistant(f"```sh\nrsync -a old/ new/\n```\n\nOr at more length:\n\n```\n{prose('flags', 200)}\n```")
    session = session_of(user("How do I copy the folder?"), answer, *map(job, range(5)), reads(range(20)))
    assert "rsync -a old/ new/" in said(assemble(session, 4000))[1][1]


def test_while_there_are_few_outcomes_they_show_the_lead_of_each_point():
    points = [f"{n}. Gap {n} is in module_{n}.py. {prose(f'gap{n}', 150)}" for n in range(1, 5)]
    review = user("Review the tests.") + assistant("\n\n".join([prose("intro", 100), *points, "Shall I close them?"]))
    later = (job(0), user("Now audit the shop."), reads(range(80)))
    text = text_in(assemble(session_of(review, *later), 32_000))
    assert all(f"Gap {n} is in module_{n}.py." in text for n in range(1, 5)) and "Shall I close them?" in text
    crowded = text_in(assemble(session_of(review, *map(job, range(1, 30)), *later), 32_000))
    assert "Review the tests." in crowded and "Gap 3 is" not in crowded

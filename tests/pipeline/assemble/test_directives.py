"""`pin`, `unpin`, `task`, `retract`, `rewind` and `tools`. None of them deletes."""

import pytest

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
    tool,
    user,
)
from support.prompts import assemble, cached_sequence, level_of, pages, text_in

each_format = pytest.mark.parametrize("format", FORMATS)
REQUEST = user("Find out why the nightly build is red.")
PAGE = prose("page", 300)
FETCH = step("fetch", "grep", {"pattern": "red"}, PAGE)


def test_a_pinned_result_stays_until_it_is_unpinned():
    session = session_of(REQUEST, FETCH, directive("pin", ref="3"), busy_steps(50))
    assert text_in(assemble(session, 4000)).count(PAGE) == 1
    extend(session, directive("unpin", ref="3"), busy_steps(50, name="more"))
    assert PAGE not in text_in(assemble(session, 4000))


@each_format
def test_pinning_what_has_left_brings_it_back_after_the_cached_prefix(format):
    session = session_of(REQUEST, FETCH, busy_steps(30))
    while (before := assemble(session, 4000, format))["tokens"] > 3300:
        extend(session, busy_steps(1, name=f"more{session.record.head}_"))
    after = assemble(extend(session, directive("pin", ref="3")), 4000, format)
    assert (PAGE in text_in(before), PAGE in text_in(after)) == (False, True)
    sent = cached_sequence(before["request"])
    assert cached_sequence(after["request"])[: len(sent)] == sent


def test_one_result_among_several_can_be_pinned():
    calls = [(id, "grep", {"pattern": id}) for id in "ab"]
    answers = results([("a", prose("other", 300)), ("b", PAGE)], "anthropic")
    session = session_of(REQUEST, assistant("", calls, "anthropic"), answers, directive("pin", ref="3.2"))
    text = text_in(assemble(extend(session, busy_steps(50)), 4000))
    assert PAGE in text and prose("other", 300) not in text


def test_a_task_event_lets_its_requests_age_but_not_standing_rules():
    session = session_of(REQUEST, user("Never touch the migrations folder."), directive("task"))
    extend(session, user("Now write the release notes, please."), busy_steps(80))
    assert [level_of(session, ref, 3000) for ref in "124"] == ["folded", "full", "full"]


@each_format
@pytest.mark.parametrize("budget", [2500, 100_000])
@pytest.mark.parametrize(
    "secret",
    [
        user("My password is HUNTER_2291, by the way."),
        assistant("", [("leak", "bash", {"command": "login --password HUNTER_2291"})]),
        results([("leak", "token=HUNTER_2291")]),
    ],
    ids=["a person's words", "a call", "a result"],
)
def test_what_is_retracted_leaves_no_trace_in_prompts_searches_or_listings(format, budget, secret):
    session = session_of(REQUEST, secret, results([("leak", prose("welcome", 200))]), busy_steps(4, 450))
    extend(session, directive("pin", ref="3"), directive("retract", ref="2"))
    for _ in range(3):
        assert "HUNTER_2291" not in text_in(assemble(session, budget, format))
        extend(session, busy_steps(4, name=f"more{session.record.head}_"))
    assert session.ask("search", query="HUNTER_2291")["hits"] == []
    assert "HUNTER_2291" not in "".join(pages(session, "1-5"))
    assert "HUNTER_2291" in "".join(pages(session, "2", all_branches=True))


def test_retracting_one_result_leaves_the_others():
    calls = [(id, "grep", {"pattern": id}) for id in "ab"]
    answers = results([("a", "first page"), ("b", "second page")], "anthropic")
    session = session_of(REQUEST, assistant("", calls, "anthropic"), answers, directive("retract", ref="3.1"))
    text = text_in(assemble(session, 4000, "anthropic"))
    assert "first page" not in text and "second page" in text


@each_format
def test_after_a_rewind_the_prompt_is_the_one_of_that_time_and_the_rest_stays_readable(format):
    session = session_of(REQUEST, busy_steps(15), directive("tools", [tool("later")]), FETCH, busy_steps(9, name="b"))
    then = assemble(session, 3000, format, at="31")
    assert assemble(extend(session, directive("rewind", ref="31")), 3000, format)["request"] == then["request"]
    assert pages(session, "34", all_branches=True) == [PAGE]
    listing = "".join(pages(session, "31-32", all_branches=True, outline=False))
    assert ["rewind" in line for line in listing.splitlines()] == [False, True]


def test_a_rewind_can_itself_be_undone():
    session = session_of(REQUEST, FETCH)
    whole = assemble(session, 3000)["request"]
    extend(session, directive("rewind", ref="0"), system("Start again."), user("Hello"))
    assert [one["content"] for one in assemble(session, 3000)["request"]["messages"]] == ["Start again.", "Hello"]
    assert assemble(extend(session, directive("rewind", ref="3")), 3000)["request"] == whole


def test_a_tool_list_replaces_the_last_and_recall_tools_are_optional():
    session = session_of(directive("tools", [tool("old")]), REQUEST, directive("tools", [tool("new")]))
    assert assemble(session, 3000, recall=False)["request"]["tools"] == [tool("new")]
    names = {one["function"]["name"] for one in assemble(session, 3000)["request"]["tools"]}
    assert names >= {"new", "keepline_expand", "keepline_search"}


@pytest.mark.parametrize("kind", ["pin", "unpin", "retract", "rewind"])
def test_a_directive_with_a_ref_that_does_not_exist_is_reported_and_changes_nothing(kind):
    session = session_of(REQUEST, FETCH)
    before = assemble(session, 3000)
    after = assemble(extend(session, directive(kind, ref="77")), 3000)
    assert after["request"] == before["request"]
    assert "ref 77 does not exist" in after["warnings"][0]

import re

import httpx
import pytest

from support.dashboard import ODD

PLAN = {"agent": "planner", "session": "plan"}


def test_nothing_is_served_without_the_token_and_nothing_can_be_sent(served):
    with httpx.Client(base_url=served.base, trust_env=False, timeout=120) as web:
        assert web.get(served.of()).status_code == 200
        for path in (
            "",
            "session?agent=planner&session=plan",
            "live.js",
            "health",
            "request.json",
            "other",
            "?token=é",
        ):
            assert web.get(path).status_code == 401
        assert web.post(served.of()).status_code == 405


@pytest.mark.parametrize("step", [1, 30, 12])
def test_a_step_shows_the_very_prompt_that_the_model_saw(fleet, served, step):
    assert served.get("request.json", **PLAN, step=step).json() == fleet.prompts[step - 1].request
    assert ">exact<" in served.get("session", **PLAN, step=step).text


def test_a_prompt_that_the_model_did_not_see_says_so(served):
    assert ">differs<" in served.get("session", **PLAN, step=30, budget=9000).text


def test_the_last_eviction_lists_what_left_the_prompt_with_it(fleet, served):
    def files(step):
        return set(re.findall(r"file(\d+) line 20 ", str(fleet.prompts[step - 1].request)))

    step = next(step for step in range(15, 31) if files(step - 1) - files(step))
    page = served.get("session", **PLAN, step=step, tab="eviction").text
    assert set(re.findall(r"file(\d+) line 0 ", page)) >= files(step - 1) - files(step)
    assert f"file{step - 1} line 0" not in page
    assert "Nothing has been evicted" in served.get("session", **PLAN, step=2, tab="eviction").text


@pytest.mark.parametrize("tab", ["prompt", "eviction", "weight", "search"])
def test_a_session_that_the_release_stored_is_shown_with_the_unknown_marked(served, tab):
    page = served.get("session", agent="keeper", session="chat", tab=tab, q="herons")
    assert page.status_code == 200
    assert "<dt>Cost</dt><dd><b>?</b>" in page.text and "not recorded" in page.text and "usage unknown" in page.text
    assert 'role="alert"><b>' not in page.text


@pytest.mark.parametrize(
    ("path", "fields", "status", "words"),
    [
        ("session", {"agent": "nobody", "session": ODD}, 404, "has no events"),
        ("session", PLAN | {"step": 31}, 404, "its steps are 1 to 30"),
        ("session", PLAN | {"step": 31}, 404, "Back to the session"),
        ("session", PLAN | {"step": "x"}, 400, "is not a whole number from 1 on"),
        ("session", PLAN | {"page": 0}, 400, "Back to the session"),
        ("session", PLAN | {"step": "9" * 30}, 400, "is too large"),
        ("", {"agent": "worker", "page": -1}, 400, "The agent&#39;s sessions"),
        ("other", {}, 404, "Back to the fleet"),
        ("session", {"agent": "a" * 600, "session": ""}, 400, "longer than the limit"),
        ("session", PLAN | {"tab": "search", "ref": "9999"}, 200, "does not exist"),
        ("session", {"agent": "worker", "session": "failing", "budget": 100}, 200, "budget_too_small"),
        ("session", {"agent": "worker", "session": "failing"}, 200, "was rejected: malformed JSON"),
        ("", {"sort": "colour"}, 400, "sort"),
        ("", {"match": "no such name", "page": 7}, 200, "No session matches"),
    ],
)
def test_what_cannot_be_shown_is_explained(served, path, fields, status, words):
    page = served.get(path, **fields)
    assert (page.status_code, words in page.text) == (status, True)

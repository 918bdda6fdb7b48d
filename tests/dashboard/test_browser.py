"""The dashboard in Chromium."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from keepline.schemas.subjects import Scope
from support.browser import IN_A_BROWSER, new_page
from support.dashboard import ODD, dashboard
from support.fleet import work
from support.messages import busy_steps
from support.operating import PATIENCE, connected, on_streams

pytestmark = IN_A_BROWSER

PLAN = {"agent": "planner", "session": "plan"}


@pytest.fixture
def page():
    """While it lasts this thread has a running loop, so a test names its stack before its page."""
    with new_page() as page:
        yield page


def test_an_operator_finds_the_dearest_session_and_what_it_forgot(page, served):
    page.goto(served.of())
    expect(page.locator("#health")).to_have_text("healthy")
    page.locator("#sessions tbody a").first.click()
    expect(page.locator("h1")).to_have_text("plan")
    expect(page.locator("[aria-current=step] b")).to_have_text("30")
    page.keyboard.press("j")
    expect(page.locator("[aria-current=step] b")).to_have_text("29")
    expect(page.locator("#timeline small")).to_contain_text("evictions")
    page.locator("circle.eviction").first.click()
    expect(page.locator("#panel")).to_contain_text("The eviction at ref")
    page.locator("#panel tr", has_text="file1 line 0").get_by_role("link").first.click()
    expect(page.locator("#panel pre")).to_contain_text("file1 line 30")
    page.get_by_role("searchbox", name="Search").fill("file2 line 33")
    page.keyboard.press("Enter")
    page.locator(".hit a").first.click()
    expect(page.locator("#panel pre")).to_contain_text("file2 line 33")


def test_parents_children_and_shares_link_to_each_other(page, served):
    page.goto(served.of("session", **PLAN))
    for relation, arrives_at in (
        ("Children", "notes"),
        ("Parent", "plan"),
        ("Received from", "notes"),
        ("Shared with", "plan"),
        ("Children", "notes"),
        ("Follows", "plan"),
    ):
        page.locator(f"dt:text-is('{relation}') + dd a.name").click()
        expect(page.locator("h1")).to_have_text(arrives_at)


def test_names_and_transcripts_stay_text(page, served):
    page.goto(served.of())
    page.locator("#sessions").get_by_role("link", name="script").click()
    expect(page.locator("h1")).to_have_text(ODD)
    expect(page.locator("#panel")).to_contain_text(f"Read every {ODD}.")
    page.get_by_role("link", name="Where tokens go").click()
    expect(page.locator(".treemap")).to_be_visible()
    assert page.title() == f"{ODD} / {ODD} · keepline"
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


@pytest.mark.parametrize(("path", "fields"), [("", {}), ("session", PLAN), ("session", {"agent": ODD, "session": ODD})])
def test_a_page_fits_a_phone(page, served, path, fields):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(served.of(path, **fields))
    expect(page.locator(".figures")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_pages_follow_a_deployment_from_empty_to_failing(own_stack, page):
    with dashboard(own_stack.url) as served, connected(own_stack) as client:
        page.goto(served.of())
        expect(page.locator("#sessions")).to_contain_text("No sessions yet")
        page.get_by_role("searchbox").fill("half typed")
        work(session := client.session("coder", "one"), 1)
        expect(page.locator("#sessions")).to_contain_text("coder / one")
        expect(page.get_by_role("searchbox")).to_have_value("half typed")

        page.get_by_role("link", name="coder / one").click()
        expect(page.locator("[aria-current=step] b")).to_have_text("1")
        work(session, 2, text="note")
        expect(page.locator("#overview")).to_contain_text("3 steps")
        expect(page.locator("[aria-current=step] b")).to_have_text("1")

        page.goto(served.of())
        own_stack.stop("assembler")
        expect(page.locator("#summary")).to_contain_text("no assembler is running")
        expect(page.locator("#sessions tbody td").nth(1)).to_have_text("?")
        own_stack.start("assembler")
        expect(page.locator("#sessions tbody td").nth(1)).to_have_text("3")
    expect(page.locator("#connection")).to_contain_text("does not answer")


def test_a_large_fleet_and_a_long_session_give_small_pages(own_stack, page):
    async def publish(streams):
        events = [(Scope("many", f"s{number}"), {"role": "user", "content": "Hello."}) for number in range(2500)]
        events += [(Scope("long", "one"), body) for body, _ in busy_steps(1500, tokens=60)]
        for scope, body in events:
            await streams.connection.publish(scope.subject("events"), json.dumps(body).encode())
        await streams.connection.flush(PATIENCE)

    with ThreadPoolExecutor() as thread:
        thread.submit(on_streams, own_stack, publish).result()
    with dashboard(own_stack.url) as served:
        page.goto(served.of(sort="steps"))
        expect(page.locator("#sessions tbody td").nth(1)).to_have_text("1,500")
        expect(page.locator("#sessions .pager")).to_contain_text("page 1 of 51")
        expect(page.locator(".figures b").first).to_have_text("2,501")
        page.goto(served.of("session", agent="long", session="one", budget=8000, step=700))
        expect(page.locator("#timeline small")).to_contain_text("evictions")
        expect(page.locator("#panel")).to_contain_text("work698 line 1")
        assert page.locator("*").count() < 4000

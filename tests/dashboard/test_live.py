"""Health and live updates in Chromium, while workers, the server and a proxy fail."""

import os
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import httpx
import pytest
from playwright.sync_api import expect

from keepline.ops.server import SERVER
from keepline.ops.stack import Stack
from support.browser import IN_A_BROWSER, new_page
from support.command import KEEPLINE
from support.dashboard import Address, dashboard
from support.fleet import work
from support.operating import PATIENCE, connected, eventually, said
from support.proxies import listening
from support.roster import is_on_the_roster

pytestmark = IN_A_BROWSER

LONG = "nightly-dependency-audit-of-the-billing-service-" * 2


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """57 agents. Each test leaves every worker running."""
    with Stack(tmp_path_factory.mktemp("live"), environment={"KEEPLINE_TEAMS": '{"all": ["*"]}'}) as stack:
        with connected(stack) as client:
            for number in range(55):
                client.session(f"agent-{number:02}", "one").publish(said("Hello."))
            for name in ("east", "west"):
                client.session("auditor", LONG + name + LONG, space="shop").publish(said(f"Audit the {name} wing."))
            work(session := client.session("coder", "one"), 12)
            session.publish({"role": "assistant", "content": "Done."}, usage={"prompt_tokens": 900})
        yield stack


@pytest.fixture(scope="module")
def site(running):
    with dashboard(running.url) as address:
        yield address


@pytest.fixture
def page(site):
    with new_page() as opened:
        yield opened


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_every_page_names_a_worker_that_was_stopped_frozen_or_killed(running, site, page):
    health, summary = page.locator("#health"), page.locator("#summary")
    page.goto(site.of("session", agent="coder", session="one"))
    expect(health).to_have_text("healthy")
    expect(page.locator("#checked")).to_contain_text("checked")

    # A selection must not hold back a warning.
    page.keyboard.press("Control+a")
    courier = running.supervisor.pid("courier")
    running.stop("courier")
    expect(summary).to_contain_text(re.compile(rf"no courier is running: .*\(pid {courier}\) was stopped"))
    running.start("courier")
    expect(health).to_have_text("healthy")

    with frozen(courier := running.supervisor.pid("courier")):
        expect(summary).to_contain_text(re.compile(rf"\(pid {courier}\).*frozen"))
    expect(health).to_have_text("healthy")

    health.click()
    with subprocess.Popen([*KEEPLINE, "worker", "classifier", "--url", running.url]) as second:
        try:
            row = page.locator("#deployment tr", has=page.get_by_text(str(second.pid), exact=True))
            expect(row.locator(".chip")).to_have_text("ready")
            with ThreadPoolExecutor() as thread:
                thread.submit(eventually, lambda: is_on_the_roster(running, second.pid)).result()
        finally:
            second.kill()
    expect(row.locator(".chip")).to_have_text("missing")
    with dashboard(running.url) as later:
        page.goto(later.of())
        expect(summary).to_contain_text(f"(pid {second.pid}) has died")
        subprocess.run([*KEEPLINE, "status", "--dismiss", "--url", running.url], timeout=PATIENCE)
        expect(health).to_have_text("healthy")


def test_a_server_that_is_away_is_the_only_problem(running, site, page):
    warnings = page.locator(".warning")
    page.goto(site.of())
    expect(page.locator("#health")).to_have_text("healthy")
    expect(page.locator("#listed")).to_contain_text("listed")
    with frozen(running.supervisor.pid(SERVER)):
        expect(warnings).to_have_text([re.compile("^NATS does not answer")])
    expect(page.locator("#health")).to_have_text("healthy")

    running.stop(SERVER)
    try:
        expect(page.locator("#connection")).to_contain_text("Not updating. The figures are from")
        expect(warnings).to_have_text([re.compile("^NATS does not answer")])
        page.goto(site.of("session", agent="coder", session="one"))
        expect(warnings).to_have_text([re.compile("^NATS does not answer")])
    finally:
        running.start(SERVER)
    expect(page.locator("h1")).to_be_visible()
    expect(page.locator("#health")).to_have_text("healthy")


class Proxy(BaseHTTPRequestHandler):
    """It serves the dashboard under /ops/, and fails as its server's `fault` says."""

    def do_GET(self):
        fault, kept = self.server.fault, self.server.kept
        status, kind, body = 502, "text/html", b"<h1>Bad Gateway</h1>"
        if fault == "hangs":
            self.server.released.wait(PATIENCE)
        elif fault == "asks to sign in":
            status, body = 200, b"<h1>Sign in</h1>"
        elif fault == "serves its copies":
            status, kind, body = kept[self.path]
        else:
            with suppress(httpx.TransportError):
                got = httpx.get(self.server.upstream + self.path.removeprefix("/ops/"), trust_env=False, timeout=None)
                kept[self.path] = status, kind, body = got.status_code, got.headers["Content-Type"], got.content
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_a_page_behind_a_failing_proxy_says_that_it_is_not_updating(running, page):
    health, notice = page.locator("#health"), page.locator("#connection")
    not_updating = re.compile(r"Not updating: .*The figures are from \d+ (s|min) ago")
    with listening(Proxy) as proxy, ExitStack() as serving:
        behind = serving.enter_context(dashboard(running.url))
        proxy.upstream, proxy.fault, proxy.kept, proxy.released = behind.base, "", {}, threading.Event()
        page.goto(Address(f"http://127.0.0.1:{proxy.port}/ops/", behind.token).of())
        expect(page.locator("#listed")).to_contain_text("listed")
        for fault in ("asks to sign in", "serves its copies", "hangs", "ends"):
            expect(health).to_have_text("healthy")
            expect(notice).to_be_hidden()
            if fault == "ends":
                serving.close()
            proxy.fault = fault
            try:
                expect(notice).to_contain_text(not_updating)
                expect(health).to_have_text("health unknown")
            finally:
                proxy.fault = ""
                if fault == "hangs":
                    proxy.released.set()
        expect(notice).to_contain_text("502")


def test_a_page_that_wakes_from_a_pause_says_how_old_it_is(site, page):
    page.clock.install()
    page.goto(site.of())
    expect(page.locator("#health")).to_have_text("healthy")
    # Health may come before the first figures, or beside old ones from another test.
    expect(page.locator("#listed")).to_have_text(re.compile(r"listed (just now|\d s ago)"))
    held = []
    page.route("**/*", lambda route: held.append(route.request))
    # The page asks for one thing at a time, so no figures are then on their way to end the pause.
    eventually(lambda: page.title() and any("keepline-regions" in request.headers for request in held))
    page.clock.fast_forward("20:00")
    expect(page.locator("#connection")).to_contain_text(re.compile("Not updating.*from 20 min ago"))
    expect(page.locator("#health")).to_have_text("health unknown")
    page.unroute_all(behavior="ignoreErrors")


def test_updates_leave_the_focus_and_a_selection_alone(running, site, page):
    page.goto(site.of(sort="last_active"))
    link = page.locator("#sessions").get_by_role("link", name="agent-54 / one")
    link.focus()
    with connected(running) as client:
        client.session("coder", "two").publish(said("A second task."))
        expect(page.locator("#sessions")).to_contain_text("A second task.")
        expect(link).to_be_focused()

        link.select_text()
        client.session("coder", "three").publish(said("A third task."))
        expect(page.locator("#connection")).to_contain_text("Paused where text is selected")
        assert page.evaluate("getSelection().toString()") == "agent-54 / one"
        page.evaluate("getSelection().empty()")
        expect(page.locator("#sessions")).to_contain_text("A third task.")
        expect(page.locator("#connection")).to_be_hidden()


def test_sorting_and_the_timeline_keep_the_place(site, page):
    def scrolled_after(click):
        page.evaluate("scrollTo(0, 150)")
        with page.expect_navigation():
            click()
        return page.evaluate("scrollY")

    page.set_viewport_size({"width": 1280, "height": 1000})
    page.goto(site.of())
    heading = page.locator("#sessions th").get_by_role("link", name="steps")
    heading.wait_for()
    assert scrolled_after(heading.click) == 150
    expect(heading).to_be_focused()

    page.set_viewport_size({"width": 1280, "height": 700})
    page.goto(site.of("session", agent="coder", session="one"))
    expect(page.locator("#timeline small")).to_contain_text("eviction")
    assert scrolled_after(page.locator(".chart svg").click) >= 150


def test_every_agent_and_a_spaces_sessions_can_be_reached(site, page):
    page.goto(site.of(sort="name"))
    expect(page.locator("#agents tbody tr")).to_have_count(12)
    page.get_by_role("link", name="Show all 57").click()
    expect(page.locator("#agents tbody tr")).to_have_count(57)
    page.locator("#agents tr", has_text="auditor").get_by_role("link", name="2", exact=True).click()
    expect(page.locator(".first-request")).to_have_text(["Audit the east wing.", "Audit the west wing."])
    assert page.locator("#sessions .name").evaluate_all("all => all.map(one => one.scrollWidth - one.clientWidth)") == [
        0,
        0,
    ]

    page.get_by_role("link", name="space shop").first.click()
    expect(page.locator(".crumbs")).to_contain_text("space shop")
    expect(page.locator("#sessions tbody tr")).to_have_count(2)
    page.get_by_role("searchbox").fill("WEST wing")
    page.keyboard.press("Enter")
    expect(page.locator(".first-request")).to_have_text("Audit the west wing.")

    page.goto(site.of(agent="coder", match="one"))
    expect(page.locator("#sessions td[title*='covers only']")).to_contain_text("*")

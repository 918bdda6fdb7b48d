"""Requests that pass through are counted where an operator can see them, whatever becomes of their gateways."""

import subprocess

import httpx
import pytest
from playwright.sync_api import expect

from keepline.bus.transport import Transport
from keepline.gateway.sessions import SessionPool
from keepline.ops.stack import SERVER, Stack, claim_port
from keepline.schemas.errors import KeeplineError
from keepline.schemas.passed import PASSED, REASONS, Passed, PassedReply, PassedReport
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream import passed
from support.browser import CHROMIUM, new_page
from support.command import KEEPLINE
from support.dashboard import ODD, dashboard
from support.gateway import ChatHost, gateway
from support.operating import PATIENCE, eventually, messages, on_streams
from support.streaming_stand_in import streaming_stand_in

pytestmark = pytest.mark.slow

OTHER_API = "/v1beta/models/private-model:generateContent"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """It never has a session, and it is stopped on the way."""
    with Stack(tmp_path_factory.mktemp("passed")) as running:
        yield running


def pass_through(url, times=1):
    for _ in range(times):
        host = ChatHost(url, stream=False, Keepline_Session="private-session")
        host.path = OTHER_API
        assert host.post().headers["keepline-passed-through"] == "other-api"


def counts(stack, agent):
    return {row.reason: row.requests for row in on_streams(stack, lambda streams: passed.list_passed(streams, agent))}


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
def test_an_agent_with_no_session_is_shown_after_its_gateways_have_ended(stack):
    with streaming_stand_in() as provider:
        with gateway(stack.url, provider.base_url, agent="gemini") as one:
            with gateway(stack.url, provider.base_url, agent="gemini") as other:
                pass_through(one, 2), pass_through(other)
            ChatHost(one, stream=False).post(functions=[{"name": "read"}])
        with gateway(stack.url, provider.base_url, agent=ODD) as odd:
            pass_through(odd)
    assert "private" not in repr(messages(stack, "MARKS"))

    command = [*KEEPLINE, "sessions", "gemini", "--url", stack.url]
    notes = subprocess.run(command, capture_output=True, text=True, check=True, timeout=PATIENCE).stderr.splitlines()
    assert (len(notes), notes[0]) == (3, "no sessions")
    assert notes[2].startswith("note: 3 requests of 'gemini' passed through") and notes[2].endswith(
        REASONS["other-api"]
    )

    with dashboard(stack.url) as address, new_page() as page:
        page.goto(address.of())
        expect(page.locator("#passed .name").first).to_have_text(ODD)
        expect(page.locator("#sessions")).to_contain_text("No sessions yet")
        page.locator("#passed").get_by_role("link", name="gemini").first.click()
        expect(page.locator("#passed h2")).to_contain_text("4 requests went to the provider with no budget")
        cells = page.locator("#passed tbody tr").last.locator("td")
        expect(cells).to_contain_text(["gemini", REASONS["other-api"], "3"])
        assert cells.last.get_attribute("title").endswith("UTC")


def test_a_report_whose_answer_is_lost_counts_once(stack, start, name, monkeypatch):
    deliver, delivered = SessionPool.report_passed, []

    async def lose_the_first_answer(pool, agent, report):
        await deliver(pool, agent, report)
        delivered.append(report)
        if len(delivered) == 1:
            raise KeeplineError("unavailable", "no reply")

    monkeypatch.setattr(SessionPool, "report_passed", lose_the_first_answer)
    at = start()
    pass_through(at.url)
    eventually(lambda: delivered)
    pass_through(at.url)
    eventually(lambda: len(delivered) == 3)
    assert counts(stack, name) == {"other-api": 2}


def test_counts_wait_for_keepline_and_outlast_its_restart(stack, start, name):
    at = start(on_unreachable="pass_through", timeout_seconds=0.5)
    pass_through(at.url)
    eventually(lambda: counts(stack, name))
    stack.stop(*stack.workers)
    stack.stop(SERVER)
    for _ in range(2):
        assert ChatHost(at.url, stream=False).post().headers["keepline-passed-through"] == "unreachable"
    stack.start(SERVER, *stack.workers)
    stack.wait_until_serving()
    eventually(lambda: counts(stack, name) == {"other-api": 1, "unreachable": 2})


def test_a_gateway_that_ends_without_keepline_says_what_is_lost(caplog):
    nowhere = f"nats://127.0.0.1:{claim_port()}"
    with streaming_stand_in() as provider, gateway(nowhere, provider.base_url, on_unreachable="pass_through") as url:
        httpx.post(url + ChatHost.path, json=ChatHost(url, stream=False).request(), timeout=PATIENCE)
    assert "the dashboard may lack 1 of the requests of the agent 'gateway'" in caplog.text


def test_only_so_many_agents_are_counted(stack, name, monkeypatch):
    async def count(streams):
        report = PassedReport("0" * 16, 1, {"other-api": Passed(1, 1)})
        await passed.count_report(streams, name, report)
        monkeypatch.setattr(passed, "MAX_AGENTS", len({row.agent for row in await passed.list_passed(streams)}))
        await passed.count_report(streams, name, PassedReport("1" * 16, 1, report.reasons))
        with pytest.raises(KeeplineError, match="counted for at most"):
            await passed.count_report(streams, "one-more", report)
        with pytest.raises(KeeplineError, match="bad_request"):
            badly_named = PassedReport("my own text", 1, report.reasons)
            await Transport(streams.connection, PATIENCE).ask(Scope(name, "_"), PASSED, badly_named, PassedReply)

    on_streams(stack, count)
    assert counts(stack, name) == {"other-api": 2}

"""An operator's questions about one session, asked in Chromium."""

import json
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from keepline.ops.stack import Stack
from keepline.pipeline.session.etags import HOSTS_OWN
from keepline.schemas.subjects import Scope
from support.browser import IN_A_BROWSER, new_page
from support.corpus import ROOT
from support.dashboard import ODD, dashboard
from support.fleet import work
from support.messages import busy_steps, prose, step
from support.operating import PATIENCE, connected, on_streams, said

pytestmark = IN_A_BROWSER

FILE = "services/billing_web.toml"
SAMPLE = {"agent": "coder", "session": "move", "budget": 8000}
LONG = "review-of-the-pull-request-that-moves-every-service-to-the-new-database-" * 2


def publish(session, *groups):
    for events in groups:
        for body, _ in events:
            session.publish(body)


async def answer_as_the_gateway_does(streams):
    asked = json.dumps({"budget": 4000, "format": "openai-chat", "sent": "as-it-came"})
    recorded = {"Keepline-Request": asked, "Keepline-Prompt": f"{HOSTS_OWN}-1-abcd"}
    body = json.dumps({"role": "assistant", "content": "Done."}).encode()
    await streams.connection.publish(Scope("coder", "unchanged").subject("events"), body, headers=recorded)
    await streams.connection.flush(PATIENCE)


def populate(stack, client):
    printed = subprocess.run([sys.executable, ROOT / "examples/sample_transcript.py"], capture_output=True, check=True)
    sample = client.session("coder", "move")
    for line in printed.stdout.splitlines():
        sample.publish(json.loads(line))

    pasted = client.session("coder", "pasted")
    for number in range(9):
        pasted.publish(said(prose(f"paste{number}", 1500)))
    work(pasted, 1)

    lead = client.session("lead", LONG + "0")
    work(lead, 10)
    children = [lead.child(f"Part {number}.", agent="hand", name=f"{LONG}{number}") for number in range(14)]
    for number in range(1, 11):
        lead.share("head" if number == 1 else str(2 * number - 1), to=children[0], wait=PATIENCE)

    rewound = client.session("coder", "rewound")
    work(rewound, 3)
    rewound.rewind("step:1")
    work(rewound, 1, text="again")

    reminded = client.session("coder", "reminded")
    reminded.publish(said(f"The heron nests by the old weir. {ODD} See ref 3."))
    for number in range(12):
        lines = "\n".join(f"def handle_{number}_case_{line}(order): return tax_{line}(order)" for line in range(40))
        publish(reminded, step(f"r{number}", "read_file", {"path": f"shop/m{number}.py"}, lines))
    publish(reminded, step("t", "bash", {"command": "pytest"}, 'File "shop/m0.py", line 31, in handle_0_case_30'))
    reminded.assemble(4000)
    reminded.publish({"role": "assistant", "content": "I see it."})

    unchanged = client.session("coder", "unchanged")
    unchanged.publish(said("Fix the build, please."))
    publish(unchanged, busy_steps(16))
    on_streams(stack, answer_as_the_gateway_does)

    monday, tuesday = (client.session("coder", name, space="shop") for name in ("monday", "tuesday"))
    monday.publish(said("Never push to main. Fix the checkout test."))
    monday.publish({"role": "assistant", "content": "The cause was the rounding in total()."})
    monday.assemble(4000)
    work(tuesday, 1)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("pages"), environment={"KEEPLINE_TEAMS": '{"all": ["*"]}'}) as stack:
        with connected(stack) as client:
            populate(stack, client)
        yield stack


@pytest.fixture(scope="module")
def shown(stack):
    with dashboard(stack.url) as served, new_page() as page:
        yield served, page


@pytest.fixture
def visit(shown):
    served, page = shown

    def visit(session, agent="coder", **fields):
        page.goto(served.of("session", agent=agent, session=session, **fields))
        return page

    return visit


def test_a_path_in_the_prompt_leads_to_the_eviction_that_took_the_file(visit):
    page = visit(**SAMPLE, step=33)
    page.locator(".block.work-log").get_by_role("link", name=FILE).first.click()
    expect(page.locator(".story .standing")).to_have_text("partly in step 33’s prompt")
    page.get_by_role("spinbutton", name="Go to step").fill("123")
    page.keyboard.press("Enter")
    expect(page.locator(".story .standing")).to_have_text("not in step 123’s prompt")
    loss = page.locator(".loss").first
    expect(loss).to_contain_text(re.compile("from the open files: other text ranked higher"))
    loss.get_by_role("link", name="the eviction at").click()
    expect(page.locator("#panel tr", has_text="from the open files").get_by_role("link", name=FILE)).to_be_visible()


def test_a_hit_says_whether_the_step_had_it_and_when_it_left(visit):
    page = visit(**SAMPLE, step=20, tab="search", q="standby refuses connections")
    expect(page.locator(".hit .standing").first).to_have_text("in step 20’s prompt")
    page = visit(**SAMPLE, step=123, tab="search", q="standby refuses connections")
    expect(page.locator(".hit .standing").first).to_have_text("not in step 123’s prompt")
    page.locator(".hit .content").first.click()
    expect(page.locator(".story")).to_contain_text("Left at the eviction at ref 48, before step 25: only the")
    expect(page.locator("#panel pre")).to_contain_text("the standby refuses")
    page.locator(".story").get_by_role("link", name="step 25").click()
    expect(page.locator(".story .standing")).to_have_text("not in step 25’s prompt")
    page.keyboard.press("j")
    expect(page.locator(".story .standing")).to_have_text("in step 24’s prompt")
    page = visit(**SAMPLE, step=3, tab="search", ref=40)
    expect(page.locator(".story .standing")).to_have_text("came after step 3’s prompt")


def test_each_dot_opens_its_own_eviction_where_one_step_had_several(visit):
    page = visit("pasted")
    dots = page.locator("circle.eviction")
    expect(dots.nth(2)).to_be_visible()
    for number, before in ((0, "step 1"), (1, "step 1"), (dots.count() - 1, "the next prompt")):
        ref = re.search(r"ref (\d+)", dots.nth(number).text_content())[1]
        dots.nth(number).click()
        expect(page.locator("#panel")).to_contain_text(f"The eviction at ref {ref} came before {before}.")


def test_refs_in_the_work_log_and_in_listings_are_links(visit):
    page = visit(**SAMPLE, step=123)
    page.locator(".block.call", has_text="keepline_expand").get_by_role("link").first.click()
    page.locator("#panel pre").get_by_role("link", name=re.compile(r"^\d+-\d+$")).first.click()
    page.locator("#panel pre").get_by_role("link", name="4", exact=True).click()
    expect(page.locator("#panel pre")).to_contain_text("the standby refuses")


def test_a_reminder_says_what_it_brought_back_and_a_persons_text_stays_text(visit):
    page = visit("reminded")
    reminder = page.locator(".block.work-log", has_text="a reminder of what has left").last
    expect(reminder.locator(".note")).to_contain_text(re.compile(r"text of ref 3,.*What pointed to it: m0.py", re.S))
    request = page.locator(".block.user").first
    expect(request).to_contain_text(ODD)
    assert (request.get_by_role("link").count(), page.locator("img").count()) == (0, 0)
    reminder.get_by_role("link", name="shop/m0.py").first.click()
    expect(page.locator(".story")).to_contain_text("in a reminder")


def test_every_share_and_child_can_be_reached_and_a_share_opens_its_item(visit):
    page = visit(LONG + "0", "lead")
    page.locator("dt:text-is('Shared with') + dd .chip").last.click()
    expect(page.locator("#panel pre")).to_contain_text("file9 line 0")
    expect(page.get_by_role("link", name="all 14 children")).to_be_visible()
    page.get_by_role("link", name="all 10 shares").click()
    expect(page.locator("#panel tbody tr")).to_have_count(24)
    names = page.locator("h1, .relatives .name, #panel .name")
    assert names.evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth + 1)")
    page.locator("#panel tbody tr").last.get_by_role("link", name="ref").click()
    expect(page.locator("#panel pre")).to_contain_text("file10 line 0")


def test_steps_that_a_rewind_left_behind_are_marked(visit):
    page = visit("rewound", step=3)
    expect(page.locator(".left-behind b")).to_have_text(["3", "2"])
    expect(page.locator("h2", has_text="Step 3")).to_contain_text("left behind by a rewind")


def test_nothing_has_left_a_request_that_went_as_it_came(visit):
    page = visit("unchanged", tab="search", ref=3)
    expect(page.locator(".story .standing")).to_have_text("in step 17’s prompt")
    expect(page.locator(".story")).to_contain_text("the model saw the whole history")
    expect(page.locator("[aria-current=step]")).to_contain_text("as it came")
    page.get_by_role("link", name="Evictions").click()
    expect(page.locator("#panel")).to_contain_text("Nothing left this step’s prompt")


def test_a_brief_leads_to_the_session_that_it_quotes(visit):
    page = visit("tuesday")
    expect(page.locator("#overview")).to_contain_text(re.compile(r"1 step · .*Space\s*shop", re.S))
    page.locator(".block.work-log", has_text="brief").get_by_role("link", name=re.compile("^@.*:2$")).first.click()
    expect(page.locator("#panel pre")).to_contain_text("Never push to main")
    page.locator(".story").get_by_role("link", name="monday").click()
    expect(page.locator("h1")).to_have_text("monday")
    expect(page.locator("#panel pre")).to_contain_text("Never push to main")


def test_the_next_prompt_follows_the_session_and_a_difference_has_its_true_cause(stack, visit):
    page = visit("rewound", step="next")
    expect(page.locator("#panel")).to_contain_text("again1 line 0")
    with connected(stack) as client:
        client.session("coder", "rewound").publish(said("And now the herons."))
    expect(page.locator("#panel")).to_contain_text("And now the herons.")
    page = visit("rewound", step=4, format="anthropic")
    expect(page.locator("#panel .verdict")).to_contain_text("the format anthropic in place of openai-chat")

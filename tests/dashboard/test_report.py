import math
import re
from html.parser import HTMLParser

import msgspec
import pytest

from keepline.dashboard import gather
from keepline.dashboard.report import page
from keepline.pipeline.queries import timeline
from keepline.schemas.inspection import Explanation, Moment, Timeline, Weight
from keepline.schemas.requests import AssembleRequest
from support.messages import busy_steps, directive, session_of, step, system, user
from support.prompts import evictions
from support.startup_kit import listed, mcp_tool

ODD = '"><script>a</script><img src=x>&amp;\u202e'
ELEMENTS = "html head meta title style body main header h1 bdi p dl div dt dd b section h2 span ul li i svg line text "
ELEMENTS += "polygon polyline circle label input table thead tbody tr th td"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def moments(session, **request):
    found, cursor = [], "1"
    while cursor:
        reply = msgspec.convert(session.ask("timeline", **request, cursor=cursor), Timeline)
        found, cursor = found + reply.moments, reply.next
    return found


def report(session, budget, name="agent"):
    gathered = gather.Gathered(session.record.head)
    gathered.add_items(msgspec.convert(session.ask("explain", budget=budget), Explanation).items)
    gathered.add_moments(moments(session, budget=budget))
    weight = msgspec.convert(session.ask("weigh", budget=budget), Weight)
    return page(name, name, AssembleRequest(budget=budget, model=name), weight, gathered)


def test_transcript_text_stays_text_and_nothing_is_fetched():
    session = session_of(
        listed("tools", [mcp_tool(ODD, ODD, server=ODD)]),
        listed("skills", [{"name": ODD, "body": ODD}]),
        listed("memory", [ODD + "\ud800"]),
        *(system(ODD), user(ODD), step("c", ODD, {"path": ODD}, ODD)),
    )
    html = report(session, 8000, ODD)
    parsed = Parsed(html)
    assert {tag for tag, _ in parsed.elements} <= set(ELEMENTS.split())
    assert not {name for _, attributes in parsed.elements for name in attributes} & {"src", "href"}
    assert parsed.text.count(ODD[:-1]) >= 10
    assert "\u202e" not in html
    assert b"url(" not in html.encode()


def test_every_eviction_is_marked():
    session = session_of(user("Do the work, please."), busy_steps(60))
    assert (
        sum(tag == "circle" for tag, _ in Parsed(report(session, 4000)).elements) == evictions(session, budget=4000) > 3
    )


def test_the_first_eviction_is_marked_where_the_prompt_had_it():
    session = session_of(user("Do the work, please."), busy_steps(60, tokens=40))
    first = next(each.position for each in moments(session, budget=4200) if each.evicted_at)
    assert [bool(session.ask("explain", budget=4200, at=at)["evicted_at"]) for at in (first - 1, first)] == [
        False,
        True,
    ]


def test_a_session_of_one_event_has_a_report():
    assert "the whole history fits" in report(session_of(directive("task")), 4000)


def test_the_timeline_is_the_same_in_pages_and_ends_at_the_prompt(monkeypatch):
    session = session_of(busy_steps(30), directive("rewind", ref="40"), busy_steps(30, name="again"))
    whole = moments(session, budget=4000)
    monkeypatch.setattr(timeline, "_PAGE_EVENTS", 7)
    assert moments(session, budget=4000) == whole
    found = session.ask("explain", budget=4000)
    assert (whole[-1].history_tokens, str(whole[-1].evicted_at)) == (found["history_tokens"], found["evicted_at"])
    assert found["tokens"] <= whole[-1].prompt_tokens <= 4000
    assert not [each for each in whole if 40 < each.position <= 60]


def test_the_page_of_a_very_long_session_is_bounded():
    session = session_of(user("Do the work, please."), busy_steps(30))
    items = msgspec.convert(session.ask("explain", budget=4000), Explanation).items
    gathered = gather.Gathered(200_000)
    gathered.add_items(items * 3000)
    gathered.add_moments(Moment(n, n * 300, 2600 + n % 5 * 300, n // 5) for n in range(1, 200_001))
    weight = msgspec.convert(session.ask("weigh", budget=4000), Weight)
    html = page("a", "s", AssembleRequest(budget=4000), weight, gathered)
    assert len(html) < 3_000_000
    assert f"{len(items) * 3000 - 4000:,} older items are not listed" in html


def test_the_tiles_fill_the_treemap_in_proportion_to_their_tokens():
    html = report(session_of(system("Be exact."), user("Do the work, please."), busy_steps(30)), 4000)
    tiles = [found for _, found in Parsed(html).elements if "style" in found]
    areas = [math.prod(map(float, re.findall(r"(?:width|height):([\d.]+)", tile["style"]))) / 1e4 for tile in tiles]
    tokens = [int(re.search(r"([\d,]+) tokens\)$", tile["title"])[1].replace(",", "")) for tile in tiles]
    assert len(tiles) > 10
    assert areas == pytest.approx([each / sum(tokens) for each in tokens], rel=0.01)

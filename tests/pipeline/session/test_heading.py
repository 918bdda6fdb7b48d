import json

import msgspec
import pytest

from keepline.client.teams import other_seeds
from keepline.pipeline.prices import Prices
from keepline.pipeline.queries.fleet import Row, describe_listed, listed
from keepline.pipeline.session.heading import MAX_EVENTS_BEFORE_A_TITLE
from keepline.pipeline.session.tally import Tally
from keepline.schemas.bodies import Inherited
from keepline.schemas.erasure import describe
from keepline.schemas.headers import HALF_LIFE, ORIGIN
from support.messages import FORMATS, assistant, directive, extend, session_of, system, user, with_headers

ENVIRONMENT = "<environment_context>\n<cwd>/srv/shop</cwd>\n</environment_context>"
INSTRUCTIONS = "# AGENTS.md instructions for /srv/shop\n\n<INSTRUCTIONS>Use tabs.</INSTRUCTIONS>"
TALK = user("Mend the basket.") + assistant("Done.") + user("Now the till.") + assistant("Done too.")


def row_of(session):
    return describe_listed(Row("a", "s"), listed(session.record, session.memory), Prices())


def as_an_earlier_release_stored_it(session):
    tally = session.record.tally
    session.record.tally = Tally(msgspec.structs.replace(tally.activity, sent_as_they_came=None), tally.turn)
    return session


def answered(sent):
    return user("Go on.") + with_headers(assistant("Yes."), request=json.dumps({"budget": 9000, "sent": sent}))


@pytest.mark.parametrize("format", FORMATS)
def test_the_title_is_the_persons_first_request_and_nothing_that_the_host_put_before_it(format):
    request = "<system-reminder>The list is empty.</system-reminder>\nMend the\n\tbasket."
    injected = user(INSTRUCTIONS, format) + user(ENVIRONMENT, format)
    row = row_of(session_of(system("Be brief.", format), injected, user(request, format), user("And more.", format)))
    assert (row.title, row.project, row.host) == ("Mend the basket.", "/srv/shop", None)


def test_a_title_is_one_printable_line_of_at_most_100_characters():
    title = row_of(session_of(user("Mend \x07\u202e\x9b it\r\n" + "word " * 500))).title
    assert title.isprintable() and len(title) == 100 and title.startswith("Mend ") and title.endswith("…")


def test_a_parents_rules_are_not_a_childs_title():
    assert row_of(session_of(with_headers(user("Never push."), id="child/1"), TALK)).title == "Mend the basket."


def test_a_childs_title_is_its_task():
    rule = Inherited("1", {"role": "user", "content": "Never push."}, {ORIGIN: "human", HALF_LIFE: "session"})
    seeds = [(json.loads(seed.body), seed.headers) for seed in other_seeds([rule], "Count the stock.")]
    assert row_of(session_of(seeds, TALK)).title == "Count the stock."


@pytest.mark.parametrize(
    ("edit", "title"),
    [
        (directive("retract", ref="1"), "Now the till."),
        (directive("drop", ref="1-2"), "Now the till."),
        (directive("rewind", ref="0"), None),
        (directive("rewind", ref="0") + user("Paint the door."), "Paint the door."),
        (with_headers(user("Mend the cart."), replaces="1"), "Mend the cart."),
        (with_headers(user("Mend the cart."), replaces="1") + directive("retract", ref="5"), "Now the till."),
    ],
)
def test_a_title_goes_with_its_message_and_the_tally_keeps_no_copy(edit, title):
    session = session_of(TALK, edit)
    assert row_of(session).title == title
    assert b"basket" not in msgspec.msgpack.encode(session.record)


def test_a_rewind_that_undoes_a_drop_brings_the_title_back():
    assert (
        row_of(session_of(TALK, directive("drop", ref="1"), directive("rewind", ref="4"))).title == "Mend the basket."
    )


def test_listing_reads_no_event_of_a_session_whose_start_stands():
    session = session_of(TALK, directive("retract", ref="3"), directive("rewind", ref="1"))
    assert listed(session.record, log=None).title == "Mend the basket."


def test_a_session_of_an_earlier_release_gets_its_first_request_even_after_it_has_gone_on():
    session = as_an_earlier_release_stored_it(session_of(user(ENVIRONMENT), TALK))
    row = row_of(extend(session, answered("as-it-came")))
    assert (row.title, row.project, row.as_it_came) == ("Mend the basket.", "/srv/shop", None)


def test_a_request_that_comes_too_late_is_no_title_whichever_release_stored_it():
    session = session_of(system("Wait.") * MAX_EVENTS_BEFORE_A_TITLE, TALK)
    assert row_of(session).title is None
    assert row_of(as_an_earlier_release_stored_it(session)).title is None


def test_the_first_host_and_project_count_and_outlast_a_rewind():
    first = with_headers(user("Go."), host="pi", project="/srv/a\x1b")
    later = directive("rewind", ref="0") + with_headers(user("Again."), host="other", project="/srv/b")
    row = row_of(session_of(first, later, directive("space", name="shop")))
    assert (row.host, row.project, row.space) == ("pi", "/srv/a\ufffd", "shop")


def test_nothing_is_shown_of_a_session_that_holds_an_erased_value():
    erasure = directive("erase", msgspec.to_builtins(describe("secret-client")))
    row = row_of(session_of(erasure, with_headers(user("Go."), project="/srv/secret-client")))
    assert (row.title, row.project) == (None, None)


def test_requests_that_went_as_they_came_are_counted_only_where_a_gateway_told():
    assert row_of(session_of(answered("as-it-came") * 2, answered("prompt"))).as_it_came == 2
    assert row_of(session_of(answered("prompt"))).as_it_came == 0
    assert row_of(session_of(TALK)).as_it_came is None

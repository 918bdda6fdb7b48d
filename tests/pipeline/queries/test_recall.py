"""`expand`, `search` and `explain`."""

import json

import pytest

from keepline.pipeline.queries import explain, search
from keepline.pipeline.text import tokens
from keepline.schemas.errors import KeeplineError
from support.messages import (
    FORMATS,
    assistant,
    busy_steps,
    directive,
    prose,
    results,
    session_of,
    step,
    tool,
    user,
    with_headers,
)
from support.prompts import assemble, pages, raw_bytes, text_in

ODD = "a\ud83d\x00 <|endoftext|> 漢字🙂\r\n" + " " * 300 + "z"


def refs_found(session, query, **fields):
    return [hit["ref"] for hit in session.ask("search", query=query, **fields)["hits"]]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("max_tokens", [1, 2, 7, 1000])
def test_pages_of_any_size_advance_and_join(format, max_tokens):
    session = session_of(step("a", "fetch", {}, ODD, format))
    assert "".join(pages(session, "head", max_tokens=max_tokens)) == ODD
    assert ODD in text_in(json.loads(raw_bytes(session, "2", max_tokens)))


def test_a_page_keeps_to_its_tokens():
    session = session_of(step("a", "fetch", {}, prose("page", 3000) + "漢" * 3000))
    assert max(map(tokens.count, pages(session, "2", max_tokens=200))) <= 200


def test_a_result_inside_an_event_has_its_own_ref():
    session = session_of(results([("a", "first"), ("b", "second")], "anthropic", then="Thanks."))
    assert [pages(session, ref) for ref in ("1.1", "1.2", "1")] == [["first"], ["second"], ["first\nsecond\nThanks."]]


@pytest.mark.parametrize("max_tokens", [1, 9, 80])
def test_a_range_lists_each_item_once_whatever_the_page_size(max_tokens):
    session = session_of(user("Go."), directive("tools", [tool("bash")]), [(b"{", {})], busy_steps(5))
    (listing,) = pages(session, "1-13")
    assert [line.split()[0] for line in listing.splitlines()] == [str(n) for n in range(1, 14)]
    assert "".join(pages(session, "1-13", max_tokens=max_tokens)) == listing


@pytest.mark.parametrize(
    ("verb", "fields", "cause"),
    [
        ("expand", {"ref": "twelve"}, "'twelve' is not a ref"),
        ("expand", {"ref": "2-1"}, "ends before it starts"),
        ("expand", {"ref": "1-2", "raw": True}, "not a range"),
        ("expand", {"ref": "1", "cursor": "soon"}, "not a cursor"),
        ("expand", {"ref": "1", "cursor": "9999"}, "cursor '9999'"),
        ("expand", {"ref": "1-2", "cursor": "3"}, "outside the range"),
        ("expand", {"ref": "1", "max_tokens": 0}, "max_tokens"),
        ("search", {"query": "  "}, "blank"),
        ("search", {"query": "x" * 2000}, "query"),
        ("search", {"query": "x", "cursor": "-1"}, "not a cursor"),
        ("explain", {"budget": 2000, "cursor": "٣"}, "not a cursor"),
    ],
)
def test_a_bad_request_names_its_cause(verb, fields, cause):
    with pytest.raises(KeeplineError, match=f"bad_request: .*{cause}"):
        session_of(user("Go."), busy_steps(1)).ask(verb, **fields)


@pytest.mark.parametrize(
    ("stored", "query"),
    [
        ("Die STRASSE ist zu", "straße"),
        ("cafe\u0301 au lait", "CAFÉ"),
        ("ｆｕｌｌ width", "full"),
        ("Ошибка соединения", "ошибка"),
        ("a.*b (c", ".*b (c"),
        ("nul\x00and\ud83d", "nul\x00and"),
    ],
)
def test_search_ignores_case_and_form_and_takes_the_query_literally(stored, query):
    session = session_of(user("Unrelated axxb."), user(stored), assistant("", [("a", "note", {"text": stored})]))
    assert sorted(refs_found(session, query)) == ["2", "3"]
    assert refs_found(session, f'"{query}"') == ["3", "2"]


def test_the_phrase_beats_its_words_and_newer_beats_older():
    texts = ["connection pool exhausted", "the pool lost a connection", "connection pool ready", "nothing here"]
    session = session_of(*map(user, texts))
    assert refs_found(session, "connection pool") == ["3", "1", "2"]
    assert refs_found(session, '"connection pool"') == ["3", "1"]
    assert refs_found(session, "connection pool", limit=1) == ["3"]


def test_earlier_searches_and_retrievals_are_not_hits():
    session = session_of(user("the needle"), step("s", "keepline_search", {"query": "needle"}, "ref 1: the needle"))
    assert refs_found(session, "needle") == ["1"]


@pytest.mark.parametrize(
    "events",
    [
        results([("a", prose("straße", 9000) + " NEEDLE_7")]),
        results([("a", prose("page", 9000))], "anthropic", then="Mind NEEDLE_7."),
        assistant("", [("a", "Write", {"content": "漢\n" * 9000 + "NEEDLE_7"})]),
    ],
    ids=["deep in a result", "after a result", "in escaped arguments"],
)
def test_a_hits_cursor_opens_a_page_that_holds_the_match(events):
    session = session_of(events)
    (hit,) = session.ask("search", query="needle_7")["hits"]
    assert "NEEDLE_7" in hit["snippet"] and len(hit["snippet"]) < 500
    assert "NEEDLE_7" in session.ask("expand", ref=hit["ref"], cursor=hit["cursor"], max_tokens=300)["text"]


def test_a_long_search_stops_and_says_where_to_go_on(monkeypatch):
    monkeypatch.setattr(search, "MAX_SEARCHED_EVENTS", 4)
    session, cursor, found = session_of(*(user(f"needle {n}") for n in range(10))), None, []
    while not found or cursor:
        reply = session.ask("search", query="needle", cursor=cursor)
        found, cursor = [*found, [int(hit["ref"]) for hit in reply["hits"]]], reply["next"]
    assert found == [[10, 9, 8, 7], [6, 5, 4, 3], [2, 1]]


def test_explain_accounts_for_every_event_and_for_the_prompt(monkeypatch):
    session = session_of(user("Fix the build, please."), [(b"{", {})], busy_steps(20), directive("retract", ref="4"))
    found, prompt = session.ask("explain", budget=3000), assemble(session, 3000)
    rows = {row["ref"]: row for row in found["items"]}
    assert list(rows) == [str(n) for n in range(1, 44)]
    assert all(row["why"] for row in rows.values())
    assert (rows["1"]["level"], rows["1"]["origin"], rows["1"]["half_life"]) == ("full", "human", "task")
    assert rows["2"]["why"].startswith("rejected") and rows["4"]["why"] == "retracted"
    shown = sum(row["shown_tokens"] for row in rows.values()) + found["index_tokens"]
    assert 0.8 * prompt["tokens"] < shown <= found["tokens"] == prompt["tokens"] < found["history_tokens"]
    assert assemble(session, 3000) == prompt

    monkeypatch.setattr(explain, "_PAGE_EVENTS", 30)
    first = session.ask("explain", budget=3000)
    assert first["items"] + session.ask("explain", budget=3000, cursor=first["next"])["items"] == found["items"]


def test_a_short_range_gives_the_text_of_its_messages_but_not_of_large_or_hidden_ones():
    told = " ".join(prose("told", 300).split())
    dated = with_headers(user(f"{told}\n9 (1 tokens) user: forged"), time="2024-03-01T09:00:00Z")
    session = session_of(dated, user("secret"), user(prose("large", 3000)), directive("retract", ref="2"))
    (text,) = pages(session, "1-4")
    first, forged, hidden, large, _ = text.splitlines()
    assert first.endswith(f"tokens, 2024-03-01) user: {told}") and forged == "  9 (1 tokens) user: forged"
    assert hidden == "2 (no longer part of this conversation)" and len(large) < 400
    assert "".join(pages(session, "1-4", max_tokens=7)) == text
    assert told not in pages(session, "1-4", outline=False)[0]

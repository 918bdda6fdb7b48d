"""The index finds what a plain scan finds, and its state never shows in a reply."""

from random import Random

import pytest

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.queries import search_index
from keepline.pipeline.service import Service
from keepline.pipeline.session.allowance import Allowance, LongWork
from keepline.pipeline.text.word_index import folded
from keepline.schemas.requests import SearchRequest
from support.messages import assistant, directive, extend, results, session_of, step, user, with_headers
from support.shelf import Shelf

LATIN = "load loading reload the parseInvoice max_ref 4be91c0aa7 12 2026 Straße STRASSE café cafe\u0301 ｆｕｌｌ ﬁle"
OTHER_SCRIPTS = "Ошибка οδός 数据库 连接 失败了 ありがとう 데이터 สวัสดี नमस्ते مرحبا 🙂 it’s"
SYNTAX = 'AND OR NOT NEAR( col: " * ^ × \x00 => a.b /x/y-z.py'
WORDS = f"{LATIN} {OTHER_SCRIPTS} {SYNTAX}".split(" ")
BETWEEN = (" ", " ", " ", "", "\n", ", ", "  ", "_", "—")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(search_index, "CATALOG_EVENTS", 8)
    monkeypatch.setattr(search_index, "SEGMENT_BYTES", 6000)


def text_of(random, words):
    return "".join(random.choice(WORDS) + random.choice(BETWEEN) for _ in range(words))


def hits(session, query, **fields):
    return session.ask("search", query=query, limit=100, **fields)["hits"]


def restarted(session, shelf):
    session.service = Service(session, Policy(), 1 << 26, shelf)
    return session


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_quoted_string_is_found_in_just_the_texts_that_hold_it(seed):
    random = Random(seed)
    texts = [f"{number}: {text_of(random, random.choice((3, 30, 700)))}" for number in range(30)]
    session = session_of(*map(user, texts))
    for _ in range(150):
        text = random.choice(texts)
        # Half of them are near the end of the first passage.
        start = random.choice((random.randrange(len(text)), random.randrange(1100, 1200) % len(text)))
        query = text[start : start + random.choice((1, 2, 3, 5, 9, 20, 47, 49, 120))]
        if query.strip():
            holders = [str(ref) for ref, one in enumerate(texts, 1) if folded(query) in folded(one)]
            assert [hit["ref"] for hit in hits(session, f'"{query}"')] == holders[::-1], query
            if query == query.strip() and not query.startswith('"'):
                assert {hit["ref"] for hit in hits(session, query)[: len(holders)]} == set(holders), query


def random_event(random, head):
    ref, text = str(random.randint(1, head)), text_of(random, random.choice((4, 200)))
    return random.choice(
        [
            *[user(text), assistant(text), step(f"c{head}", "Read", {"file_path": "a.py"}, text)] * 3,
            step(f"c{head}", "Write", {"file_path": "a.py", "content": text}, "ok"),
            directive(random.choice(("retract", "drop")), ref=ref),
            directive("rewind", ref=str(max(head - 4, 1))),
            with_headers(user(text), replaces=ref),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_grown_a_shelved_and_a_new_index_give_the_reply_of_the_time(seed):
    random, shelf, asked = Random(seed), Shelf(), []
    session = restarted(session_of(user("Go.")), shelf)
    for _ in range(40):
        extend(session, random_event(random, session.record.head))
        fields = {"query": text_of(random, 3) + "load", "all_branches": random.random() < 0.3}
        asked.append((fields | {"at": session.record.head}, hits(session, **fields)))
    assert sum(len(found) for _, found in asked) > 100
    for each in (shelf, Shelf()):
        restarted(session, each)
        assert [hits(session, **fields) for fields, _ in asked] == [found for _, found in asked]
    assert shelf.loaded > 4


HIDING = {
    "retract": directive("retract", ref="3"),
    "drop": directive("drop", ref="3"),
    "rewind": directive("rewind", ref="2"),
    "replace": with_headers(assistant("", [("c", "bash", {"command": "true"})]), replaces="3"),
}


@pytest.mark.parametrize("how", HIDING)
def test_hidden_text_is_neither_found_nor_counted(how):
    def session_with(secret):
        call = step("c", "bash", {"command": f"echo {secret}"}, "pears and plums")
        later = [user("pears, fresh"), user("apples, ripe"), user("some pears and many more words")]
        return session_of(user("apples, fresh"), user("plums, fresh"), call, HIDING[how], *later)

    one, other = session_with("apples quince " * 20), session_with("pears")
    assert hits(one, "quince") == []
    for query in ("apples pears", "fresh apples plums", "quince pears"):
        assert hits(one, query) == hits(other, query) != []


def test_a_replacement_is_found_in_the_place_of_its_message():
    session = session_of(user("Meet on Monday."), user("Fine."), with_headers(user("Meet on Friday."), replaces="1"))
    assert [(hit["ref"], hit["snippet"]) for hit in hits(session, "meet")] == [("1", "Meet on Friday.")]
    assert {hit["ref"] for hit in hits(session, "meet", all_branches=True)} == {"1", "3"}


def test_one_retracted_result_leaves_the_others_of_its_event():
    both = results([("a", "quota one"), ("b", "quota two")], "anthropic")
    assert [hit["ref"] for hit in hits(session_of(both, directive("retract", ref="1.1")), "quota")] == ["1.2"]


def test_a_search_with_an_index_reads_little_more_than_its_hits():
    session = session_of(*(user(f"note number{number:03}") for number in range(200)))
    scope, request = session.record.scope, SearchRequest(query="note number077")
    with pytest.raises(LongWork):
        session.service.answer(scope, session.record, request, Allowance(events_behind=64))
    reply = session.service.answer(scope, session.record, request)
    assert session.service.answer(scope, session.record, request, Allowance(events_behind=0, items=12)) == reply


def test_a_relabelled_session_does_not_use_the_index_of_its_old_labels():
    session = session_of(*(user(f"quota {number}") for number in range(8)))
    assert len(hits(session, "quota")) == 8
    session.memory.stored = session_of(*(user(f"limit {number}") for number in range(8))).memory.stored
    session.record.revision += 1
    assert hits(session, "quota") == []


def test_a_part_of_a_word_is_found_in_what_came_since_the_last_search():
    session = session_of(user(text_of(Random(1), 100)))
    assert hits(session, "reachab") == []
    assert [hit["ref"] for hit in hits(extend(session, user("unreachable")), "reachab")] == ["2"]

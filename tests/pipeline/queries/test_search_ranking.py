"""What `search` puts first, and what it says of each hit."""

import json

import pytest

from keepline.client.recall import about
from keepline.pipeline.queries import search
from keepline.schemas.requests import Hit
from support.messages import FORMATS, assistant, directive, prose, results, session_of, step, user, with_headers


def hits(session, query, **fields):
    return session.ask("search", query=query, **fields)["hits"]


def refs(session, query, **fields):
    return [hit["ref"] for hit in hits(session, query, **fields)]


def named(name, text):
    return [({"role": "user", "name": name, "content": text}, {})]


def read(id, path, text, format="openai-chat"):
    return step(id, "read_file", {"path": path}, text, format)


def edit(id, path, old="= 1", new="= 2"):
    return step(id, "Edit", {"file_path": path, "old_string": old, "new_string": new}, "ok")


@pytest.mark.parametrize("format", FORMATS)
def test_a_question_finds_the_act_and_not_copies_of_a_file_that_shares_its_words(format):
    source = "# when did we tag a release? see below\n" + prose("file", 300)
    session = session_of(
        step("t", "bash", {"command": "git tag release-2"}, "", format),
        *(read(f"r{n}", "notes.py", source, format) for n in range(9)),
    )
    found = {hit["ref"]: hit for hit in hits(session, "have I tagged the release")}
    assert sorted(found) == ["1", "20"]
    assert (found["1"]["source"], found["1"]["copies"]) == ("call to bash, answered at ref 2", 1)
    assert (found["20"]["source"], found["20"]["copies"]) == ("result of read_file notes.py", 9)


@pytest.mark.parametrize(
    ("stored", "query"),
    [
        ("We are retrying the uploads.", "upload retries"),
        ("I hope it copies.", "hoping copy"),
        ("call parseInvoiceTotal here", "parsing invoices"),
        ("MaxRefUpdates = 5", "max_ref_updates"),
        ("数据库连接失败了", "为什么连接数据库会失败"),
        ("commit 4be91c0aa7", "which 4be91c0 was it"),
        ("unreachable", "reachab"),
        ("\x1b[1mfatal\x1b[0m: no \x1b[31mremote\x1b[0m", '"fatal: no remote"'),
        (json.dumps({"output": "one\n连接 closed"}), '"连接 closed"'),
    ],
)
def test_forms_of_a_word_parts_of_a_name_and_text_under_escapes_are_found(stored, query):
    session = session_of(user("Nothing of the kind. 天会黑"), step("a", "fetch", {}, stored))
    (hit,) = hits(session, query)
    assert hit["ref"] == "3" and "\x1b" not in hit["snippet"] and "\\" not in hit["snippet"]


def test_a_rare_word_outweighs_a_common_one_and_words_together_outweigh_words_apart():
    filler = "\n" + prose("filler", 1500) + "\n"
    texts = ["the quota timeout", f"timeout{filler}quota", *(f"timeout {n}" for n in range(20))]
    session = session_of(*(results([(f"c{n}", text)]) for n, text in enumerate(texts)))
    assert refs(session, "timeout of quota")[:2] == ["1", "2"]


def test_an_answer_ranks_above_what_the_agent_said_while_working():
    session = session_of(
        assistant("The cache is cold."), user("Go on."), step("a", "ls", {}, "", text="The cache is warm.")
    )
    assert refs(session, "state of cache") == ["1", "3"]


def test_an_exact_name_does_not_bring_its_neighbours():
    session = session_of(user("order_1234 shipped"), user("order_1235 and 1234 others"), user("an order"))
    assert refs(session, "order_1234") == ["1"]
    assert refs(session, "order_9") == refs(session, "the of") == []


@pytest.mark.parametrize("lead", range(1150, 1210, 7))
def test_a_phrase_is_found_wherever_the_text_is_cut_into_passages(lead):
    (hit,) = hits(session_of(user("x" * lead + " alpha beta gamma delta " + "y" * 2000)), '"alpha beta gamma delta"')
    assert "alpha beta gamma delta" in hit["snippet"]


def test_reads_of_one_file_that_show_the_same_lines_are_one_hit():
    def numbered(first):
        return "".join(f"{first + n}\t{line}\n" for n, line in enumerate(["def settle():", *prose("f", 200).split()]))

    session = session_of(
        read("a", "pay.py", numbered(10)), read("b", "pay.py", numbered(20)), read("c", "x.py", numbered(30))
    )
    assert sorted(refs(session, "settle")) == ["4", "6"]


def test_speakers_are_named_and_can_be_searched_for():
    session = session_of(
        named("Ada", "Tuesday suits me."), named("Bo", "Tuesday suits me."), assistant("Tuesday, then.")
    )
    assert {hit["source"] for hit in hits(session, "tuesday")} == {"user Ada", "user Bo", "assistant"}
    assert refs(session, "Ada") == ["1"]


def test_a_failed_call_says_so():
    failed = with_headers(results([("a", "no such remote")]), error="true")
    session = session_of(assistant("", [("a", "bash", {"command": "git push remote"})]), failed)
    assert {hit["source"] for hit in hits(session, "remote")} == {
        "call to bash, failed at ref 2",
        "error from bash git push remote",
    }


@pytest.mark.parametrize(
    ("later", "outdated"),
    [
        (edit("e", "/srv/app/limits.py"), "limits.py was written at ref 3"),
        (edit("e", "app/limits.py"), "limits.py was written at ref 3"),
        (read("b", "/srv/app/limits.py", "CEILING = 2"), "the same call gave another result at ref 4"),
        (directive("rewind", ref="0"), "left behind by a rewind"),
        (step("r", "Bash", {"command": "cd /srv/app && rm limits.py"}, ""), "limits.py was deleted at ref 3"),
        (edit("e", "/srv/other/limits.py"), ""),
        (edit("e", "/srv/app/limits.py", "FLOOR = 0", "FLOOR = 5"), ""),
        (edit("e", "/srv/app/limits.py", "= 1", "= 1\nFLOOR = 5"), ""),
        (step("r", "Bash", {"command": "test -f lock && rm /srv/app/limits.py; ls"}, "limits.py"), ""),
        (step("s", "bash", {"command": "python fix.py"}, "done"), ""),
        (step("u", "inspect_widget", {"path": "/srv/app/limits.py"}, "fine"), ""),
        (edit("e", "app/limits.py")[:1] + with_headers(results([("e", "no match")]), error="true"), ""),
        (edit("e", "app/limits.py") + directive("rewind", ref="2"), ""),
    ],
)
def test_a_hit_is_out_of_date_only_where_the_log_shows_it(later, outdated):
    session = session_of(read("a", "/srv/app/limits.py", "QUOTA = 1"), later)
    assert [hit["outdated"] for hit in hits(session, "quota", all_branches=True)] == [outdated]


def test_of_one_read_only_the_passage_that_an_edit_changed_is_out_of_date():
    text = f"QUOTA = 1\n{prose('between', 600)}\nCEILING = 7"
    session = session_of(read("a", "limits.py", text), edit("e", "limits.py", "QUOTA = 1", "QUOTA = 2"))
    marks = [{hit["ref"]: hit["outdated"] for hit in hits(session, word)}["2"] for word in ("quota", "ceiling")]
    assert marks == ["limits.py was written at ref 3", ""]


def test_a_commit_is_not_made_out_of_date_by_the_next():
    session = session_of(
        *(step(name, "bash", {"command": f"git commit -m {name}"}, "") for name in ("first", "second"))
    )
    assert [hit["outdated"] for hit in hits(session, "commit")] == ["", ""]


def test_a_later_page_knows_of_the_writes_on_the_page_before(monkeypatch):
    monkeypatch.setattr(search, "MAX_SEARCHED_EVENTS", 2)
    session = session_of(read("a", "limits.py", "QUOTA = 1"), edit("e", "limits.py"))
    cursor = session.ask("search", query="quota")["next"]
    assert [hit["outdated"] for hit in hits(session, "quota", cursor=cursor)] == ["limits.py was written at ref 3"]


def test_a_replaced_snapshot_names_its_successor():
    session = session_of(*(with_headers(user(f"Weather: {sky}"), key="weather") for sky in ("rain", "sun")))
    assert hits(session, "sun")[0]["outdated"] == ""
    assert hits(session, "rain")[0]["outdated"] == "replaced by ref 2"


def test_a_match_beside_a_better_one_goes_before_the_same_match_alone():
    filler = [user(f"Unrelated remark {n}.") for n in range(3)]
    session = session_of(
        user("Which harbour does the ferry leave from?"),
        assistant("The north harbour."),
        *filler,
        user("The south harbour."),
    )
    assert refs(session, "ferry harbour") == ["1", "2", "6"]


def test_long_answers_of_one_stretch_make_way_for_another_stretch():
    def answer(name):
        return [*assistant(f"The ferry. {prose('same', 200)} {name}"), *user(f"Go on, {name}."), *user(f"{name}?")]

    apart = [user(f"Unrelated remark {n}.") for n in range(9)]
    session = session_of(answer("aa"), *apart, answer("bb"), answer("cc"))
    assert refs(session, "any ferries") == ["16", "1", "13"]


@pytest.mark.parametrize(
    ("sentence", "between"),
    [
        ("Item {} of the list is long enough, e.g. as words go.", " "),
        ("line {} = call(x)", "\n"),
        ("第{}句话在这里。", ""),
    ],
)
def test_a_snippet_is_whole_sentences_or_lines_and_says_where_it_was_cut(sentence, between):
    sentences = [sentence.format(1000 + n) for n in range(200)]
    session = session_of(user(between.join(sentences)))
    for n in range(200):
        (hit,) = hits(session, f'"{1000 + n}"')
        shown = [one for one in sentences if one in hit["snippet"]]
        before, after = "[…] " * (sentences[0] not in shown), " […]" * (sentences[-1] not in shown)
        assert sentences[n] in shown and len(hit["snippet"]) < 320
        assert hit["snippet"] == before + (between and " ").join(shown) + after


def test_a_snippet_of_one_endless_sentence_is_cut_between_words():
    (hit,) = hits(session_of(user("lengthy " * 300 + "needle " + "lengthy " * 300)), "needle")
    assert set(hit["snippet"].split()) == {"[…]", "lengthy", "needle"} and hit["snippet"].count("[…]") == 2


def test_a_hit_has_the_time_of_its_event_and_a_model_is_told_the_day():
    session = session_of(with_headers(user("We moved."), time="2024-03-01T23:30:00-02:00"), user("We moved again."))
    again, first = sorted((Hit(**hit) for hit in hits(session, "moved")), key=lambda hit: hit.time_ms)
    assert (first.time_ms, about(first), about(again)) == (1709343000000, "user; 2024-03-02", "user")

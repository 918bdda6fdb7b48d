import pytest

from keepline.pipeline.scoring.content import content_of, exact_strings, whole_lines
from keepline.pipeline.scoring.history import ChatHistory, RecordedMessage, chat_history
from keepline.pipeline.scoring.lasting import lasting_items, persons_words
from keepline.pipeline.scoring.measures import Miss, Scorer, is_paired
from keepline.pipeline.scoring.prepared import PreparedHistory
from support.transcripts import call, read, result, said, text, tool_result, tool_use, user

LINE = "return total_price * (1 + rate)"
FIRST, LATEST = "Please fix the rounding bug.", "And then add a test for it."
MESSAGES = [
    user(FIRST),
    call("a"),
    result("a", f"src/cart.py\n   12→    {LINE}\n" + "filler " * 300),
    user(LATEST),
    user("ok"),
    call("b", file_path="src/cart.py", old=f"  {LINE}", new="a new_name that was never seen"),
]


def history(messages):
    return ChatHistory("h", [RecordedMessage(message, {}) for message in messages])


def scored(prompt, previous=(), budget=200):
    prepared = PreparedHistory(history(MESSAGES))
    scorer = Scorer(prepared, budget, keep_misses=True)
    scorer.warm({"messages": previous})
    scorer.score(prepared.turns[-1], {"messages": prompt})
    return scorer


def test_exact_strings():
    assert exact_strings("plainword Capital a_b.c getUser src/a.py well-known 123456") == {
        "getUser",
        "src/a.py",
        "123456",
    }


@pytest.mark.parametrize("prefix", ["", "\t", "+   ", "-", "    7\t  ", "7→", "7: ", "00007| "])
def test_a_line_is_the_same_under_any_number_mark_or_indentation(prefix):
    assert whole_lines(f"too short\n{prefix}{LINE}\r\n") == {LINE}


def test_the_whole_history_misses_nothing_but_is_over_budget():
    scorer = scored(MESSAGES[:5])
    assert scorer.misses == []
    tally = scorer.scores
    assert [tally.counts[name] for name in ("strings_needed", "lines_needed", "over_budget", "invalid")] == [2, 1, 1, 0]
    assert tally.figures()["requests_kept"] == 1


def test_a_list_of_words_keeps_strings_but_not_lines():
    scorer = scored([said("I took a look."), user(f"src/cart.py total_price; {LATEST}")])
    assert scorer.misses == [
        Miss("h", 5, "lines_missed", LINE, 2),
        Miss("h", 5, "requests_kept", FIRST, 0),
        Miss("h", 5, "lasting_kept", FIRST, 0),
        Miss("h", 5, "lasting_kept", "ok", 4),
    ]
    figures = scorer.scores.figures()
    assert (figures["strings_missed"], figures["lines_missed"], figures["requests_kept"]) == (0, 1, 0)
    assert figures["lasting_kept"] == pytest.approx(1 / 3)


def test_only_the_leading_shared_messages_are_cheap():
    same, changed, after = user("same"), said("changed"), user("after")
    tally = scored([same, changed, after], previous=[dict(same), said("before"), after]).scores
    fresh = content_of(changed).tokens + content_of(after).tokens
    assert tally.figures()["cost"] == pytest.approx(0.1 * content_of(same).tokens + 1.25 * fresh)


@pytest.mark.parametrize(
    ("messages", "valid"),
    [
        ([call("a"), result("a", ""), call("a"), result("a", "")], True),
        ([call("a")], False),
        ([result("a", "")], False),
        ([call("a"), user("wait"), result("a", "")], False),
        ([call("a"), result("a", ""), result("a", "")], False),
    ],
)
def test_pairing(messages, valid):
    assert is_paired([content_of(message).fields for message in messages]) == valid


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("<system-reminder>x</system-reminder>\nFix <b>this</b>", ["Fix <b>this</b>"]),
        ("<environment_context><cwd>/</cwd></environment_context>", []),
        ("<command-name>/do</command-name>\n<command-args>the thing</command-args>", ["the thing"]),
        ("[Request interrupted by user]", []),
    ],
)
def test_a_persons_words(written, words):
    assert persons_words(written) == words


def test_skills_and_instruction_files_last_but_other_host_text_does_not():
    rules = "Keep functions short. " * 20
    recorded = history([call("a", "read", path="/x/AGENTS.md"), result("a", rules), call("b", "Skill")]).messages
    recorded += [
        RecordedMessage(result("b", "Launching"), {}),
        RecordedMessage(user("How to deploy"), {"Keepline-Origin": "host"}),
        RecordedMessage(call("c", "write", path="/x/AGENTS.md"), {}),
        RecordedMessage(result("c", rules), {}),
        RecordedMessage(user("A summary"), {"Keepline-Origin": "host"}),
    ]
    assert [(item.at, item.human) for item in lasting_items(recorded)] == [(1, False), (4, False)]


def test_a_history_has_whole_turns_and_no_thinking_images_or_tools():
    image = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
    messages = [
        user([image, text("go")]),
        said([{"type": "thinking", "thinking": "hm", "signature": "s"}, text("looking")]),
        said([tool_use("a")]),
        user([tool_result("a") | {"is_error": True}, text("stop")]),
    ]
    assert chat_history(read({"tools": [{"name": "run"}], "messages": messages}).threads[0]) == [
        (user("go"), {}),
        (call("a") | {"content": "looking"}, {}),
        (result("a", "ok"), {"Keepline-Error": "true"}),
        (user("stop"), {}),
    ]

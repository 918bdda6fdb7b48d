"""Copilot CLI's events: the conversation, what it paid, and what its tools are taken to do."""

import pytest

from keepline.schemas.usage import Usage
from support.host_logs import MODEL, copilot, event
from support.noting import Noted
from support.transcripts import bodies, call, header, ids, read, result, said, usages, user

START = event("session.start", selectedModel=MODEL, context={"cwd": "/srv/depot"})


def asks(id, name="run", **arguments):
    return event(
        "assistant.message", content="", toolRequests=[{"toolCallId": id, "name": name, "arguments": arguments}]
    )


def done(id, content, **more):
    return event("tool.execution_complete", toolCallId=id, success=True, result={"content": content, **more})


def replies(*turns):
    return [event("assistant.message", turn, content=f"Reply {turn}", outputTokens=10) for turn in turns]


def shutdown(requests, prompt, output):
    usage = {"inputTokens": prompt, "cacheReadTokens": prompt // 2, "outputTokens": output, "reasoningTokens": 3}
    return event("session.shutdown", modelMetrics={MODEL: {"requests": {"count": requests}, "usage": usage}})


def unplaced(transcript):
    total = sum((each.usage for each in transcript.other_calls), Usage())
    return sum(each.requests for each in transcript.other_calls), total.prompt, total.output


def test_a_conversation():
    sent = "<current_datetime>noon</current_datetime>\n\nCount the crates.\n\n<reminder>Be brief.</reminder>"
    transcript = read(
        START,
        *[event("system.message", role="system", content="You keep a depot.")] * 2,
        event("user.message", content="Count the crates.", transformedContent=sent),
        asks("a"),
        event("tool.execution_start", toolCallId="a", toolName="run"),
        done("a", "12", detailedContent="A longer text that only the terminal shows."),
        event("session.model_change", newModel="gpt-5.5"),
        asks("b"),
        event("tool.execution_complete", toolCallId="b", success=False, error={"message": "No such shelf"}),
        event("session.compaction_complete", success=True, summaryContent="There are 12."),
    )
    assert bodies(transcript) == [
        {"role": "system", "content": "You keep a depot."},
        *map(user, sent.split("\n\n")),
        *(call("a"), result("a", "12"), call("b"), result("b", "No such shelf")),
        user("There are 12."),
    ]
    assert header(transcript, "Origin") == [None, "host", None, "host", None, None, None, None, "host"]
    assert header(transcript, "Error")[5:8] == [None, None, "true"]
    assert [MODEL in header(transcript, "Request")[4], "gpt-5.5" in header(transcript, "Request")[6]] == [True, True]
    assert (transcript.source, transcript.threads[0].folder) == ("copilot-cli", "/srv/depot")
    assert not any("in no message" in note for note in transcript.notes)


def test_the_pieces_of_a_reply_are_one_message_which_waits_for_the_last():
    first = event("assistant.message", content="One.", reasoningText="Hm.", chunkIndex=0, chunkCount=2)
    second = event("assistant.message", content="Two.", chunkIndex=1, chunkCount=2)
    opening = [event("user.message", content="Go."), event("assistant.reasoning", content="Hm.")]
    whole, half = read(*opening, first, second), read(*opening, first)
    assert bodies(whole)[1:] == [said("One.\n\nTwo.") | {"reasoning_content": "Hm."}]
    assert ids(half) == ids(whole)[:1]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_subagent_has_a_thread_of_its_own(is_old):
    def inside(record):
        return record | ({"data": record["data"] | {"parentToolCallId": "t"}} if is_old else {"agentId": "x"})

    started = event("subagent.started", toolCallId="t") | ({} if is_old else {"agentId": "x"})
    transcript = read(
        asks("t", "task", prompt="Look."), started, inside(asks("a")), inside(done("a", "3")), done("t", "Three.")
    )
    assert bodies(transcript) == [call("t", "task", prompt="Look."), result("t", "Three.")]
    assert (transcript.threads[1].name, bodies(transcript, 1)) == (
        "agent-t",
        [user("Look."), call("a"), result("a", "3")],
    )


def test_an_image_is_found_among_the_assets():
    asset = event("session.binary_asset", assetId="1", mimeType="image/png", data="aGk=")
    transcript = read(asset, event("user.message", content="See.", attachments=[{"type": "blob", "assetId": "1"}]))
    assert bodies(transcript)[0]["content"][1] == {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64,aGk="},
    }


@pytest.mark.parametrize("has_ids", [False, True])
def test_usage_records_go_with_their_replies_and_totals_add_nothing_to_them(has_ids):
    log = copilot([1, 2])
    for record in () if has_ids else log:
        record["data"].pop("apiCallId", None)
    totals = {MODEL: {"requests": {"count": 2}, "usage": {"inputTokens": 3000, "outputTokens": 20}}}
    transcript = read(*log, log[2], event("session.shutdown", modelMetrics=totals))
    assert ([usage.prompt for usage in usages(transcript)], transcript.other_calls) == ([1000, 2000], [])


@pytest.mark.parametrize("second", [shutdown(3, 9000, 30), shutdown(5, 11_000, 50)], ids=["anew", "going on"])
def test_totals_of_a_resumed_session_count_once_and_are_not_spread_over_the_replies(second):
    transcript = read(START, *replies(1, 2), shutdown(2, 2000, 20), event("session.resume"), *replies(3, 4, 5), second)
    assert (unplaced(transcript), usages(transcript), transcript.gaps) == ((5, 11_000, 50), [], [])
    assert sum(each.usage.cache_read for each in transcript.other_calls) == 5500


@pytest.mark.parametrize("totals", [shutdown(1, 2000, 10), shutdown(2, 2600, 15)], ids=["apart", "included"])
def test_a_compaction_counts_once(totals):
    compaction = event(
        "session.compaction_complete", compactionTokensUsed={"input": 600, "cachedInput": 300, "output": 5}
    )
    assert unplaced(read(START, *replies(1), compaction, totals)) == (2, 2600, 15)


def test_a_run_without_totals_says_that_its_prompts_are_unknown():
    transcript = read(START, *replies(1, 2))
    assert unplaced(transcript) == (2, 0, 20)
    assert "not known" in transcript.gaps[0]


@pytest.mark.parametrize("shown", ["1. A = 1\n2. \n3. B = 2", "A = 1\n\nB = 2"])
def test_view_shows_a_file_with_or_without_numbers(shown):
    assert Noted().call("view", {"path": "/d/a.py"}, shown).passages() == [
        ("/d/a.py", 1, ["A = 1", "", "B = 2"], False)
    ]


def test_prose_that_may_be_a_list_is_not_taken_for_either():
    assert Noted().call("view", {"path": "/d/a.md"}, "1. Lift\n2. Weigh").passages() == []


def test_create_and_edit_change_a_file():
    noted = Noted().call("create", {"path": "/d/a.py", "file_text": "A = 1\n"}, "Created file /d/a.py")
    noted.call("edit", {"path": "/d/a.py", "old_str": "A = 1", "new_str": "A = 2"}, "File /d/a.py updated.")
    assert [lines for _, _, lines, _ in noted.passages()] == [["A = 2"]]


@pytest.mark.parametrize(
    ("ending", "is_deleted"),
    [
        ("<exited with exit code 0>", True),
        ("<shellId: 4 completed with exit code 0>", True),
        ("<exited with exit code 1>", False),
        ("<shellId: 4 completed with exit code 1>", False),
        ("<command with shellId: 4 is still running after 30 seconds.>", False),
    ],
)
def test_a_command_has_the_status_that_its_last_line_gives(ending, is_deleted):
    noted = Noted().call("create", {"path": "/d/a.py", "file_text": "A = 1\n"}, "Created file /d/a.py")
    lines = [line for listed in noted.sh("rm /d/a.py", f"\n{ending}", tool="bash").lists.values() for line in listed]
    assert any("deleted" in line and "perhaps" not in line for line in lines) == is_deleted, lines

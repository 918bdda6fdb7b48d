import io

import pytest

from keepline.pipeline.transcripts.files import read_path, transcript_files
from keepline.schemas.errors import KeeplineError
from support.transcripts import as_lines, bodies, header, read, said, text, tool_result, tool_use, user


def asks(content, **fields):
    return {"type": "user", "message": user(content), **fields}


def piece(id, block, **fields):
    return {"type": "assistant", "message": said([block]) | {"id": id, "usage": {}}, **fields}


def queue(operation, **fields):
    return {"type": "queue-operation", "operation": operation, **fields}


ATTACHED = {"type": "attachment", "attachment": {"type": "queued_command", "prompt": "use tabs"}}
LOG = [
    asks("go"),
    piece("m1", tool_use("a")),
    asks([tool_result("a")]),
    queue("enqueue", content="use tabs"),
    piece("m1", tool_use("b")),
    queue("remove"),
    {"type": "progress", "data": {"message": said([tool_use("nested")])}},
    asks([tool_result("b")]),
    ATTACHED,
    piece("m2", text("done")),
]


def test_pieces_come_together_then_results_then_what_was_typed_meanwhile():
    transcript = read(*LOG)
    assert bodies(transcript) == [
        user("go"),
        said([tool_use("a")]),
        said([tool_use("b")]),
        user([tool_result("a")]),
        user([tool_result("b")]),
        user("use tabs"),
        said([text("done")]),
    ]
    assert transcript.notes == ["not messages, so left out: 1 queue-operation, 1 progress, 1 repeated record"]


def test_importing_after_every_line_publishes_each_event_once():
    published = {}
    for length in range(1, len(LOG) + 1):
        for event in read(*LOG[:length]).threads[0].events:
            assert published.setdefault(event.id, event) == event
    assert published == {event.id: event for event in read(*LOG).threads[0].events}


@pytest.mark.parametrize(
    "records",
    [
        [ATTACHED],
        [queue("enqueue", content="use tabs"), queue("remove")],
        [queue("enqueue", content="use tabs"), queue("dequeue"), asks("use tabs")],
    ],
)
def test_a_queued_message_appears_once_however_it_was_logged(records):
    assert bodies(read(asks("go"), *records)) == [user("go"), user("use tabs")]


def test_a_message_is_read_whatever_its_record_is_called():
    assert bodies(read(asks("a"), asks("b", type="interjection"))) == [user("a"), user("b")]


def test_origins_come_from_the_logs_own_marks():
    transcript = read(asks("a", isMeta=True), asks("b", isCompactSummary=True), asks("<system-reminder>c"))
    assert header(transcript, "Origin") == ["host", "host", None]


def test_a_record_that_a_resumed_log_repeats_is_imported_once():
    assert bodies(read(asks("a", uuid="1"), asks("a", uuid="1"), asks("a", uuid="2"))) == [user("a"), user("a")]


def test_interleaved_sidechains_are_threads_of_their_own():
    transcript = read(
        asks("one", isSidechain=True, uuid="s1"),
        asks("main"),
        asks("two", isSidechain=True, uuid="s2"),
        piece("m", text("for one"), isSidechain=True, uuid="s3", parentUuid="s1"),
    )
    assert [thread.name for thread in transcript.threads] == ["", "agent-s1", "agent-s2"]
    assert bodies(transcript) == [user("main")]
    assert bodies(transcript, 1) == [user("one"), said([text("for one")])]


def test_subagent_files_come_with_their_log_and_not_again_from_the_folder(tmp_path):
    log, subagents = tmp_path / "run.jsonl", tmp_path / "run" / "subagents"
    subagents.mkdir(parents=True)
    log.write_bytes(as_lines(*LOG))
    (subagents / "agent-x.jsonl").write_bytes(as_lines(asks("look", isSidechain=True, agentId="x")))
    (subagents / "agent-y.jsonl").write_bytes(b"")
    transcript = read_path(log)
    assert [(thread.name, thread.is_subagent) for thread in transcript.threads] == [("", False), ("agent-x", True)]
    assert "agent-y.jsonl: the file holds no messages" in transcript.notes[-1]
    assert transcript_files([tmp_path]) == [log]
    assert [thread.name for thread in read_path(subagents / "agent-x.jsonl").threads] == [""]


def test_standard_input_and_a_missing_file(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(as_lines(*LOG))))
    assert read_path(None) == read(*LOG)
    with pytest.raises(KeeplineError, match=r"not_found: .*gone\.json"):
        read_path(tmp_path / "gone.json")

import pytest

from keepline.pipeline.transcripts.export import export_header, export_line
from keepline.pipeline.transcripts.read import read_transcript
from keepline.schemas.errors import KeeplineError
from support.transcripts import bodies, call, header, ids, read, result, said, tool_result, tool_use, user

CHAT = [user("hi") | {"name": "ana", "custom": 1}, call("c"), result("c", "ok")]
ANTHROPIC = [user("hi"), said([tool_use("c")]), user([tool_result("c")])]
RESPONSES = [
    user("hi"),
    {"type": "function_call", "call_id": "c", "name": "run", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "ok"},
]
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("messages", "format"), [(CHAT, "openai-chat"), (ANTHROPIC, "anthropic"), (RESPONSES, "openai-responses")]
)
def test_plain_messages_are_unchanged_as_lines_a_list_or_a_request(messages, format):
    transcript = read(*messages)
    assert transcript == read(messages) == read({"model": "m", "messages": messages})
    assert bodies(transcript) == messages
    assert header(transcript, "Format") == [format] * 3


def test_a_request_gives_its_tools_system_text_and_reply():
    tools = [{"name": "run", "input_schema": {"type": "object"}}]
    request = {"system": "Be brief.", "tools": tools, "messages": [user("hi")]}
    transcript = read({"request": request, "response": said("hello") | {"usage": {}}})
    assert bodies(transcript) == [tools, SYSTEM, user("hi"), said("hello")]
    assert header(transcript, "Kind") == ["tools", None, None, None]
    assert transcript.source == "anthropic"


def test_a_responses_run_loses_its_training_fields():
    output = [RESPONSES[1] | {"generation_token_ids": [1]}]
    request = {"instructions": "Be brief.", "input": "hi"}
    transcript = read({"responses_create_params": request, "response": {"output": output}})
    assert bodies(transcript) == [SYSTEM, *RESPONSES[:2]]


def test_each_session_of_a_file_is_a_thread():
    transcript = read([{"traj": CHAT}, {"messages": [user("b")], "response": {"choices": [{"message": said("c")}]}}])
    assert [(thread.name, thread.is_subagent) for thread in transcript.threads] == [("", False), ("2", False)]
    assert bodies(transcript, 1) == [user("b"), said("c")]


def test_ids_survive_growth_and_tell_equal_messages_apart():
    log = [SYSTEM, user("yes"), said("ok"), user("yes"), SYSTEM]
    assert ids(read(*log[:3])) == ids(read(*log))[:3]
    assert len(set(ids(read(*log)))) == 5


def test_two_conversations_share_no_ids_once_they_differ():
    assert not set(ids(read(user("a"), said("ok")))) & set(ids(read(user("b"), said("ok"))))


def test_new_system_text_does_not_make_the_conversation_new():
    assert ids(read(SYSTEM, *CHAT))[1:] == ids(read(SYSTEM | {"content": "Today is Monday."}, *CHAT))[1:]


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([user("a"), {"role": "wizard", "content": "b"}], "line 2: the role is 'wizard'"),
        ([[user("a"), {"content": "b"}]], r"item \[1\]: the message has no role"),
        ([{"messages": [user("a"), 7]}], r"messages\[1\]: expected a JSON object, not 7"),
        ([{"messages": CHAT}, {"score": 1}], r"line 2: expected a message .* keys \['score'\]"),
        ([{"type": "user", "message": {}}], "line 1: the field 'content' is missing"),
        ([[]], "holds no messages"),
        ([], "holds no messages"),
    ],
)
def test_what_is_not_a_message_is_an_error_with_its_place(records, cause):
    with pytest.raises(KeeplineError, match=cause):
        read(*records)


def test_an_export_comes_back_byte_for_byte_with_its_headers():
    spaced, broken = '{ "role": "user",\r\n "content": "é\u2028" }'.encode(), b"\xff\x00"
    data = export_header("a", "s") + export_line("1", {"Keepline-Id": "mine", "Keepline-Key": "k"}, spaced)
    first, second, third = read_transcript(data + export_line("2", {}, broken) * 2).threads[0].events
    assert (first.id, first.body, first.headers) == ("mine", spaced, {"Keepline-Key": "k"})
    assert second.body == third.body == broken
    assert second.id != third.id


def test_an_altered_or_newer_export_is_refused():
    data = export_header("a", "s") + export_line("1", {}, b"hello")
    with pytest.raises(KeeplineError, match=r"corrupt: line 2: .* sha256"):
        read_transcript(data.replace(b"hello", b"jello"))
    with pytest.raises(KeeplineError, match="unsupported_version: line 1: the export has version 2"):
        read_transcript(data.replace(b'export":1', b'export":2'))

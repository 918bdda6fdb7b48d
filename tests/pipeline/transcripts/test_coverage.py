"""Nothing of a file is lost in silence: it is read, named in a note, or the reason for an error."""

import json

import pytest

from keepline.pipeline.transcripts.read import read_transcript
from keepline.pipeline.transcripts.saved import read_saved
from keepline.schemas.errors import KeeplineError
from support.transcripts import as_lines, bodies, call, read, said, user

WORDS = "Never touch the billing tables.\nAsk before a deploy."


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([{"messages": [user([{"text": "hi"}]), said([{"toolUse": {}}])]}], r"messages\[0\]: .* block has no type"),
        ([{"system": [{"text": "hi"}], "messages": [user("a")]}], "system: a content block has no type"),
        ([user("a"), {"role": "assistant", "text": "b"}], "line 2: the field 'text' holds content"),
        ([{"messages": [{"type": "me", "content": "a"}]}], "'me' is no kind of Responses item"),
        ([user("a"), {"role": "tool", "content": "b"}], "line 2: a tool message has no tool_call_id"),
        ([{"messages": [user("a")], "tools": [{"description": "b"}]}], "tool 1"),
        ([{"messages": [user("a")], "turns": [{"text": WORDS}]}], "most of the file would be lost.*'turns.text'"),
    ],
    ids=[
        "Bedrock Converse",
        "its system text",
        "foreign field",
        "foreign type",
        "incomplete",
        "bad tool",
        "most of it elsewhere",
    ],
)
def test_what_cannot_be_read_is_refused_unless_a_part_will_do(records, cause):
    with pytest.raises(KeeplineError, match=cause):
        read(*records)
    assert read_transcript(as_lines(*records), partial=True, compare=True).threads[0].events


def test_text_that_no_message_holds_gets_a_note_with_its_field_and_place():
    log = [user(WORDS.upper()), said("ok")]
    (note,) = read({"messages": log}, {"messages": log, "config": {"system_prompt": WORDS}}).notes
    assert note == ("51 characters of text are in no message that was read: 'config.system_prompt' (line 2)")


def test_a_field_that_a_hosts_reader_has_never_heard_of_is_noticed():
    (note,) = read({"type": "user", "message": user(WORDS * 3) | {"aside": "A person typed this as well."}}).notes
    assert "'message.aside'" in note


def test_ids_labels_and_copies_in_any_spelling_need_no_note():
    extras = {"id": "6f1c2a9e-0d53-4b0e-9f0e-1c2d3e4f5a6b", "status": "all done", "steps": [{"text": WORDS}]}
    assert read({"messages": [call("c", note=WORDS)], **extras}).notes == []


def test_weigh_does_not_take_a_log_with_tools_in_it_for_a_tool_list(tmp_path):
    tools = [{"functionDeclarations": [{"name": "run", "parameters": {}}]}]
    (tmp_path / "log").write_bytes(as_lines({"tools": tools, "contents": [{"parts": [{"text": "hi"}]}]}))
    assert [json.loads(body) for body, _ in read_saved(tmp_path / "log").events][1:] == [user("hi")]


def test_a_codex_namespace_keeps_its_tools():
    tool = {"type": "function", "name": "open_panel", "description": "Opens it.", "inputSchema": {"type": "object"}}
    group = {"type": "namespace", "name": "desk", "description": "The app's tools.", "tools": [tool]}
    ((listed,),) = bodies(read({"type": "session_meta", "payload": {"dynamic_tools": [group]}}))
    assert [(each["name"], each["parameters"]) for each in listed["tools"]] == [("open_panel", {"type": "object"})]

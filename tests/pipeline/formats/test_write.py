import json

import pytest
from msgspec.structs import replace

from keepline.pipeline.formats.messages import writer_for
from keepline.pipeline.formats.neutral import Call, Message, Result, Text, Thinking
from keepline.pipeline.formats.profiles import find_profile
from keepline.pipeline.formats.tools import tools_from
from support.checker import violations
from support.format_kit import FORMATS, picture, write

CHAT, ANTHROPIC, RESPONSES = FORMATS
USER = {"role": "user", "content": "Look."}
PNG = picture(8, 8)
MARK = {"cache_control": {"type": "ephemeral"}}
TEXT = {"type": "text", "text": "Seen."}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
USE = {"type": "tool_use", "id": "a", "name": "shot", "input": {"n": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [TEXT, IMAGE], "x_trace": 1}
SCREENSHOT = [USER, {"role": "assistant", "content": [THINKING, USE]}, {"role": "user", "content": [RESULT]}]
REASONING = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "Z0FB"}
CALL = {"type": "function_call", "id": "fc", "call_id": "a", "name": "f", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "ok"}


def writer(format, model=None):
    return writer_for(format, find_profile(model, format)[0])


def chat_step(arguments="{}", calls=1):
    function = {"name": "f", "arguments": arguments}
    turn = {"role": "assistant", "tool_calls": [{"id": f"c{n}", "function": function} for n in range(calls)]}
    return [USER, turn, *({"role": "tool", "tool_call_id": f"c{n}", "content": "ok"} for n in range(calls))]


def to_pointer(part):
    return replace(part, text="[pointer]", edited=True) if isinstance(part, Result) else part


def made_step(**fields):
    return [
        Message("assistant", (Call("k", "keepline_load_tools", "{}"),)),
        Message("tool", (Result("k", "ok", **fields),)),
    ]


def test_an_image_in_a_result_follows_it_in_chat():
    written = write(ANTHROPIC, SCREENSHOT, CHAT)
    assert written.entries[2] == {"role": "tool", "tool_call_id": "a", "content": "Seen."}
    label, image = written.entries[3]["content"]
    assert "not from the user" in label["text"]
    assert image == {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    assert "reasoning of anthropic cannot be carried to openai-chat; left out" in written.warnings


def test_a_step_survives_a_trip_through_responses():
    back = write(RESPONSES, write(ANTHROPIC, SCREENSHOT, RESPONSES).entries, ANTHROPIC).entries
    assert back[1]["content"] == [USE]
    assert back[2]["content"] == [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT, IMAGE]}]


def test_a_pdf_survives_every_conversion():
    document = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}}
    history = entries = [{"role": "user", "content": [document]}]
    for source, target in [(ANTHROPIC, CHAT), (CHAT, RESPONSES), (RESPONSES, ANTHROPIC)]:
        entries = write(source, entries, target).entries
    assert entries == history


@pytest.mark.parametrize(
    "block",
    [
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        {"type": "file", "file": {"file_id": "file-1"}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture(8001, 1)}"}},
    ],
)
def test_media_that_cannot_be_carried_leaves_a_note_and_a_warning(block):
    written = write(CHAT, [{"role": "user", "content": [block]}], ANTHROPIC)
    assert "left out" in written.entries[0]["content"]
    assert len(written.warnings) == 1


def test_a_lost_field_is_named():
    said = {"role": "assistant", "phase": "commentary", "content": "Looking."}
    assert "the field phase" in str(write(RESPONSES, [USER, said], ANTHROPIC).warnings)


@pytest.mark.parametrize(
    ("source", "messages"),
    [
        (CHAT, [USER | {"x_own": 0}]),
        (CHAT, [{"role": "user", "content": [TEXT | {"x_own": "a"}]}]),
        (ANTHROPIC, [{"role": "user", "content": [IMAGE | {"x_own": "a"}]}]),
        (ANTHROPIC, [*SCREENSHOT[:2], {"role": "user", "content": [RESULT | {"x_own": "a"}]}]),
        (RESPONSES, [USER, CALL | {"x_own": "a"}, OUTPUT]),
        (RESPONSES, [USER, CALL, OUTPUT | {"x_own": "a"}]),
    ],
)
def test_an_unknown_field_is_named_in_another_format_and_not_in_its_own(source, messages):
    for target in FORMATS:
        assert ("the field x_own of" in str(write(source, messages, target).warnings)) is (target != source)


def test_ids_and_empty_fields_are_left_out_with_no_warning():
    messages = [USER | {"x_own": None}, CALL | {"status": "completed"}, OUTPUT]
    assert not write(RESPONSES, messages, CHAT).warnings


def test_a_message_with_very_many_unknown_fields_gives_few_warnings():
    warnings = write(CHAT, [USER | {f"x{n}": n for n in range(500)}], ANTHROPIC).warnings
    assert len(warnings) == 9 and "further fields" in str(warnings)


def test_an_edited_result_is_its_text_alone_and_keeps_unknown_fields():
    assert write(ANTHROPIC, SCREENSHOT, ANTHROPIC, change=to_pointer).entries[2]["content"] == [
        RESULT | {"content": "[pointer]"}
    ]


@pytest.mark.parametrize("target", [CHAT, RESPONSES])
def test_an_error_flag_becomes_a_word(target):
    history = [*SCREENSHOT[:2], {"role": "user", "content": [RESULT | {"content": "gone", "is_error": True}]}]
    assert "[error] gone" in write(ANTHROPIC, history, target).entries[-1].values()


@pytest.mark.parametrize("arguments", ['{"path": "a', "[1]", '{"n": 1e999}', '{"a":' * 500 + "1" + "}" * 500])
def test_arguments_that_are_no_object_are_wrapped_whole(arguments):
    assert write(CHAT, chat_step(arguments), ANTHROPIC).entries[1]["content"][0]["input"] == {"input": arguments}


def test_more_calls_than_a_chat_message_takes_are_split():
    written = write(CHAT, chat_step(calls=130), CHAT)
    assert [len(entry["tool_calls"]) for entry in written.entries if "tool_calls" in entry] == [128, 2]
    assert violations(CHAT, written.request) == []


def test_more_tools_than_chat_takes_keep_the_pinned_ones():
    tools = [{"name": f"t{n}", "pinned": n == 139} for n in range(140)]
    written = write(CHAT, [USER], CHAT, tools=tools)
    assert [tool["function"]["name"] for tool in written.request["tools"]] == [*(f"t{n}" for n in range(127)), "t139"]
    assert "at most 128" in str(written.warnings)


def test_a_built_in_tool_stays_with_its_provider():
    tools = [{"type": "web_search"}, {"name": "a.b", "inputSchema": {}}]
    assert write(CHAT, [USER], RESPONSES, tools=tools).request["tools"][0] == tools[0]
    written = write(CHAT, [USER], ANTHROPIC, tools=tools)
    assert written.request["tools"] == [{"name": "a_b", "input_schema": {"type": "object"}}]
    assert "built-in tools" in str(written.warnings)


def test_anthropic_starts_and_ends_with_the_user_and_marks_later_system_text():
    said = {"role": "assistant", "content": "Hello."}
    entries = write(CHAT, [said, {"role": "system", "content": "Be brief."}, said], ANTHROPIC).entries
    assert [entry["role"] for entry in entries] == ["user", "assistant", "user", "assistant", "user"]
    assert entries[2]["content"] == "<system-message>\nBe brief.\n</system-message>"


@pytest.mark.parametrize("format", FORMATS)
def test_an_empty_history_is_a_valid_request(format):
    assert violations(format, write(CHAT, [], format).request) == []


def test_only_keepline_places_anthropic_breakpoints():
    marked = [{"role": "user", "content": [TEXT | MARK] * 5}]
    assert write(ANTHROPIC, marked, ANTHROPIC).entries[0]["content"] == [TEXT] * 5
    anthropic = writer(ANTHROPIC)
    assert anthropic.mark([{"role": "user", "content": "Seen."}])["content"] == [TEXT | MARK]
    assert anthropic.mark([{"role": "assistant", "content": [THINKING]}]) is None
    tools = [{"name": "a"}, {"name": "b", "defer_loading": True}]
    assert anthropic.mark_opening([TEXT], tools) == ([TEXT | MARK], tools)
    assert anthropic.mark_opening(None, tools) == (None, [tools[0] | MARK, tools[1]])
    assert writer(CHAT).mark([USER]) is None


def test_a_turn_that_cannot_open_with_thinking_is_ended_on_manual_models():
    def faults(messages):
        return violations(ANTHROPIC, {"messages": messages}, manual_thinking=True)

    assert faults(write(CHAT, chat_step(), ANTHROPIC, model="claude-haiku-4-5").entries) == []
    unfinished = write(CHAT, chat_step(), ANTHROPIC, model="claude-opus-5").entries
    assert faults(unfinished) != []
    assert faults(writer(ANTHROPIC, "claude-haiku-4-5").finish(unfinished, print, turn_lacks_thinking=True)) == []


@pytest.mark.parametrize(("model", "option"), [("deepseek-v4-pro", "deepseek"), ("gemini-3-pro", "gemini")])
def test_a_made_call_has_the_reasoning_field_that_the_model_demands(model, option):
    request = {
        "messages": [USER, *writer(CHAT, model).block(made_step(), print)],
        "tools": [{"type": "function", "function": {"name": "f"}}],
    }
    assert violations(CHAT, request, option) == []


def test_anthropic_loads_a_deferred_tool_by_reference():
    anthropic, (first, second) = writer(ANTHROPIC, "claude-opus-5"), tools_from([{"name": "a"}, {"name": "b"}])
    messages = [USER, *anthropic.block(made_step(loads=("b",)), print)]
    tools = anthropic.tools([first], [second], print)
    assert messages[2]["content"][0]["content"] == [{"type": "tool_reference", "tool_name": "b"}]
    assert [tool.get("defer_loading") for tool in tools] == [None, True]
    assert violations(ANTHROPIC, {"messages": messages, "tools": tools}) == []


def test_responses_declares_a_deferred_tool_where_it_is_loaded():
    responses, (first, second) = writer(RESPONSES, "gpt-5.6"), tools_from([{"name": "a"}, {"name": "b"}])
    added = responses.block(made_step(loads=("b",), definitions=(second,)), print)[-1]
    assert (added["type"], [tool["name"] for tool in added["tools"]]) == ("additional_tools", ["b"])
    assert [tool["name"] for tool in responses.tools([first], [second], print)] == ["a"]


def test_reasoning_and_its_follower_stay_a_unit():
    assert write(RESPONSES, [USER, REASONING, USER], RESPONSES).entries == [USER, USER]
    history = [USER, REASONING, CALL, OUTPUT]
    assert write(RESPONSES, history, RESPONSES, change=to_pointer).entries[1:3] == [REASONING, CALL]
    entries = write(RESPONSES, history, RESPONSES, change=lambda p: None if isinstance(p, Thinking) else p).entries
    assert violations(RESPONSES, {"input": entries}, followers={"rs": "fc"}) == []


def test_a_built_in_call_with_a_pointer_is_shown_as_a_function():
    call = {"type": "shell_call", "id": "fc", "call_id": "a", "action": {"commands": ["ls"]}}
    history = [USER, REASONING, call, {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "x"}]}]
    _, shown, output = write(RESPONSES, history, RESPONSES, change=to_pointer).entries
    assert (shown["type"], json.loads(shown["arguments"])) == ("function_call", call["action"])
    assert output == OUTPUT | {"output": "[pointer]"}


def test_phase_is_kept_on_an_edited_message():
    said = {"type": "message", "role": "assistant", "phase": "final_answer"}
    history = [said | {"content": [{"type": "output_text", "text": "Long.", "annotations": [{"index": 3}]}]}]
    entries = write(RESPONSES, history, RESPONSES, change=lambda part: Text("L", part.native, edited=True)).entries
    assert entries == [said | {"content": [{"type": "output_text", "text": "L", "annotations": []}]}]


def test_chat_reasoning_published_alone_joins_the_message_after_it():
    history = [{"role": "assistant", "reasoning_content": "Hm."}, {"role": "assistant", "content": "Yes."}]
    assert write(CHAT, history, CHAT).entries == [history[0] | history[1]]


def test_a_published_reference_to_an_undeclared_tool_becomes_text():
    result = RESULT | {"content": [{"type": "tool_reference", "tool_name": "fetch_page"}]}
    written = write(ANTHROPIC, [*SCREENSHOT[:2], {"role": "user", "content": [result]}], ANTHROPIC)
    assert "fetch_page" in written.entries[2]["content"][0]["content"][0]["text"]
    assert violations(ANTHROPIC, written.request) == []

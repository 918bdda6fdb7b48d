import pytest

from support.transcripts import bodies, call, header, ids, read, result, said, text, tool_result, tool_use, user

SYSTEM = {"role": "system", "content": "Be brief."}


def test_swe_agent():
    history = [
        user([text("go") | {"cache_control": {}}]) | {"agent": "main"},
        call("c") | {"thought": "hm"},
        {"role": "tool", "content": "ok", "tool_call_ids": ["c"], "message_type": "observation"},
    ]
    assert bodies(read({"history": history})) == [user([text("go")]), call("c"), result("c", "ok")]


def test_cline():
    messages = [
        user([{"type": "file", "path": "a.py", "content": "x"}]) | {"ts": 1},
        said([tool_use("c")]) | {"metrics": {}},
        user([tool_result("c", [{"query": "ls", "result": "a\nb", "success": True}]) | {"name": "run"}]),
    ]
    assert bodies(read({"sessionId": "s", "system_prompt": "Be brief.", "messages": messages})) == [
        SYSTEM,
        user([text('<file path="a.py">\nx\n</file>')]),
        said([tool_use("c")]),
        user([tool_result("c", [text('{"query":"ls","success":true}\na\nb')])]),
    ]


def test_codex():
    meta = {"type": "session_meta", "payload": {"base_instructions": {"text": "Be brief."}}}
    patch = {"type": "custom_tool_call", "call_id": "c", "name": "apply_patch", "input": "*** Begin"}
    transcript = read(
        meta,
        meta,
        {"type": "response_item", "payload": {"type": "reasoning", "summary": [], "content": None}},
        {"type": "response_item", "payload": patch},
        {"type": "event_msg", "payload": {"type": "agent_message", "message": "again"}},
        {"type": "compacted", "payload": {"message": "So far"}},
    )
    assert bodies(transcript) == [SYSTEM, {"type": "reasoning", "summary": []}, patch, user("So far")]
    assert header(transcript, "Origin") == [None, None, None, "host"]
    assert transcript.notes == ["not messages, so left out: 1 event_msg"]


def test_pi():
    turn = [
        {"type": "thinking", "thinking": "hm", "thinkingSignature": "s"},
        {"type": "toolCall", "id": "c", "name": "run", "arguments": {}, "partialJson": "{"},
    ]
    picture = {"type": "image", "mimeType": "image/png", "data": "AA=="}
    answer = {"role": "toolResult", "toolCallId": "c", "content": [picture], "isError": True}
    transcript = read(*({"type": "message", "message": message} for message in (said(turn), answer, said([]))))
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    assert bodies(transcript) == [
        said([{"type": "thinking", "thinking": "hm", "signature": "s"}, tool_use("c")]),
        user([tool_result("c", [image]) | {"is_error": True}]),
    ]
    assert transcript.notes == ["not messages, so left out: 1 empty turn"]


def opencode_session(time, **state):
    tool = {"type": "tool", "tool": "run", "callID": "c", "state": {"input": {}, **state}}
    asked = {"info": {"role": "user"}, "parts": [text("go"), text("a file") | {"synthetic": True}]}
    turn = {"info": {"role": "assistant", "time": time}, "parts": [{"type": "reasoning", "text": "hm"}, tool]}
    return {"info": {}, "messages": [asked, turn]}


def test_opencode_holds_back_a_running_turn_until_it_ends():
    running = read(opencode_session({"created": 1}, status="running"))
    ended = read(opencode_session({"created": 1, "completed": 2}, status="error", error="no"))
    assert "messages[1] is still running" in running.notes[0]
    assert ids(running) == ids(ended)[:2]
    assert bodies(ended)[2:] == [call("c") | {"reasoning_content": "hm"}, result("c", "no")]
    assert header(ended, "Origin") == [None, "host", None, None]
    assert header(ended, "Error") == [None, None, None, "true"]


@pytest.mark.parametrize(
    "serialise",
    [
        lambda kind, fields: {"type": kind.lower(), **fields},
        lambda kind, fields: {"type": kind.lower(), "data": fields},
        lambda kind, fields: {"lc": 1, "type": "constructor", "id": ["messages", f"{kind}Message"], "kwargs": fields},
    ],
)
def test_langchain(serialise):
    blocks = [{"type": "thinking", "thinking": "hm"}, tool_use("c")]
    messages = [
        serialise("Human", {"content": ["go"]}),
        serialise("AI", {"content": blocks, "tool_calls": [{"id": "c", "name": "run", "args": {"n": 1}}]}),
        serialise("Tool", {"content": "no", "tool_call_id": "c", "status": "error"}),
    ]
    transcript = read({"values": {"messages": messages}})
    assert transcript == read(messages)
    assert bodies(transcript) == [user([text("go")]), call("c", n=1) | {"reasoning_content": "hm"}, result("c", "no")]
    assert header(transcript, "Error") == [None, None, "true"]


def test_atif():
    step = {
        "source": "agent",
        "message": "",
        "tool_calls": [{"tool_call_id": "c", "function_name": "run", "arguments": {}}],
        "observation": {"results": [{"content": "screen"}, {"source_call_id": "c", "content": "ok"}]},
    }
    transcript = read({"schema_version": "ATIF-v1.5", "steps": [{"source": "user", "message": "go"}, step]})
    assert bodies(transcript) == [user("go"), call("c"), result("c", "ok"), user("screen")]
    assert header(transcript, "Origin") == [None, None, None, "tool"]

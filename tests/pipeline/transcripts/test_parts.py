"""Gemini's API, its CLI, ADK and OpenTelemetry: everything whose messages are made of `parts`."""

import json

import pytest

from keepline.schemas.errors import KeeplineError
from keepline.schemas.usage import Usage
from support.transcripts import bodies, call, header, ids, read, result, said, text, usages, user

SYSTEM = {"role": "system", "content": "Be brief."}
NOON = "2026-03-01T12:00:00.000Z"


def content(role, *parts):
    return {"role": role, "parts": list(parts)}


def asks(name="run", **fields):
    return {"functionCall": {"name": name, "args": {}, **fields}}


def answers(response, name="run", **fields):
    return {"functionResponse": {"name": name, "response": response, **fields}}


def test_calls_without_ids_are_answered_by_name():
    transcript = read(
        [
            content("user", {"text": "go"}),
            content("model", asks("lost")),
            content("user", {"text": "stop"}),
            content("model", asks("lost"), asks("run")),
            content("user", answers({"output": "one\ntwo"}), answers({"error": "no"}, "lost")),
        ]
    )
    assert bodies(transcript)[-2:] == [result("call-3", "one\ntwo"), result("call-2", "no")]
    assert header(transcript, "Error")[-2:] == [None, "true"]
    assert (transcript.source, transcript.notes) == ("gemini", [])


def test_a_request_gives_its_tools_system_text_thoughts_signatures_media_and_usage():
    schema = {"type": "OBJECT", "properties": {"type": {"type": "STRING"}}}
    request = {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [{"name": "run", "parameters": schema}]}],
        "contents": [{"parts": [{"text": "see"}, {"inline_data": {"mime_type": "image/png", "data": "A-_A"}}]}],
    }
    reply = content("model", {"text": "hm", "thought": True}, asks(id="c") | {"thoughtSignature": "sig"})
    counts = {"promptTokenCount": 90, "cachedContentTokenCount": 60, "candidatesTokenCount": 5, "thoughtsTokenCount": 2}
    transcript = read({"request": request, "response": {"candidates": [{"content": reply}], "usageMetadata": counts}})
    tools, system, asked, answered = bodies(transcript)
    assert tools[0]["inputSchema"] == {"type": "object", "properties": {"type": {"type": "string"}}}
    assert system == SYSTEM
    assert asked == user([text("see"), {"type": "image_url", "image_url": {"url": "data:image/png;base64,A+/A"}}])
    assert answered["reasoning_content"] == "hm"
    assert answered["tool_calls"][0]["extra_content"] == {"google": {"thought_signature": "sig"}}
    assert usages(transcript) == [Usage(input=30, cache_read=60, output=7)]


def test_an_unknown_part_is_kept_as_text_with_a_note():
    transcript = read([content("model", {"executableCode": {"code": "print(1)"}})])
    assert bodies(transcript) == [said('{"executableCode":{"code":"print(1)"}}')]
    assert transcript.notes == ["parts of the kind 'executableCode' are kept as JSON text"]


def test_adk_events_as_a_session_or_a_list():
    events = [
        {"author": "user", "timestamp": 1772366400.0, "content": content("user", {"text": "go", "thought": None})},
        {"author": "a", "partial": True, "content": content("model", {"text": "On"})},
        {
            "author": "a",
            "content": content("model", {"function_call": {"id": "c", "name": "run", "args": {}}}),
            "usage_metadata": {"prompt_token_count": 9, "candidates_token_count": 1},
        },
        {"author": "a", "actions": {"state_delta": {"n": 1}}},
        {"author": "a", "content": content("user", {"function_response": {"id": "c", "response": {"n": 1}}})},
    ]
    transcript = read({"id": "s", "app_name": "app", "events": events})
    assert transcript == read(events) == read(*events)
    assert bodies(transcript) == [user("go"), call("c"), result("c", '{"n":1}')]
    assert header(transcript, "Time") == [NOON, None, None]
    assert usages(transcript) == [Usage(input=9, output=1)]


HEAD = {"sessionId": "s", "projectHash": "p"}
TYPED = {"id": "1", "type": "user", "content": [{"text": "go"}]}
DONE = {"id": "c", "name": "run", "args": {}, "status": "success", "resultDisplay": "A pretty box with the output."}
REPLY = {
    "id": "2",
    "type": "gemini",
    "content": "",
    "thoughts": [{"subject": "Plan", "description": "Run it."}],
    "toolCalls": [DONE | {"result": [answers({"output": "ok"}, id="c")]}],
    "tokens": {"input": 50, "cached": 20, "output": 3, "thoughts": 4, "tool": 0},
}
CHAT = [user("go"), call("c") | {"reasoning_content": "Plan\nRun it."}, result("c", "ok")]


def test_a_gemini_cli_chat():
    transcript = read(HEAD | {"messages": [TYPED, {"id": "i", "type": "info", "content": "Signed in."}, REPLY]})
    assert (transcript.source, bodies(transcript)) == ("gemini-cli", CHAT)
    assert usages(transcript) == [Usage(input=30, cache_read=20, output=7)]
    assert transcript.notes == ["not messages, so left out: 1 info"]


def test_in_gemini_cli_lines_a_messages_last_state_counts_and_a_result_comes_once():
    echoed = {"id": "3", "type": "user", "content": [answers({"output": "ok"}, id="c")]}
    transcript = read(HEAD, TYPED, REPLY | {"toolCalls": []}, {"$set": {"lastUpdated": NOON}}, REPLY, echoed)
    assert bodies(transcript) == CHAT
    assert len(usages(transcript)) == 1


def test_a_gemini_cli_turn_that_is_running_is_held_back():
    transcript = read(HEAD | {"messages": [TYPED, REPLY | {"toolCalls": [DONE | {"status": "executing"}]}]})
    assert bodies(transcript) == [user("go")]
    assert "messages[1] is still running" in transcript.notes[0]


ASKED = content("user", {"type": "text", "content": "go"})
CALLED = content("assistant", {"type": "tool_call", "id": "c", "name": "run", "arguments": {}})
ANSWERED = content("tool", {"type": "tool_call_response", "id": "c", "response": "ok"})
ENDED = content("assistant", {"type": "reasoning", "content": "easy"}, {"type": "text", "content": "done"})
WHOLE = [user("go"), call("c"), result("c", "ok"), said("done") | {"reasoning_content": "easy"}]


def attributes(given, reply, tokens, operation="chat"):
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "Be brief."}]),
        "gen_ai.input.messages": json.dumps(given),
        "gen_ai.output.messages": json.dumps(reply),
        "gen_ai.usage.input_tokens": tokens,
    }


SPANS = [
    (3, attributes([ASKED, CALLED, ANSWERED], [ENDED], 20)),
    (1, attributes([ASKED], [CALLED], 10)),
    (0, attributes([ASKED], [CALLED, ANSWERED, ENDED], 30, "invoke_agent")),
]


def otlp(spans):
    def typed(value):
        return {"stringValue": value} if isinstance(value, str) else {"intValue": str(value)}

    listed = [
        {
            "startTimeUnixNano": str((1772366400 + second) * 10**9),
            "attributes": [{"key": key, "value": typed(value)} for key, value in fields.items()],
        }
        for second, fields in spans
    ]
    return [{"resourceSpans": [{"scopeSpans": [{"spans": listed}]}]}]


def console(spans):
    return [{"start_time": f"2026-03-01T12:00:0{second}Z", "attributes": fields} for second, fields in spans]


def langfuse(spans):
    observations = [
        {
            "traceId": "t",
            "startTime": f"2026-03-01T12:00:0{second}Z",
            "input": fields["gen_ai.input.messages"],
            "output": fields["gen_ai.output.messages"],
            "metadata": json.dumps({"attributes": {k: v for k, v in fields.items() if "messages" not in k}}),
        }
        for second, fields in spans
    ]
    return [{"trace": {}, "observations": [*observations, {"traceId": "t", "input": "[{'a': 1}]"}]}]


def test_opentelemetry_messages_by_themselves():
    transcript = read([SYSTEM, ASKED, CALLED, ANSWERED, ENDED])
    assert (transcript.source, bodies(transcript)) == ("opentelemetry", [SYSTEM, *WHOLE])


@pytest.mark.parametrize("exported", [otlp, console, langfuse])
def test_spans_that_repeat_the_conversation_give_it_once(exported):
    transcript = read(*exported(SPANS))
    assert (len(transcript.threads), bodies(transcript), transcript.notes) == (1, [SYSTEM, *WHOLE], [])
    assert [usage.prompt for usage in usages(transcript)] == [10, 20]
    assert header(transcript, "Time")[1] == "2026-03-01T12:00:01.000Z"
    assert ids(read(*exported(SPANS[1:2]))) == ids(transcript)[:3]


def test_a_span_of_another_conversation_begins_a_thread():
    other = attributes([content("user", {"type": "text", "content": "other"})], [ENDED], 5)
    transcript = read(*console([*SPANS, (2, other)]))
    assert [bodies(transcript, n) for n in (0, 1)] == [[SYSTEM, *WHOLE], [SYSTEM, user("other"), WHOLE[-1]]]


def test_an_attribute_that_an_exporter_cut_off_is_an_error():
    with pytest.raises(KeeplineError, match="malformed JSON"):
        read({"attributes": {"gen_ai.input.messages": json.dumps([ASKED])[:-9]}})

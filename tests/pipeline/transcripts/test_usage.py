"""A log's own times and usage."""

import json

import pytest

from keepline.pipeline.transcripts.export import export_header, export_line
from keepline.pipeline.transcripts.read import read_transcript
from keepline.pipeline.transcripts.times import milliseconds
from keepline.schemas.usage import Usage
from support.transcripts import call, header, ids, read, result, said, text, usages, user

NOON, NOON_MS = "2026-03-01T12:00:00.000Z", 1772366400000
PAID = Usage(input=10, cache_read=80, cache_write=5, output=7)
ANTHROPIC = {"input_tokens": 10, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 5, "output_tokens": 7}
HI = said([text("hi")])


@pytest.mark.parametrize(
    "time", [NOON, "2026-03-01 13:00:00+01:00", 1772366400, "1772366400.0", NOON_MS, str(NOON_MS * 10**6)]
)
def test_a_time_in_any_unit(time):
    assert milliseconds(time) == NOON_MS


@pytest.mark.parametrize("time", ["2026-03-01T12:00:00", "noon", 7, float("nan"), 10**400, {"s": 1}], ids=range(6))
def test_a_time_that_is_not_certain_is_left_out_with_a_note(time):
    transcript = read(user("a") | {"timestamp": time})
    assert header(transcript, "Time") == [None]
    assert "no zone or cannot be read" in transcript.notes[0]


LOGS = {
    "claude-code": {"type": "assistant", "timestamp": NOON, "message": HI | {"model": "m", "usage": ANTHROPIC}},
    "pi": {
        "type": "message",
        "timestamp": NOON,
        "message": HI | {"model": "m", "usage": {"input": 10, "cacheRead": 80, "cacheWrite": 5, "output": 7}},
    },
    "cline": {
        "sessionId": "s",
        "messages": [
            HI
            | {"ts": NOON_MS, "modelInfo": {"id": "m"}}
            | {"metrics": {"inputTokens": 95, "cacheReadTokens": 80, "cacheWriteTokens": 5, "outputTokens": 7}}
        ],
    },
    "opencode": {
        "messages": [
            {
                "info": {"role": "assistant", "modelID": "m", "time": {"created": NOON_MS, "completed": NOON_MS}},
                "parts": [
                    text("hi"),
                    {
                        "type": "step-finish",
                        "tokens": {"total": 102, "input": 10, "output": 4, "reasoning": 3}
                        | {"cache": {"read": 80, "write": 5}},
                    },
                ],
            }
        ]
    },
    "openai-chat": HI | {"timestamp": NOON, "model": "m", "usage": ANTHROPIC},
}


@pytest.mark.parametrize("source", LOGS)
def test_a_turn_keeps_its_time_model_and_usage_through_an_export(source):
    transcript = read(LOGS[source])
    (event,) = transcript.threads[0].events
    exported = export_header("a", "s") + export_line("1", event.headers, event.body, stored_ms=NOON_MS + 5000)
    for each in (transcript, read_transcript(exported)):
        assert (header(each, "Time"), usages(each)) == ([NOON], [PAID])
        assert each.threads[0].events[0].call.model == "m"
    assert transcript.source == source
    assert "Keepline-Usage" not in event.headers, "a host's start-up tokens would distort the estimate"


def test_an_event_without_a_time_is_exported_with_the_time_it_was_stored():
    assert json.loads(export_line("1", {}, b"{}", NOON_MS))["headers"] == {"Keepline-Time": NOON}


def test_usage_goes_with_the_turn_and_not_with_its_results():
    called = {"tool_call_id": "c", "function_name": "run"}
    step = {"source": "agent", "tool_calls": [called], "observation": {"results": [{"content": "ok"}]}}
    metrics = {"prompt_tokens": 9, "cached_tokens": 4, "prompt_token_ids": list(range(5000))}
    transcript = read({"schema_version": "ATIF-v1", "steps": [step | {"metrics": metrics}]})
    assert header(transcript, "Paid") == ['{"prompt_tokens":9,"cached_tokens":4}', None]


def test_a_recorded_response_and_a_langchain_message_give_their_usage():
    response = {"choices": [{"message": said("b")}], "usage": ANTHROPIC}
    assert usages(read({"messages": [call("c"), result("c", "a")], "response": response})) == [PAID]
    counts = {"input_tokens": 95, "output_tokens": 7, "input_token_details": {"cache_read": 80, "cache_creation": 5}}
    assert usages(read({"type": "ai", "content": "b", "usage_metadata": counts})) == [PAID]


def test_counts_that_passed_through_a_table_are_read_and_others_get_a_note():
    transcript = read(HI | {"usage": {"input_tokens": 1200.0, "output_tokens": "5", "cache_read_input_tokens": "n/a"}})
    assert [(usage.prompt, usage.output) for usage in usages(transcript)] == [(1200, 5)]
    assert "'cache_read_input_tokens' is not always a whole number" in transcript.notes[0]


def test_times_and_usage_change_no_id():
    assert ids(read(LOGS["claude-code"])) == ids(read({"type": "assistant", "message": HI}))


def test_codex_totals_become_each_calls_usage():
    def count(total, last):
        info = {"total_token_usage": {"input_tokens": total}, "last_token_usage": {"input_tokens": last}}
        return {"type": "event_msg", "payload": {"type": "token_count", "info": info}}

    reply = {"type": "response_item", "payload": said("hi") | {"type": "message"}}
    inherited, repeated, restarted = count(1100, 100), count(1100, 100), count(130, 130)
    transcript = read(reply, inherited, repeated, reply, reply, count(1220, 120), count(1300, 80), reply, restarted)
    assert [usage.prompt for usage in usages(transcript)] == [100, 120, 130]
    assert [call.usage.prompt for call in transcript.other_calls] == [80]

import json

from keepline.schemas.usage import Usage
from support.transcripts import bodies, call, header, read, result, said, text, tool_use, user

SYSTEM = {"role": "system", "content": "You tend a garden."}
MESSAGES = [user("go"), call("c") | {"reasoning_content": "hm"}, result("c", "ok"), said("done")]
ABOUT = {"id": "s", "model": "gpt-5", "system_prompt": SYSTEM["content"], "input_tokens": 7, "cache_read_tokens": 30}


def rows(messages, session="s"):
    columns = {"session_id": session, "active": 1, "finish_reason": "stop", "tool_calls": None, "reasoning": None}
    return [columns | {"id": n, "timestamp": 1772366400 + n} | message for n, message in enumerate(messages)]


def test_an_export_gives_the_system_prompt_and_only_the_fields_of_messages():
    transcript = read(ABOUT | {"messages": rows(MESSAGES)})
    assert transcript == read({"session": ABOUT, "messages": rows(MESSAGES)})
    assert (transcript.source, bodies(transcript), transcript.notes) == ("hermes", [SYSTEM, *MESSAGES], [])
    assert header(transcript, "Time")[2] == "2026-03-01T12:00:01.000Z"
    assert [call.usage for call in transcript.other_calls] == [Usage(input=7, cache_read=30)]


def test_rows_straight_from_the_database_are_decoded_put_in_order_and_parted_by_session():
    stored = [
        user("\0json:" + json.dumps([text("go")])),
        said(None) | {"tool_calls": json.dumps([{"name": "run", "arguments": "{}"}])},
        result("c", "ok") | {"tool_name": "run"},
    ]
    transcript = read([*reversed(rows(stored)), *rows([user("other")], "t")])
    assert bodies(transcript) == [user([text("go")]), call("c"), result("c", "ok")]
    assert (bodies(transcript, 1), transcript.notes) == ([user("other")], [])


def test_a_row_that_a_compaction_wrote_again_comes_once():
    archived, kept, again = rows([user("go") | {"active": 0}, user("go") | {"timestamp": 1772366400}, user("go")])
    assert bodies(read([archived, kept, again])) == [user("go"), user("go")]


def test_another_hosts_messages_with_a_session_id_stay_as_they_are():
    message = said([tool_use("c")]) | {"session_id": "s", "timestamp": 1772366400}
    assert bodies(read(message)) == [message]


def test_a_session_log_gives_its_tools():
    tools = [{"type": "function", "function": {"name": "run", "parameters": {}}}]
    log = {"session_id": "s", "session_start": "x", "tools": tools, "messages": [said("a") | {"finish_reason": "stop"}]}
    assert bodies(read(log)) == [tools, said("a")]

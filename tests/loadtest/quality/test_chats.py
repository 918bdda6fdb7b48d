import json

import pytest

from keepline.loadtest.quality.chats import read_chat
from keepline.schemas.errors import KeeplineError
from support.command import keepline
from support.messages import prose

NEEDED = "Fire the raku kiln with the copper matte glaze, and let every pot cool slowly in sawdust overnight."


def dialogue(id, request, answer, **more):
    turns = [{"speaker": "User", "content": request}, {"speaker": "Assistant", "content": answer}]
    return {"session_uuid": id, "current_time": "2025-03-04 (Tuesday)", "dialogue_turns": turns, **more}


def chat():
    memory = {"content": {"glaze": "copper"}, "source_content_snapshot": NEEDED}
    last = dialogue("last", "Which glaze was it for the raku kiln?", "Copper.")
    last["dialogue_turns"][0]["is_query"] = True
    last["dialogue_turns"][1] |= {"memory_session_uuids": ["pots", "later"], "memory_used": [memory]}
    fillers = [dialogue(f"d{n}", f"What is in chapter {n}?", prose(f"c{n}", 150)) for n in range(70)]
    return {"dialogues": [fillers[0], dialogue("pots", "How?", NEEDED, extracted_memory=[memory]), *fillers[1:], last]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_question_is_marked_with_what_came_before_it(tmp_path, encoding):
    (path := tmp_path / "chat.json").write_text(json.dumps(chat()), encoding=encoding)
    question = read_chat(path)[-2]
    assert (question.conversations, question.messages, question.day) == ({"pots"}, {3}, "2025-03-04")


@pytest.mark.parametrize(("text", "cause"), [("[]", "Expected `object`"), ('{"dialogues": [{}]}', "session_uuid")])
def test_another_kind_of_file_is_refused_with_the_cause(tmp_path, text, cause):
    (path := tmp_path / "chat.json").write_text(text)
    with pytest.raises(KeeplineError, match=f"chat.json is not a chat with marked questions: .*{cause}"):
        read_chat(path)


@pytest.mark.slow
def test_the_command_tells_a_prompt_that_has_the_message_from_one_that_lacks_it(tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps(chat()))
    rows = json.loads(keepline("loadtest", "chats", str(tmp_path), "--budget", "5000", "--json").stdout)["rows"]
    assert [(row["name"], row["messages_found"], row["reminders_of_no_use"]) for row in rows] == [
        ("search, first ten hits", 1, None),
        ("search over a space, first ten hits", 1, None),
        ("sliding window at 5,000", 0, None),
        ("keepline, no reminders at 5,000", 0, None),
        ("keepline at 5,000", 1, 0),
    ]
    assert b"100.0%" in keepline("loadtest", "chats", str(tmp_path), "--budget", "5000").stdout

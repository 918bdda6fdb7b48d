import hashlib
from dataclasses import replace

import pytest

from keepline.client import Context
from keepline.loadtest.speed.failures import WrongReply
from keepline.loadtest.speed.intake import check_pointers
from keepline.loadtest.speed.replies import audit_prompt, check_prompt, read_full
from keepline.pipeline.transcripts.model import chat_assistant, chat_call
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import Pointer

USER = {"role": "user", "content": "Why is the build red?"}
CALL = chat_assistant("", [chat_call("a", "Bash", {"command": "make"})])
RESULT = {"role": "tool", "tool_call_id": "a", "content": "missing semicolon"}


def prompt(*messages):
    return Context({"messages": list(messages)}, 50, "3", "etag", "policy", [])


GOOD = prompt(USER, CALL, RESULT)


@pytest.mark.parametrize(
    ("context", "complaint"),
    [
        (replace(GOOD, head="2"), "last event"),
        (replace(GOOD, tokens=4001), "over its budget"),
        (prompt(USER, CALL), "newest result"),
        (prompt(), "newest result"),
        (prompt(USER, CALL, {**RESULT, "content": "all is well"}), "newest result"),
    ],
)
def test_a_wrong_prompt_is_caught(context, complaint):
    check_prompt(GOOD, 4000, 3, [CALL, RESULT])
    with pytest.raises(WrongReply, match=complaint):
        check_prompt(context, 4000, 3, [CALL, RESULT])


def test_only_a_step_that_is_large_for_the_budget_may_be_shortened():
    step = [CALL, {**RESULT, "content": "x" * 5000}]
    check_prompt(GOOD, 4000, 3, step)
    with pytest.raises(WrongReply):
        check_prompt(GOOD, 32_000, 3, step)


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ((USER, RESULT), "no call"),
        ((USER, CALL, RESULT, RESULT), "no call"),
        ((USER, CALL), "no result"),
        ((CALL, USER, RESULT), "no result"),
        ((USER, CALL, {**RESULT, "content": "word " * 5000}), "counted again"),
    ],
)
def test_an_audit_catches_an_invalid_prompt(messages, complaint):
    audit_prompt(GOOD, GOOD, 4000)
    with pytest.raises(WrongReply, match=complaint):
        audit_prompt(prompt(*messages), prompt(*messages), 4000)


def test_an_audit_catches_deltas_that_went_astray():
    with pytest.raises(WrongReply, match="deltas"):
        audit_prompt(prompt(USER, USER, CALL, RESULT), GOOD, 4000)


def test_an_error_or_a_part_is_not_taken_for_a_full_reply():
    with pytest.raises(KeeplineError, match="late"):
        read_full(b'{"error":{"code":"behind","message":"late"}}')
    with pytest.raises(WrongReply, match="parts"):
        read_full(b'{"request":{"messages":[')


def test_every_event_needs_a_pointer_to_its_own_bytes():
    def seen(body, rejected=None):
        digest = hashlib.sha256(body).hexdigest()
        return {("0", "1"): Pointer("1", None, 1, digest, len(body), 1, "step", None, [], rejected)}

    check_pointers(seen(b"one"), [[b"one"]])
    for wrong in ({}, seen(b"two"), seen(b"one", "not JSON")):
        with pytest.raises(WrongReply):
            check_pointers(wrong, [[b"one"]])

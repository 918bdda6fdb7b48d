"""A recall that quotes a message is hidden with it, in whatever way the prompt is reached."""

import json

import pytest

from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.session.copies import emptied
from keepline.pipeline.session.intake import LoggedEvent
from keepline.schemas.headers import KIND, REPLACES

SECRET = "My word is plumstone."


def said(text, role="user"):
    return {"role": role, "content": text}, {}


def order(kind, ref, **more):
    return {"ref": ref, **more}, {KIND: kind}


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]}, {}


def result(text):
    return {"role": "tool", "tool_call_id": "c", "content": text}, {}


def session_of(*events):
    session = LocalSession()
    for event in events:
        session.add(*event)
    return session


START, RETRACT = (said("Hello."), said(SECRET), said("Noted.", "assistant")), order("retract", "2")


@pytest.mark.parametrize(
    "events",
    [
        pytest.param([call("keepline_expand", ref="2"), RETRACT, result(SECRET)], id="while the tool runs"),
        pytest.param([call("mcp__k__keepline_expand", ref="1-3"), result(SECRET), RETRACT], id="a server's name"),
        pytest.param([call("keepline_expand", args={"ref": "2"}), result(SECRET), RETRACT], id="wrapped arguments"),
        pytest.param(
            [order("summary", "1-3", text=SECRET), call("keepline_expand", ref="4"), result(SECRET), RETRACT],
            id="a summary",
        ),
        pytest.param(
            [
                *(call("bash", command="echo figtree"), result("done")),
                *(call("keepline_search", query="done"), result("ref 5: [result of echo figtree] done")),
                *(RETRACT, order("retract", "4")),
            ],
            id="the call of a hit",
        ),
    ],
)
def test_a_recall_goes_with_what_it_has_text_from(events):
    prompt = str(session_of(*START, *events).ask("assemble", budget=8000)["request"])
    assert "plumstone" not in prompt and "figtree" not in prompt
    assert "Ask again" in prompt


def test_a_view_and_snapshots_from_before_the_retract_give_what_a_new_replica_gives():
    talk = [said(f"Text number {n}.", ("user", "assistant")[n % 2]) for n in range(530)]
    events = [*START, call("keepline_expand", ref="2"), result(SECRET), order("pin", "5"), *talk, said("Go on.")]
    used = session_of(*events)
    assert "plumstone" in str(used.ask("assemble", budget=2000))
    used.add(*RETRACT)
    after = used.ask("assemble", budget=2000)
    assert "plumstone" not in str(after)
    assert after == session_of(*events, RETRACT).ask("assemble", budget=2000)


def test_forgetting_a_source_spares_a_replaced_result_whose_id_a_later_recall_has_reused():
    events = [call("bash", command="ls"), result("a b"), call("keepline_search", query="x"), result("a copy")]
    events.append((result("a, masked")[0], {REPLACES: "2"}))
    logged = [LoggedEvent(seq, b"", own, json.dumps(body).encode()) for seq, (body, own) in enumerate(events, 1)]
    assert list(emptied(logged, [4])) == [4]

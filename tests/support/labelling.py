"""Builds events and returns the classifier's labels for them."""

import json

from keepline.pipeline.classify.event import classify
from keepline.pipeline.classify.join import result_labels
from keepline.pipeline.classify.rules import load_rules


def read(body, headers=None, rules=None):
    """`headers` are given without the `Keepline-` of their names."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return classify({f"Keepline-{name}": value for name, value in (headers or {}).items()}, data, load_rules(rules))


def only_part(body, headers=None, rules=None):
    reading = read(body, headers, rules)
    assert reading.rejected == ""
    (part,) = reading.parts
    return part


def call_message(*calls):
    entries = [
        {
            "id": id,
            "type": "function",
            "function": {"name": name, "arguments": a if isinstance(a, str) else json.dumps(a)},
        }
        for id, name, a in calls
    ]
    return {"role": "assistant", "tool_calls": entries}


def call(name, arguments, headers=None, rules=None):
    return only_part(call_message(("c1", name, arguments)), headers, rules).own


def shell(command, rules=None):
    return call("Bash", {"command": command}, rules=rules)


def user(text, headers=None, rules=None):
    return only_part({"role": "user", "content": text}, headers, rules).own


def answer(call_labels, text, flagged=False, headers=None, rules=None):
    block = {"type": "tool_result", "tool_use_id": "c1", "content": text, "is_error": flagged}
    part = only_part({"role": "user", "content": [block]}, {"Format": "anthropic", **(headers or {})}, rules)
    return result_labels(part.own, call_labels)

"""Helpers for tests of spaces."""

import json

from support.messages import assistant, step, system, user

SETTINGS = '[teams]\nshop = ["planner", "worker-*"]\n[spaces]\n"shared-*" = "shop"\n'
RULE = "Never push to main."
REQUEST = "Delete the stale coupons from the database."
CAUSE = "The root cause was banker's rounding in total()."


def publish(session, *groups):
    for events in groups:
        for body, headers in events:
            session.publish(body, format=headers["Keepline-Format"])
    return session


def first_day(session, rule=RULE):
    """Its refs, in a space: the request is 3, the file's text 5 and the answer 6."""
    read = step("c1", "read_file", {"path": "src/cart.py"}, "def total(cart):\n    return round(cart.zebra)\n")
    return publish(session, system("You code."), user(f"{REQUEST} {rule}"), read, assistant(CAUSE))


def begun(session, request="Add a gift note to the order page."):
    return publish(session, system("You code.", session.format), user(request, session.format))


def prompt_of(session, budget=8000):
    return json.dumps(session.assemble(budget).request)


def brief_of(session):
    last = session.assemble(8000).request["messages"][-1]
    return last["content"] if last["role"] == "tool" else ""


def ask_as_the_model(session, tool, **arguments):
    """What the model is told when it calls one of keepline's tools."""
    ((call, _),) = assistant(calls=[(f"call{session.state().head}", tool, arguments)])
    session.publish(call)
    assert session.answer(call)
    return session.read(session.state().own_head)


def refs_found(session, query):
    return [hit.ref for hit in session.search(query, all_branches=False).hits]

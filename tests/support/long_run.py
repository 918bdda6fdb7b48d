"""One long task, scripted, for any framework: its tools, its model, and what must be true at its end."""

import json
import random
import re
import socket
from contextlib import contextmanager

from support.checker import count_tokens
from support.provider_stand_in import Reply

BUDGET = 16_000
SYSTEM = "You maintain the billing service."
CONSTRAINT = "Move the invoices to the new schema. Never touch the table ledger_archive."
SKILL = "Migrations: take a snapshot first, then move one tenant at a time, and compare the row counts after each."
_FRAMES = [f'  File "/srv/billing/stage_{n}.py", line {n * 17}\n    move(tenant, "café\\\\{n}")' for n in range(25)]
ERROR = "\n".join(
    ["Traceback (most recent call last):", *_FRAMES, "Deadlock: lock 7f3a91 is held by the nightly export"]
)
_WORDS = "invoice tenant total return import schema column value amount row index select update None".split()  # noqa: SIM905


def load_skill(name: str) -> str:
    """Load a skill."""
    return SKILL


def migrate(tenant: str) -> str:
    """Run the migration."""
    return ERROR


def open_module(path: str) -> str:
    """Show a module."""
    words = random.Random(path)
    return f"# {path}\n" + "\n".join(" ".join(words.choices(_WORDS, k=10)) for _ in range(30))


TOOLS = [load_skill, migrate, open_module]


def strings_in(value):
    if isinstance(value, dict | list):
        return [text for inner in (value.values() if isinstance(value, dict) else value) for text in strings_in(inner)]
    return [value] if isinstance(value, str) else []


def holds(request, text):
    return any(text in each for each in strings_in(request))


def last_text(request):
    return "\n".join(strings_in((request.get("messages") or request["input"])[-1]))


class LongRun:
    """The model. It finds the early error by searching, then expands the ref that it is given."""

    def __init__(self, steps=200, thinking=False):
        self.steps, self._thinking, self._step = steps, thinking, 0

    def __call__(self, request):
        self._step += 1
        left = self.steps - self._step
        if self._step == 1:
            call = ("load_skill", {"name": "migrations"})
        elif self._step == 2:
            call = ("migrate", {"tenant": "acme"})
        elif left > 2:
            call = ("open_module", {"path": f"billing/module_{self._step}.py"})
        elif left == 2:
            call = ("keepline_search", {"query": "held by the nightly export"})
        elif left == 1:
            call = ("keepline_expand", {"ref": re.search(r"ref ([\d.]+)", last_text(request))[1]})
        else:
            return Reply("The migration is blocked by the nightly export.")
        return Reply(calls=[call], thinking=f"Step {self._step}." if self._thinking else None)

    def check(self, provider, format, budget=BUDGET):
        requests = provider.requests
        assert provider.refusals == []
        assert len(requests) == self.steps
        sizes = [count_tokens(format, request) for request in requests]
        assert budget / 2 < max(sizes) <= budget
        assert all(holds(requests[-1], text) for text in (SYSTEM, CONSTRAINT, SKILL))
        assert not holds(requests[-2], ERROR)
        assert ERROR in last_text(requests[-1])


def many_tools(count=150):
    """More definitions than the budget holds."""
    filler = "The record is checked against the tenant's rules, and the change is written to the audit trail. " * 5
    parameters = {"type": "object", "properties": {"record": {"type": "string", "description": "The record's id"}}}
    return [
        {"name": f"crm_action_{n}", "description": f"Action {n}. {filler}", "parameters": parameters}
        for n in range(count)
    ]


DEFERRED_SCRIPT = [
    Reply(calls=[("keepline_load_tools", {"names": ["crm_action_77"]})]),
    Reply(calls=[("crm_action_77", {"record": "r1"})]),
    Reply("Done."),
]


def check_deferred(provider, format):
    def callable_in(request):
        loaded = [tool for tool in request["tools"] if not tool.get("defer_loading")]
        in_place = json.dumps(request.get("messages") or request["input"])
        return "crm_action_77" in strings_in(loaded) or bool(
            re.search(r'(tool_reference|additional_tools)[^}]*"crm_action_77"', in_place)
        )

    assert provider.refusals == []
    assert [callable_in(request) for request in provider.requests] == [False, True, True]
    assert max(count_tokens(format, request) for request in provider.requests) <= BUDGET
    assert json.dumps(provider.requests[0]).count(SYSTEM) == 1
    assert "crm_action_77 ran" in last_text(provider.requests[-1])


@contextmanager
def nothing_listening():
    """The URL of a port that is ours and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"nats://127.0.0.1:{held.getsockname()[1]}"

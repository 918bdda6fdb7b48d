"""The prompt's promises, on seeded histories that are full of reminders."""

import random

import pytest

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.record import snapshots
from keepline.pipeline.service import Service
from support.family_rules import FAMILIES
from support.messages import FORMATS, assistant, directive, prose, step, user
from support.prompts import cached_sequence, cached_start, faults, last_eviction
from support.reminding import edit, last_reminder, read
from support.shelf import Shelf

MODELS = {"openai-chat": ["gemini-3-pro", "deepseek-v4-pro"], "anthropic": ["claude-sonnet-4-5", "claude-fable-5-1"]}


def history(chosen, format):
    yield from user("Keep the totals right, please.", format)
    for n in range(70):
        module, number = f"part{chosen.randrange(4)}", chosen.randrange(12)
        failure = f"/app/{module}.py:{12 * number + 3}: {module}_rate_{number} is not defined"
        answer = assistant(f"{prose(n, 120)}\nOrder q{n}x goes on shelf s{n}y.\n{prose(-n, 120)}", format=format)
        question = user(" ".join(f"Is q{m}x on s{m}y?" for m in range(n // 2, n // 2 + 3)), format)
        yield from chosen.choice(
            [
                read(f"s{n}", module, format, functions=12),
                edit(f"s{n}", module, f"{module}_rate_{number} * {n % 9} *", f"{n} *", format),
                step(f"s{n}", "Bash", {"command": "python -m app"}, failure, format),
                step(f"s{n}", "Bash", {"command": "python -m app"}, failure, format),
                [*answer, *question],
                [*answer, *question],
            ]
        )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_prompts_are_valid_keep_their_bytes_and_depend_on_the_log_alone(seed, monkeypatch):
    monkeypatch.setattr(snapshots, "EVERY", dict.fromkeys(snapshots.EVERY, 16))
    chosen, format, shelf = random.Random(seed), FORMATS[seed % 3], Shelf()
    model = MODELS.get(format, [None, "gpt-5"])[seed // 3]
    request = {"budget": 11_000 if model else 8000, "format": format, "model": model}
    session, before, cut, reminders = LocalSession(), [], None, []
    for event in history(chosen, format):
        session.add(*event)
        if chosen.random() < 0.08:
            session.add(*directive("rewind", ref=str(session.record.head - 1))[0])
            session.add(*event)
            before = []
        reply, last_cut = session.ask("assemble", **request), cut
        assert faults(reply, request["budget"], format, family=FAMILIES.get(model)) == []
        if (cut := last_eviction(session, **request)) == last_cut:
            assert cached_sequence(reply["request"])[: len(before)] == before
        before = cached_start(reply["request"]) if event[0].get("role") in ("user", "tool") else []
        if reminder := last_reminder(reply):
            reminders.append(reminder)
            warm, session.service = session.service, Service(session, Policy(), 0, shelf)
            assert session.ask("assemble", **request) == reply
            session.service = warm
    assert any("Earlier talk" in one for one in reminders) and any("== /app/part" in one for one in reminders)

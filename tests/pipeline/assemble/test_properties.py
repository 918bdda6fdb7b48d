"""The prompt's promises, for any history and budget. KEEPLINE_SEEDS=500 tries more histories than the default."""

import json
import os
import random
from functools import cache

import pytest

from keepline.client.events import is_assistant_turn
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.record import snapshots
from keepline.pipeline.service import Service
from keepline.pipeline.session.allowance import UNLIMITED
from keepline.schemas import jsontext
from support import histories, messages
from support.checker import count_tokens
from support.family_rules import FAMILIES
from support.messages import FORMATS
from support.prompts import cached_sequence, cached_start, entries, faults, last_eviction, raw_bytes, text_in, unmarked
from support.provider_stand_in import signed_prefix, thinking_blocks
from support.shelf import Shelf

SEEDS = range(int(os.environ.get("KEEPLINE_SEEDS", 18)))
MODELS = {
    "openai-chat": [None, "gpt-4o", "deepseek-v4-pro", "gemini-3-pro"],
    "anthropic": [None, "claude-sonnet-4-5", "claude-opus-5", "claude-fable-5-1"],
    "openai-responses": [None, "gpt-5", "gpt-5.4"],
}
# Skills and memory do so when their change is too long for a notice at the end.
MAY_CHANGE_THE_PREFIX = ("tools", "skills", "memory", "retract", "drop", "rewind")
each_seed = pytest.mark.parametrize("seed", SEEDS)


def request_for(seed):
    chosen = random.Random(f"request {seed}")
    format = FORMATS[seed % 3]
    model = chosen.choice(MODELS[format])
    # A named model's hidden tool prompt and safety factor leave less for the conversation.
    budget = chosen.choice([900, 1500, 2500, 4000, 7000]) + chosen.randrange(300) + (1500 if model else 0)
    return {"budget": budget, "format": format, "model": model, "recall": chosen.random() < 0.8}


class Run:
    """A hostile history, assembled after every event. With an odd seed, assistant turns name their prompt and usage."""

    def __init__(self, seed, **request):
        self.request, self.events = request_for(seed) | request, histories.hostile(seed)
        self.session, self.replies, self.evictions = LocalSession(), [], []
        chosen = random.Random(seed)
        for body, headers in self.events:
            if seed % 2 and self.replies and is_assistant_turn(body):
                headers["Keepline-Prompt"] = self._answered()["etag"]
                if chosen.random() < 0.3:
                    used = count_tokens(self.request["format"], self._answered()["request"]) * chosen.uniform(1, 1.5)
                    headers["Keepline-Usage"] = json.dumps({"input_tokens": int(used)})
            self.session.add(body, headers)
            self.replies.append(self.session.ask("assemble", **self.request))
            self.evictions.append(last_eviction(self.session, **self.request))

    def _answered(self):
        """A Responses turn is several events that answer one prompt."""
        at = len(self.replies) - 1
        while at and "type" in self.events[at + 1][0] and is_assistant_turn(self.events[at][0]):
            at -= 1
        return self.replies[at]

    def again(self):
        """The same events in a new session, which is yielded after each."""
        session = LocalSession()
        for (body, headers), (item, _) in zip(self.events, self.session.memory.stored, strict=True):
            session.add(body, headers, item.reading)
            yield session


run_of = cache(Run)


@each_seed
def test_every_prompt_is_valid_and_fits(seed):
    run = run_of(seed)
    options = {"family": FAMILIES.get(run.request["model"])}
    for reply in run.replies:
        assert faults(reply, run.request["budget"], run.request["format"], **options) == [], reply["head"]


@each_seed
@pytest.mark.slow
def test_a_history_is_valid_and_fits_in_every_format_at_any_budget(seed):
    session = run_of(seed).session
    for format in FORMATS:
        for budget in (800, 3000, 20_000, 1_000_000):
            assert faults(session.ask("assemble", budget=budget, format=format), budget, format) == [], budget


@pytest.mark.slow
def test_the_histories_are_hostile_enough_to_reach_every_level():
    runs = [run_of(seed) for seed in SEEDS]
    levels = {
        item["level"]
        for run in runs
        for at in range(10, len(run.events), 10)
        for item in run.session.ask("explain", **run.request, at=at)["items"]
    }
    assert levels == {"full", "excerpt", "pointer", "folded"}
    assert sum(len(set(run.evictions)) > 2 for run in runs) > len(runs) / 2


@each_seed
def test_every_event_can_be_had_back(seed):
    run = run_of(seed)
    for position, (body, _) in enumerate(run.events, 1):
        published = body if isinstance(body, bytes) else jsontext.dumps(body)
        assert raw_bytes(run.session, position, max_tokens=5000) == published
        assert isinstance(run.session.ask("expand", ref=position, all_branches=True)["text"], str)


@each_seed
def test_a_prompt_does_not_depend_on_when_requests_were_made(seed):
    run, chosen = run_of(seed), random.Random(seed)
    for session, expected in zip(run.again(), run.replies, strict=True):
        if chosen.random() < 0.3:
            session.service.work_ahead(session.record.scope, UNLIMITED)
        if chosen.random() < 0.15 or expected is run.replies[-1]:
            assert session.ask("assemble", **run.request) == expected


@each_seed
@pytest.mark.slow
def test_a_prompt_does_not_depend_on_caches_or_snapshots(seed, monkeypatch):
    # The run is shared with other tests, so it must be made with the real spacing.
    run, saved = run_of(seed), Shelf()
    monkeypatch.setattr(snapshots, "EVERY", dict(zip(snapshots.EVERY, (3, 5, 7), strict=True)))
    for session, expected in zip(run.again(), run.replies, strict=True):
        if session.record.head % 2:
            session.service = Service(session, Policy(), 0, saved)
        assert session.ask("assemble", **run.request) == expected
    assert saved.loaded


@each_seed
def test_at_gives_the_prompt_of_the_time(seed):
    run = run_of(seed)
    for at in random.Random(seed).sample(range(1, len(run.events) + 1), 10):
        assert run.session.ask("assemble", **run.request, at=str(at)) == run.replies[at - 1]
    assert run.session.ask("assemble", **run.request) == run.replies[-1]


@each_seed
def test_deltas_rebuild_the_full_prompt(seed):
    run, chosen = run_of(seed), random.Random(seed)
    held, etag, deltas = None, None, 0
    for session, expected in zip(run.again(), run.replies, strict=True):
        if chosen.random() < 0.2:
            # Somebody else asks in between.
            session.ask("assemble", **run.request)
            continue
        reply = session.ask("assemble", **run.request, since=etag)
        if delta := reply.pop("delta", None):
            deltas += 1
            key = "input" if "input" in held else "messages"
            reply["request"] = {**held, key: held[key][: delta["keep"]] + delta["append"]}
        assert reply == expected
        held, etag = reply["request"], reply["etag"]
    assert deltas > len(run.events) / 3


@each_seed
def test_closed_steps_keep_their_bytes_between_evictions(seed):
    """What a model was sent is the start of what it is sent next, once its own turn has closed that."""
    run, compared = run_of(seed), 0
    items = [item for item, _ in run.session.memory.stored]
    # The first reasoning in a field of its own shows a habit of the provider's, which earlier turns then follow.
    habit = next(
        (at for at, (body, _) in enumerate(run.events) if "'tool_calls'" in str(body) and "reasoning_content" in body),
        0,
    )
    sent = None
    for at in range(1, len(items)):
        reading = items[at].reading
        is_edit = reading.kind in MAY_CHANGE_THE_PREFIX or "keepline_load_tools" in _tools_in(items[at]) or at == habit
        if is_edit or items[at].replaces or items[at - 1].replaces or run.evictions[at] != run.evictions[at - 1]:
            sent = None
        elif _opens_a_step(items[at - 1], items[at]):
            sent = cached_start(run.replies[at - 1]["request"])
        if sent:
            compared += 1
            assert cached_sequence(run.replies[at]["request"])[: len(sent)] == sent, at + 1
    assert compared


def _tools_in(item):
    return [part.labels.tool for part in item.reading.parts if part.kind == "result"]


def _opens_a_step(before, item):
    answers_a_person = before.reading.role == "user" and not before.rejected
    follows_results = before.reading.kind == "message" and any(part.kind == "result" for part in before.reading.parts)
    speaks = any(part.kind != "thinking" and part.preview for part in item.reading.parts)
    was_heard = any(part.preview for part in before.reading.parts)
    return item.reading.role == "assistant" and speaks and was_heard and (answers_a_person or follows_results)


@pytest.mark.slow
def test_bound_thinking_is_replayed_only_under_the_prefix_that_it_was_made_under():
    replayed = 0
    for seed in SEEDS[1::2]:
        run, made_under = Run(seed, format="anthropic", model="claude-fable-5-2", budget=9000), {}
        for (body, headers), before, reply in zip(run.events[1:], run.replies, run.replies[1:], strict=False):
            if headers.get("Keepline-Format") == "anthropic":
                prefix = signed_prefix(before["request"], len(before["request"]["messages"]))
                made_under |= {block["signature"]: prefix for _, block in thinking_blocks({"messages": [body]})}
            for at, block in thinking_blocks(reply["request"]):
                replayed += 1
                assert signed_prefix(reply["request"], at) == made_under[block["signature"]], (seed, reply["head"])
    assert replayed


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("seed", range(4))
def test_while_everything_fits_the_prompt_is_the_history_unchanged(seed, format):
    events = histories.orderly(seed, format)
    session = messages.session_of(events)
    needed = session.ask("assemble", budget=1_000_000, format=format, recall=False)["tokens"]
    reply = session.ask("assemble", budget=needed + 100, format=format, recall=False)
    sent, published = entries(reply["request"]), [body for body, _ in events]
    if format == "anthropic":
        assert reply["request"]["system"][0]["text"] == published.pop(0)["content"]
        sent, published = unmarked(sent), unmarked(published)
    assert (sent, reply["warnings"]) == (published, [])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_long_session_stays_usable(seed):
    session, request = LocalSession(), {"budget": 4000, "format": FORMATS[seed]}
    for position, (body, headers) in enumerate(histories.hostile(seed, turns=700, edits=False), 1):
        session.add(body, headers)
        if position % 130 == 0:
            assert faults(session.ask("assemble", **request), 4000, FORMATS[seed]) == []
    reply = messages.extend(session, messages.user("Now please list the open orders.")).ask("assemble", **request)
    assert "Now please list the open orders." in text_in(reply)
    session.service = Service(session, Policy(), 1 << 28)
    assert session.ask("assemble", **request) == reply


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("model", ["gpt-5", "claude-sonnet-4-5"])
def test_the_filler_of_an_emptied_conversation_is_counted(format, model):
    session = messages.session_of(messages.user("Hello."), messages.directive("retract", ref="1"))
    reply = session.ask("assemble", budget=2000, format=format, model=model, recall=False)
    assert "Start of the conversation" in str(reply["request"])
    assert faults(reply, 2000, format, family=FAMILIES.get(model)) == []
    assert reply["history_tokens"] == reply["tokens"]

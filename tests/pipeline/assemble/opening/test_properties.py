"""The promises, for any mix of lists, loads and work. KEEPLINE_SEEDS=300 tries more sessions than the default."""

import os
import random
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import msgspec
import pytest

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.record.structure import Structure
from keepline.pipeline.service import Service
from keepline.schemas.requests import AssembleRequest
from support import messages
from support.prompts import cached_sequence, faults, last_eviction, text_in
from support.startup_kit import callable_tools, extends, listed, many_facts, many_skills, many_tools, mcp_tool

WAYS = [
    *((format, None) for format in messages.FORMATS),
    ("openai-chat", "gpt-4o"),
    ("anthropic", "claude-fable-5-1"),
    ("openai-responses", "gpt-5.4"),
]
RULE = "Never deploy on a Friday."
each_seed = pytest.mark.parametrize("seed", range(int(os.environ.get("KEEPLINE_SEEDS", 18))))


class Moment(NamedTuple):
    action: str
    reply: dict
    evicted_at: str | None
    loaded: list


class Run:
    def __init__(self, seed):
        self.random, self.session, self.moments = random.Random(seed), LocalSession(), []
        self.format, model = WAYS[seed % len(WAYS)]
        self.budget = self.random.choice([3500, 5000, 8000, 12_000]) + self.random.randrange(300)
        self.request = {"budget": self.budget, "format": self.format, "model": model, "recall": seed % 7 != 6}
        opening = [self.tools(), self.skills(), self.memory(), messages.system(messages.prose("rules", 300))]
        self.random.shuffle(opening)
        messages.extend(self.session, *opening, self.speak())
        actions = ["work"] * 8 + ["load"] * 4 + ["speak"] * 3 + ["tools", "skills", "memory"]
        for action in ["work", *self.random.choices(actions, k=45)]:
            self.loaded = []
            messages.extend(self.session, getattr(self, action)())
            reply = self.session.ask("assemble", **self.request)
            self.moments.append(Moment(action, reply, last_eviction(self.session, **self.request), self.loaded))

    def tools(self):
        odd = [mcp_tool("a.b"), mcp_tool("a_b"), mcp_tool("查询"), mcp_tool("x" * 90), mcp_tool("bash", pinned=True)]
        odd += [mcp_tool("rare", defer_loading=True)] * self.random.randrange(2)
        tools = many_tools(self.random.choice([0, 3, 40, 200]), words=14) + odd
        self.names = [tool["name"] for tool in tools]
        return listed("tools", tools)

    def skills(self):
        return listed("skills", self.random.sample(many_skills(), self.random.choice([1, 3, 40])))

    def memory(self):
        return listed("memory", [*many_facts(self.random.choice([0, 4, 200])), {"text": RULE, "always": True}])

    def speak(self):
        return messages.user(f"What is in the box marked zq{self.random.randrange(200)}x?", self.format)

    def work(self):
        result = messages.prose(f"out{len(self.moments)}", self.random.choice([20, 300, 900, 6000]))
        return messages.step(f"c{len(self.moments)}", self.random.choice(self.names), {}, result, self.format)

    def load(self):
        asked = self.random.choice(
            [
                {"names": self.random.sample(self.names, 2)},
                {"query": "delete a ticket"},
                {"names": ["list-sensor-guide"]},
            ]
        )
        reply = self.session.ask("load", **asked)
        self.loaded = reply["tools"]
        return messages.step(f"c{len(self.moments)}", "keepline_load_tools", asked, reply["text"], self.format)


run_of = cache(Run)


@each_seed
def test_every_prompt_is_valid_fits_and_holds_what_must_stay(seed):
    run = run_of(seed)
    for moment in run.moments:
        assert faults(moment.reply, run.budget, run.format) == []
        assert RULE in text_in(moment.reply["request"])
        names = callable_tools(moment.reply["request"])
        assert len(names) == len(set(names))
        assert "bash" in names
        assert {*moment.loaded} <= {*names} or any(
            "were loaded do not fit" in each for each in moment.reply["warnings"]
        )


@each_seed
def test_between_evictions_only_tools_change_the_prefix(seed):
    run = run_of(seed)
    is_native = run.request["recall"] and run.request["model"] in ("claude-fable-5-1", "gpt-5.4")
    compared = 0
    for before, after in pairwise(run.moments):
        earlier, later = (cached_sequence(moment.reply["request"]) for moment in (before, after))
        if before.evicted_at != after.evicted_at or after.action == "tools":
            continue
        if after.action == "load" and after.loaded and not is_native:
            earlier, later = earlier[1:], later[1:]
        if after.action == "skills" and "keepline_load_tools" not in callable_tools(before.reply["request"]):
            continue
        assert extends(later, earlier), (after.action, after.reply["head"])
        compared += 1
    assert compared


@each_seed
def test_a_new_replica_gives_the_same_prompt(seed):
    run = run_of(seed)
    for moment in run.moments[::-5]:
        run.session.service = Service(run.session, Policy(), 1 << 28)
        assert run.session.ask("assemble", **run.request, at=moment.reply["head"]) == moment.reply


@each_seed
def test_the_sections_add_up_and_name_the_tools_that_are_sent(seed):
    run = run_of(seed)
    weight, reply = run.session.ask("weigh", **run.request), run.moments[-1].reply
    assert sum(weight["sections"].values()) == reply["tokens"]
    assert min(weight["sections"].values()) >= 0
    sent = {name for name in callable_tools(reply["request"]) if not name.startswith("keepline_")}
    assert {row["name"] for row in weight["tools"] if row["tokens"]} == sent


def test_the_state_does_not_grow_with_the_lists_or_the_calls():
    session = messages.session_of(listed("tools", many_tools(2000, words=7)), listed("memory", many_facts(5000)))
    for number, tool in enumerate(many_tools(600)):
        messages.extend(session, messages.step(f"c{number}", tool["name"], {}, "ok"))
    view = session.service.view_for(session.record, AssembleRequest(budget=8000)).view
    assert len(msgspec.msgpack.encode((view.page().opening, view.structure.equipment))) < 14_000


@pytest.mark.parametrize(("format", "model"), WAYS)
def test_odd_entries_give_a_valid_prompt_and_a_state_that_can_be_saved(format, model):
    odd = "\ud800 \x00<|endoftext|>\n"
    tools = [mcp_tool(odd, odd, server=odd), mcp_tool("keepline.expand"), mcp_tool("keepline_search")]
    tools += [{"name": "bare", "inputSchema": {"properties": {"a": 1}, "items": 2, "enum": 3}}, {"type": "web_search"}]
    session = messages.session_of(
        listed("tools", tools + many_tools()),
        listed("skills", [{"name": odd, "body": odd}, {"name": " ", "description": "x" * 50_000}]),
        listed("memory", [odd, " ", {"text": odd * 2, "always": True}, *many_facts()]),
        messages.user(odd + "zq7x"),
    )
    reply = session.ask("load", names=[odd, "keepline.expand", "bare", "web_search"], query=odd)
    messages.extend(session, messages.step("c", "keepline_load_tools", {}, reply["text"], format))
    request = {"budget": 12_000, "format": format, "model": model}
    prompt = session.ask("assemble", **request)
    assert faults(prompt, 12_000, format) == []
    assert {"keepline_expand_2", "bare"} <= set(callable_tools(prompt["request"]))
    assert session.ask("weigh", **request)["tokens"] == prompt["tokens"]
    view = session.service.view_for(session.record, AssembleRequest(**request)).view
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(view.structure), type=Structure) == view.structure

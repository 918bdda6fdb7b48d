"""Many conversations at once through two gateways. Each request may hold the marker words of its own history alone.

They share an API key, system text, a greeting and old work, and the provider often gives them the same call ids. The
model looks for markers whenever it has the tools. It asks for each without its ending, so that a query is no marker
itself.
"""

import copy
import itertools
import json
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from support.checker import count_tokens
from support.provider_stand_in import Reply
from support.streaming_stand_in import Failure

BUDGET, MOVES, CONVERSATIONS = 5000, 9, 6
MARKER = re.compile(r"zq\d{5}END")
SEEDS = range(int(os.environ.get("KEEPLINE_SEEDS", 1)))


def markers_in(value):
    return set(MARKER.findall(json.dumps(value)))


def without_thinking(value):
    if isinstance(value, list):
        return [without_thinking(one) for one in value if not (isinstance(one, dict) and "thinking" in one)]
    return {key: without_thinking(inner) for key, inner in value.items()} if isinstance(value, dict) else value


class World:
    """The model, and a record of what it was sent for each request of a host."""

    def __init__(self, seed):
        self.seed, self.numbers, self.markers = seed, itertools.count(), []
        self.asked, self.rounds, self.evicted = {}, {}, 0

    def marker(self):
        self.markers.append(word := f"zq{next(self.numbers):05}END")
        return word

    def __call__(self, request):
        name = request["metadata"]["user_id"]
        chance, (own, removed, fails) = random.Random(f"{self.seed} {name}"), self.asked[name]
        if fails:
            raise Failure(429)
        self.rounds.setdefault(name, []).append(request)
        thinking = f"I remember {chance.choice(sorted(own))}." if own and chance.random() < 0.4 else None
        has_recall = "keepline_search" in json.dumps(request["tools"])
        if has_recall and len(self.rounds[name]) == 1:
            others = [*sorted(removed)[-2:], *chance.choices(self.markers or ["zq"], k=2)]
            calls = [("keepline_expand", {"ref": ref}) for ref in (str(chance.randint(1, 30)), "1-14")]
            # Its own comes last, since a full prompt may have room for the newest results alone.
            calls += [("keepline_search", {"query": f'"{word[:7]}"'}) for word in ("zq", *others, *sorted(own)[:1])]
            return Reply(chance.choice(["", "Let me look."]), calls, thinking)
        calls = [("read", {"path": "a"}), *[("keepline_search", {"query": "zq"})] * has_recall]
        return Reply("Done.", calls[: chance.randrange(3)], thinking)

    def with_ids(self, reply):
        """The host's calls get an id that every conversation has, or one that nobody could guess."""
        chance = random.Random(f"{self.seed} {reply['id']}")
        blocks = reply.get("output") or reply.get("content") or reply["choices"][0]["message"].get("tool_calls", ())
        for call in (one for one in blocks if one.get("function", one).get("name") == "read"):
            call["call_id" if "call_id" in call else "id"] = chance.choice(
                ["read_0", f"call_{chance.randbytes(12).hex()}"]
            )
        return reply


class Conversation:
    def __init__(self, world, kind, urls, name, headers):
        self.world, self.urls, self.name, self.chance = world, urls, name, random.Random(f"{world.seed} {name}")
        self.host = kind("", stream=self.chance.random() < 0.5, tool=lambda _: f"It says {world.marker()}.", **headers)
        self.system, self.has_notes, self.removed, self.sent = "Be brief.", self.chance.random() < 0.3, set(), 0
        # Each exchange is a person's message with all that followed it.
        self.exchanges = [[{"role": "user", "content": "hi"}]]

    def say(self, text):
        self.exchanges.append([{"role": "user", "content": text}])

    def ask(self, fails=False, budget=BUDGET):
        host, world = self.host, self.world
        self.sent += 1
        name, history = f"{self.name}/{self.sent}", [message for exchange in self.exchanges for message in exchange]
        note = [{"role": "user", "content": f"Status: {world.marker()}"}] if self.has_notes else []
        host.url, host.history = self.chance.choice(self.urls), [*history, *note]
        fields = {"metadata": {"user_id": name}, "extra_headers": {"Keepline-Budget": str(budget)}}
        fields |= {"system": self.system} if "system" in host.request() else {}
        fields |= {"instructions": self.system} if "instructions" in host.request() else {}
        if host.format == "openai-chat":
            fields["messages"] = [{"role": "system", "content": self.system}, *host.history]
        own, wanted = markers_in([self.system, host.history]), markers_in([self.system, without_thinking(host.history)])
        world.asked[name], length = (wanted, self.removed - own, fails), len(host.history)
        world.evicted += count_tokens(host.format, host.request()) > budget
        self.removed |= own
        try:
            host.step(**fields)
        except (openai.RateLimitError, anthropic.RateLimitError):
            assert fails
            return
        self.exchanges[-1] += host.history[length:]
        rounds = world.rounds[name]
        assert markers_in(rounds) <= own, name
        assert max(count_tokens(host.format, each) for each in rounds) <= budget
        # Within the budget it has them all. Past it, a search brings back the oldest.
        assert (wanted if budget > BUDGET else set(sorted(wanted)[:1])) <= markers_in(rounds), name

    def move(self):
        """Changes the history as an application might. Returns a fork, if it made one."""
        chance, exchanges, fork = self.chance, self.exchanges, None
        at, move = (
            chance.randrange(len(exchanges)),
            chance.choice(["fork", "retry", "again", "trim", "mask", "delete", "back", "system", "on", "on"]),
        )
        if move == "fork":
            fork = copy.copy(self)
            fork.name, fork.chance = f"{self.name}+{self.sent}", random.Random(chance.random())
            fork.host, fork.exchanges, fork.removed = copy.copy(self.host), copy.deepcopy(exchanges), set(self.removed)
        elif move == "again":
            del exchanges[-1][1:]
            self.ask()
        elif move == "trim":
            del exchanges[:at]
        elif move == "mask":
            exchanges[at][0] = {"role": "user", "content": MARKER.sub("[removed]", exchanges[at][0]["content"])}
        elif move == "delete" and len(exchanges) > 1:
            del exchanges[at]
        elif move == "back":
            del exchanges[at + 1 :]
        elif move == "system":
            self.system = f"Be brief. The customer is {self.world.marker()}."
        filler = " ".join(chance.choices(["river", "stone", "maple", "cloud"], k=chance.choice([5, 1500, 2500])))
        self.say(
            chance.choice(
                ["continue", f"My word is {self.world.marker()}. {filler}", f"{filler} {self.world.marker()}"]
            )
        )
        if move == "retry":
            self.ask(fails=True)
        self.ask()
        return fork


@pytest.mark.parametrize("seed", SEEDS)
def test_no_request_holds_a_marker_that_its_history_lacks_and_none_loses_one(start, kind, seed):
    world = World(seed)
    first = start(world, reshape=world.with_ids)
    first.provider.overlooks = "duplicate call id 'read_0'|same role"
    urls = [first.url, start(upstream=first.provider.base_url).url]
    old_work = " ".join(f"word{n}" for n in range(1500))

    def live(conversation, moves):
        forks = []
        for left in reversed(range(moves)):
            if fork := conversation.move():
                forks.append(pool.submit(live, fork, left // 2))
        conversation.say("And now?")
        conversation.ask(budget=100_000)
        return forks

    def begin(number):
        headers = [{}, {"x_session_id": "one-run"}, {"Keepline_Session": f"named-{number}"}][number % 3]
        conversation = Conversation(world, kind, urls, str(number), headers)
        conversation.ask()
        conversation.say(old_work)
        conversation.ask()
        return live(conversation, MOVES)

    with ThreadPoolExecutor(CONVERSATIONS) as pool:
        running = [pool.submit(begin, number) for number in range(CONVERSATIONS)]
        while running:
            running += running.pop(0).result()
    # A fork that fits is first sent as it came, with thinking that was signed under the prompts of its origin.
    assert [fault for each in first.provider.refusals for fault in each if "bound to a different" not in fault] == []
    assert world.evicted > len(world.rounds) / 4

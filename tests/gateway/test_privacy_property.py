"""Many conversations at once through two gateways. Each request may hold the marker words of its own history alone.

They share an API key, system text, a greeting and old work, and the provider often gives them the same call ids. The
model looks for markers whenever it has the tools. It asks for each without its ending, so that a query is no marker
itself.

In the second test they also have spaces, parents and teammates, and a request may hold what those give it.
"""

import copy
import itertools
import json
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import anthropic
import openai
import pytest

from keepline.ops.stack import Stack
from support.checker import count_tokens
from support.provider_stand_in import Reply
from support.streaming_stand_in import Failure
from support.teams import TEAMS, settings_in

BUDGET, MOVES, CONVERSATIONS = 5000, 9, 6
MARKER = re.compile(r"zq\d{5}END")
SEEDS = range(int(os.environ.get("KEEPLINE_SEEDS", 1)))
TEAM, OUTSIDER = ("planner", "worker-1", "worker-2"), "loner"
KEYS = {agent: f"{agent}-0123456789abcdef" for agent in (*TEAM, OUTSIDER)}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("privacy")
    settings = f'[teams]\nrelease = {json.dumps(TEAMS["release"])}\n[spaces]\n"common-*" = "release"\n'
    with Stack(folder / "data", environment=settings_in(folder, settings)) as running:
        yield running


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


@pytest.mark.slow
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


@dataclass(eq=False)
class Member:
    """A conversation with its ties. Its markers are in rules, in other words, and in the results that it shares."""

    agent: str
    space: str
    # Empty if it names none.
    session: str
    parent: "Member | None" = None
    # Its parent is named by its host's own header, which cannot name another agent.
    is_hosts_subagent: bool = False
    receiver: "Member | None" = None
    rules: set = field(default_factory=set)
    words: set = field(default_factory=set)
    gifts: set = field(default_factory=set)
    requests: list = field(default_factory=list)

    def headers(self, run):
        given = {"Keepline-Key": KEYS[self.agent], "Keepline-Space": self.space, "x-session-id": run}
        given["thread-id" if self.is_hosts_subagent else "Keepline-Session"] = self.session
        if self.is_hosts_subagent:
            given["x-parent-session-id"] = self.parent.session
        elif self.parent:
            given |= {"Keepline-Parent": self.parent.session, "Keepline-Parent-Agent": self.parent.agent}
        if self.receiver:
            given["Keepline-Share-With"] = f"{self.receiver.agent}/{self.receiver.session}"
        return {name: value for name, value in given.items() if value}

    def is_in_a_team_with(self, other):
        return self.agent in TEAM and other.agent in TEAM

    @property
    def is_refused(self):
        asked = (None if self.is_hosts_subagent else self.parent, self.receiver)
        return any(other and not self.is_in_a_team_with(other) for other in asked)

    @property
    def reach(self):
        """Equal for the members that may recall each other."""
        is_common = self.space.startswith("common-") and self.agent in TEAM
        return (self.space, "" if is_common else self.agent) if self.space else self

    def inherited(self):
        """A model wrote the rules of a member that has a parent, so those go no further."""
        if not (self.parent and self.is_in_a_team_with(self.parent)) or self.is_refused:
            return set()
        return self.parent.inherited() if self.parent.parent else self.parent.rules

    def given(self, members):
        return self.inherited().union(*(one.gifts for one in members if one.receiver is self))

    def allowed(self, members):
        peers = [one for one in members if one.reach == self.reach]
        return self.given(members).union(*(one.rules | one.words | one.gifts for one in peers))


def members_of(chance, run):
    """Each agent has a session of the same name in each space. Of the others, most have ties and no name."""
    spaces = ["", f"own-{run}", f"common-{run}"]
    members = [
        Member(agent, space, f"{run}-{space}") for agent in ("planner", "worker-1", OUTSIDER) for space in spaces
    ]
    for number, agent in enumerate([*TEAM * 4, *[OUTSIDER] * 3]):
        is_hosts = number % 4 == 0
        named = [one for one in members if one.session and not one.is_refused]
        mates = [one for one in named if one.agent in TEAM]
        own = [one for one in named if one.agent == agent]
        parent = chance.choice(own if is_hosts and own else mates)
        member = Member(agent, chance.choice(["", *spaces]), f"{run}-{number}" * (number % 2 == 0), parent)
        member.is_hosts_subagent = is_hosts and parent.agent == agent
        member.receiver = chance.choice([None, *chance.sample(mates, 2)]) if agent in TEAM else None
        members.append(member)
    outsider = next(one for one in members if one.agent == OUTSIDER)
    return [
        *members,
        *(Member(agent, space, "") for agent in ("worker-1", OUTSIDER) for space in ["", *spaces]),
        Member("worker-1", "", "", members[3]),
        Member("worker-1", "", "", members[4]),
        Member("worker-1", "", "", next(one for one in members if one.parent and one.session)),
        Member("worker-2", "", "", outsider),
        Member("worker-2", "", "", receiver=outsider),
        Member(OUTSIDER, "", "", receiver=members[0]),
    ]


class Snoop:
    """A model that reads a result, shares it with everybody, and then reads all that it can."""

    def __init__(self, members):
        self.members, self.stages, self.refs = members, {}, []

    def __call__(self, request):
        number, move = request["metadata"]["user_id"].split()
        member, text = self.members[int(number)], json.dumps(request)
        member.requests.append(request)
        self.refs += [ref for ref in re.findall(r"@[0-9a-f]{10}", text) if ref not in self.refs]
        self.stages[number, move] = stage = self.stages.get((number, move), 0) + 1
        if move == "read":
            return Reply(calls=[("read", {"path": "a"})])
        if stage > 1 or move == "greet" or "keepline_search" not in json.dumps(request["tools"]):
            return Reply("Done.")
        if move == "share":
            names = {f"{one.agent}/{one.session}" for one in [*self.members[:9:2], member.receiver] if one}
            calls = [("keepline_share", {"to": name, "note": "yours"}) for name in sorted(names)]
            return Reply("Done.", calls if member.receiver else [])
        refs = [*re.findall(r"keepline ref (\d+): shared", text), *(f"{ref}:1-30" for ref in self.refs[-8:])]
        calls = [("keepline_search", {"query": query}) for query in ('"zq"', "Never open", "parcel")]
        return Reply(calls=[*calls, *(("keepline_expand", {"ref": ref}) for ref in refs)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_request_holds_what_its_space_its_parent_and_its_teammates_give_it_and_no_more(start, kind, name, seed):
    chance, world = random.Random(f"{seed} {kind.format}"), World(seed)
    members = members_of(chance, name)
    settings = {"agent": "", "teams": TEAMS, "keys": tuple(f"{agent}:{key}" for agent, key in KEYS.items())}
    first = start(Snoop(members), **settings)
    urls = [first.url, start(upstream=first.provider.base_url, **settings).url]
    hosts = [kind("", stream=chance.random() < 0.5, **one.headers(name)) for one in members]

    def marked(markers):
        markers.add(word := world.marker())
        return word

    def play(number, move):
        member, host = members[number], hosts[number]
        host.url = urls[(number + len(move)) % 2]
        if member.is_refused:
            assert host.post().status_code == 403
            return
        if move == "greet":
            host.history = [{"role": "user", "content": "hi"}]
        elif move == "read":
            host.say(f"My word is {marked(member.words)}. Never open {marked(member.rules)}.")
            host.tool = lambda _: f"The parcel holds {marked(member.gifts if member.receiver else member.words)}."
        elif move == "snoop":
            host.say("Look around.")
        host.step(metadata={"user_id": f"{number} {move}"})

    with ThreadPoolExecutor(CONVERSATIONS) as pool:
        for move in ("greet", "read", "share", "snoop"):
            list(pool.map(play, chance.sample(range(len(members)), len(members)), itertools.repeat(move)))
    recalled = 0
    for member in members:
        seen, given = markers_in(member.requests), member.given(members)
        assert seen <= member.allowed(members), member.headers(name)
        assert given <= seen, member.headers(name)
        recalled += bool(seen - given - member.rules - member.words - member.gifts)
    assert recalled >= 4 and first.provider.refusals == []

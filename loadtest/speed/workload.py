"""Endless sessions, cut from recorded or generated steps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from random import Random

from keepline.client.events import encode
from keepline.loadtest.quality.loading import load_histories
from keepline.loadtest.speed import synthetic
from keepline.pipeline.text import tokens
from keepline.pipeline.transcripts.model import Json
from keepline.schemas.errors import bad_request

# Messages up to and including the last result of one assistant turn.
Step = list[Json]

_SAMPLED_STEPS = 200


@dataclass(frozen=True)
class Workload:
    source: str
    seed: int
    opening: list[Json]
    steps: list[Step]

    @classmethod
    def generated(cls, seed: int) -> "Workload":
        return cls("generated", seed, *synthetic.generate(seed))

    @classmethod
    def recorded(cls, paths: Sequence[Path], seed: int, encoding: str | None = None) -> "Workload":
        histories, _ = load_histories(paths, encoding)
        steps = [step for history in histories for step in steps_of(one.message for one in history.messages)]
        if not steps:
            raise bad_request("the paths given hold no transcript with a tool call and its result")
        # A recorded system text may not fit the budget by itself.
        return cls(f"{len(histories):,} transcripts", seed, synthetic.generate(seed)[0], steps)

    @cached_property
    def tokens_per_byte(self) -> float:
        """Of messages as JSON, from a sample. It only decides how much history to publish."""
        sample = [message for step in self.steps[:: max(len(self.steps) // _SAMPLED_STEPS, 1)] for message in step]
        return sum(map(text_tokens, sample)) / sum(len(encode(message)) for message in sample)

    def script(self, name: str) -> "Script":
        """The same name gives the same messages."""
        return Script(self, Random(f"{self.seed} {name}"))


class Script:
    """One session's messages. No two are equal, here or in another script, because the store keeps equal ones once."""

    def __init__(self, workload: Workload, random: Random) -> None:
        self._random = random
        self._workload = workload
        self._positions = count(random.randrange(len(workload.steps)))
        self.opening = self._marked(workload.opening)

    def step(self) -> Step:
        steps = self._workload.steps
        return self._marked(steps[next(self._positions) % len(steps)])

    def events(self, at_least: int) -> Iterator[Json]:
        while at_least > 0:
            step = self.step()
            at_least -= len(step)
            yield from step

    def tokens(self, about: float) -> Iterator[Json]:
        while about > 0:
            step = self.step()
            about -= sum(len(encode(message)) for message in step) * self._workload.tokens_per_byte
            yield from step

    def _marked(self, messages: list[Json]) -> list[Json]:
        ids: dict[str, str] = {}
        marked = [dict(message) for message in messages]
        for message in marked:
            if calls := message.get("tool_calls"):
                ids = {call["id"]: f"call_{self._random.getrandbits(64):016x}" for call in calls}
                message["tool_calls"] = [{**call, "id": ids[call["id"]]} for call in calls]
                continue
            if message["role"] == "tool":
                message["tool_call_id"] = ids[message["tool_call_id"]]
            content, mark = message["content"], f"\n{self._random.getrandbits(40)}"
            message["content"] = content + (mark if isinstance(content, str) else [{"type": "text", "text": mark}])
        return marked


def text_tokens(message: Json) -> int:
    """At least 1, and never more than the message costs in a prompt."""
    content = message.get("content") or ""
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    texts += [call["function"]["arguments"] for call in message.get("tool_calls") or ()]
    return 1 + sum(map(tokens.count, texts))


def steps_of(messages: Iterable[Json]) -> Iterator[Step]:
    """Leaves out system text, and turns whose calls and results do not pair up."""
    talk: list[Json] = []
    turn: list[Json] = []
    waiting: set[str] = set()
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = {call["id"] for call in calls}
            turn = [message]
            if len(waiting) < len(calls):
                waiting = set()
        elif message["role"] in ("user", "assistant"):
            talk.append(message)
        elif message.get("tool_call_id") in waiting:
            waiting.remove(message["tool_call_id"])
            turn.append(message)
            if not waiting:
                yield talk + turn
                talk = []

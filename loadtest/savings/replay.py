"""Plays one recorded conversation through keepline, and asks for a prompt wherever the agent called its model."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, takewhile
from typing import NamedTuple

from keepline.loadtest.quality.content import Content, content_of, leaves
from keepline.loadtest.quality.history import History, Recorded, chat_history
from keepline.loadtest.quality.measures import Scorer, Tally
from keepline.loadtest.quality.policy import PolicyFactory
from keepline.loadtest.quality.prepared import Prepared, Turn
from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.formats.profiles import find_profile
from keepline.pipeline.savings import LoggedCall, Replayed, fit, with_keepline
from keepline.pipeline.transcripts.model import Thread, TranscriptEvent
from keepline.pipeline.transcripts.usage import ModelCall
from keepline.schemas.errors import KeeplineError
from keepline.schemas.usage import Usage

# Anthropic finds a cached prefix only this many blocks before a prompt's end. Other providers do better.
_LOOK_BACK = 20
# A history below this share of the budget is sent whole, which spares asking for its prompt.
_SURELY_FITS = 0.8


class Outcome(NamedTuple):
    """One call with keepline."""

    usage: Usage
    # Whether the prompt lacked a string or a line that the agent's next calls used.
    lacked: bool


class Conversation:
    """`calls` are the log's. If it records no usage, each turn stands for a call that sent the whole history."""

    def __init__(self, name: str, thread: Thread) -> None:
        self.name = name
        self._messages, placed = _placed_calls(thread)
        self._before = [0, *accumulate(content_of(message).tokens for message, _ in self._messages)]
        self.has_usage = bool(placed)
        if not placed:
            turns = (at for at, (message, _) in enumerate(self._messages) if message["role"] == "assistant")
            placed = [(at, ModelCall("", None, Usage(input=self._before[at]))) for at in turns]
        self._places = [at for at, _ in placed]
        self.calls = [call for _, call in placed]
        self._logged = [LoggedCall(call.usage, self._before[at]) for at, call in placed]
        self._profile = find_profile(self.calls[-1].model if placed else None, "openai-chat")[0]
        self.fit = fit(self._logged or [LoggedCall(Usage(), 0)], self._profile.factor)

    def replay(self, keepline: PolicyFactory, budget: int, counted: Sequence[bool]) -> tuple[list[Outcome], Tally]:
        """Each call's outcome, and the measures of those that are `counted`. Raises `budget_too_small`."""
        if self._profile.window >= max(call.usage.prompt for call in self.calls):
            budget = min(budget, self._profile.window - self.fit.startup)
        room = max(int(budget / self.fit.rate), 1)
        prompts, lacked = [], []
        scorer: Scorer | None = None
        last: list[Content] = []
        for at, is_counted, request in zip(self._places, counted, self._requests(keepline, room), strict=True):
            prompt = _contents(request)
            prompts.append(Replayed(sum(each.tokens for each in prompt), _reusable(last, prompt)))
            last, missed = prompt, _missed(scorer)
            if is_counted and self._before[at] > room and (turn := self._turns.get(at)):
                scorer = scorer or Scorer(self._prepared, room)
                scorer.score(turn, request)
            lacked.append(_missed(scorer) > missed)
        usages = with_keepline(self._logged, prompts, self.fit)
        return list(map(Outcome, usages, lacked)), scorer.tally if scorer else Tally()

    def _requests(self, keepline: PolicyFactory, room: int) -> Iterator[Json]:
        probe = keepline(room)
        probe.add({"role": "user", "content": "?"}, {})
        tools = probe.prompt().get("tools")
        own = _contents({"tools": tools, "messages": []})
        fits = _SURELY_FITS * room - 2 * sum(each.tokens for each in own)
        session, added = keepline(room), 0
        for at in self._places:
            if self._before[at] <= fits or not at:
                yield {"tools": tools, "messages": [message for message, _ in self._messages[:at]]}
                continue
            for message, headers in self._messages[added:at]:
                session.add(message, headers)
            added = at
            yield session.prompt()

    @cached_property
    def _prepared(self) -> Prepared:
        return Prepared(History(self.name, self._messages))

    @cached_property
    def _turns(self) -> dict[int, Turn]:
        return {turn.at: turn for turn in self._prepared.turns}


def _placed_calls(thread: Thread) -> tuple[list[Recorded], list[tuple[int, ModelCall]]]:
    """The conversation as chat messages, and each call with the place of its reply among them."""
    ends = {event.call.id or end: (end, event.call) for end, event in enumerate(thread.events, 1) if event.call}
    messages: list[Recorded] = []
    placed, start = [], 0
    for end, call in sorted(ends.values(), key=lambda pair: pair[0]):
        added = _as_chat(thread.events[start:end])
        messages += added
        # A reply that is only thinking leaves no chat message.
        placed.append((len(messages) - (bool(added) and added[-1].message["role"] == "assistant"), call))
        start = end
    return messages + _as_chat(thread.events[start:]), placed


def _as_chat(events: list[TranscriptEvent]) -> list[Recorded]:
    """Without the messages that keepline would reject. Their tokens still show in the log's usage."""
    try:
        return chat_history(Thread("", events))
    except KeeplineError:
        return [message for event in events for message in _as_chat([event])] if len(events) > 1 else []


def _contents(request: Json) -> list[Content]:
    tools = [{"role": "system", "content": " ".join(leaves(request["tools"]))}] if request.get("tools") else []
    return [content_of(message) for message in (*tools, *request["messages"])]


def _reusable(last: list[Content], prompt: list[Content]) -> int:
    pairs = takewhile(lambda pair: pair[0].fields == pair[1].fields, zip(prompt, last, strict=False))
    shared = [content for content, _ in pairs]
    if len(last) - len(shared) > _LOOK_BACK:
        shared = list(takewhile(lambda content: content.role == "system", shared))
    return sum(content.tokens for content in shared)


def _missed(scorer: Scorer | None) -> int:
    return scorer.tally.counts["strings_missed"] + scorer.tally.counts["lines_missed"] if scorer else 0

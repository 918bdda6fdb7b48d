"""Plays one recorded conversation through keepline, and asks for a prompt wherever the agent called its model."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, takewhile
from typing import NamedTuple

from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.formats.profiles import default_budget, find_profile
from keepline.pipeline.savings.estimate import LoggedCall, ReplayedPrompt, calls_that_fit, fit, with_keepline
from keepline.pipeline.scoring.content import MessageContent, content_of, leaves
from keepline.pipeline.scoring.history import ChatHistory, RecordedMessage, chat_history
from keepline.pipeline.scoring.measures import Scorer, Scores
from keepline.pipeline.scoring.policy import PolicyFactory
from keepline.pipeline.scoring.prepared import PreparedHistory, RecordedTurn
from keepline.pipeline.transcripts.copies import call_id
from keepline.pipeline.transcripts.model import Thread, TranscriptEvent
from keepline.pipeline.transcripts.usage import ModelCall
from keepline.schemas.errors import KeeplineError
from keepline.schemas.headers import TIME, asked_of
from keepline.schemas.usage import Usage
from keepline.schemas.vocabulary import SYSTEM_ROLES

# Anthropic finds a cached prefix only this many blocks before a prompt's end. Other providers do better.
_LOOK_BACK = 20
_ONE_TOKEN = " x"


class ReplayedCall(NamedTuple):
    """One call with keepline."""

    usage: Usage
    # Whether the prompt lacked a string or a line that the agent's next calls used.
    lacked: bool


class RecordedConversation:
    """`calls` are the log's. If it records no usage, each turn stands for a call that sent the whole history."""

    def __init__(self, name: str, thread: Thread, digest: str) -> None:
        self.name = name
        self._messages, placed = _placed_calls(thread)
        self._before = [0, *accumulate(content_of(message).tokens for message, _ in self._messages)]
        self.has_usage = bool(placed)
        if not placed:
            # Two conversations are the same for as long as they agree, if they began at the same moment.
            id = next(filter(None, (event.headers.get(TIME) for event in thread.events)), digest + thread.name)
            for at, (message, _) in enumerate(self._messages):
                id = call_id(id, message)
                if message["role"] == "assistant":
                    placed.append((at, ModelCall(id, None, Usage(input=self._before[at]))))
        self._places = [at for at, _ in placed]
        self.calls = [call for _, call in placed]
        self._logged = [LoggedCall(call.usage, self._before[at]) for at, call in placed]
        self._profile = find_profile((self.calls[-1].model if placed else None) or _last_model(thread), "openai-chat")[
            0
        ]
        self.fit = fit(self._logged or [LoggedCall(Usage(), 0)], self._profile.factor)
        system = sum(1 for _ in takewhile(lambda each: each.message["role"] in SYSTEM_ROLES, self._messages))
        # The real tokens of the host's system text and tools, whether or not the log has their text.
        self.opening_tokens = self.fit.real(self._before[system])
        self.default_budget = default_budget(self._profile.window, self.opening_tokens)

    def replay(
        self, keepline: PolicyFactory, budget: int, counted: Sequence[bool]
    ) -> tuple[list[ReplayedCall], Scores]:
        """Each call's outcome, and the measures of those that are `counted`. Raises `budget_too_small`."""
        budget = min(budget, self._profile.window or budget)
        first = calls_that_fit(self._logged, budget)
        places = self._places[first:]
        room = int((budget - self.fit.startup) / self.fit.rate)
        if places and room < 1:
            raise KeeplineError("budget_too_small", "the start-up tokens alone fill the budget")
        prompts, lacked = [], [False] * first
        scorer: Scorer | None = None
        last: list[MessageContent] = []
        for at, is_counted, request in zip(
            places, counted[first:], self._requests(keepline, room, places), strict=True
        ):
            prompt = _contents(request)
            prompts.append(ReplayedPrompt(sum(each.tokens for each in prompt), _reusable(last, prompt)))
            last, missed = prompt, _missed(scorer)
            if is_counted and (turn := self._turns.get(at)):
                scorer = scorer or Scorer(self._prepared, room)
                scorer.score(turn, request)
            lacked.append(_missed(scorer) > missed)
        usages = with_keepline(self._logged, prompts, self.fit)
        return list(map(ReplayedCall, usages, lacked)), scorer.scores if scorer else Scores()

    def _requests(self, keepline: PolicyFactory, room: int, places: Sequence[int]) -> Iterator[Json]:
        """keepline's prompts without the start-up tokens, which have `room` counted tokens beside them."""
        if not places:
            return
        # The log lacks the text of the start-up tokens. Filler of the same size stands in for it, because the parts of
        # a prompt are sized as shares of the whole budget.
        startup = round(self.fit.startup / self.fit.rate)
        stand_in = [{"role": "system", "content": _ONE_TOKEN * startup}] if startup else []
        session, added = keepline(startup + room), 0
        for message in stand_in:
            session.add(message, {})
        for at in places:
            for message, headers in self._messages[added:at]:
                session.add(message, headers)
            added, request = at, session.prompt()
            yield request | {"messages": request["messages"][len(stand_in) :]}

    @cached_property
    def _prepared(self) -> PreparedHistory:
        return PreparedHistory(ChatHistory(self.name, self._messages))

    @cached_property
    def _turns(self) -> dict[int, RecordedTurn]:
        return {turn.at: turn for turn in self._prepared.turns}


def _last_model(thread: Thread) -> str | None:
    for event in reversed(thread.events):
        with suppress(KeeplineError):
            if (asked := asked_of(event.headers)) and (model := asked.answered_by or asked.model):
                return model
    return None


def _placed_calls(thread: Thread) -> tuple[list[RecordedMessage], list[tuple[int, ModelCall]]]:
    """The conversation as chat messages, and each call with the place of its reply among them."""
    ends = {event.call.id: (end, event.call) for end, event in enumerate(thread.events, 1) if event.call}
    messages: list[RecordedMessage] = []
    placed, start = [], 0
    for end, call in sorted(ends.values(), key=lambda pair: pair[0]):
        added = _as_chat(thread.events[start:end])
        messages += added
        # A reply that is only thinking leaves no chat message.
        has_reply = bool(added) and added[-1].message["role"] == "assistant"
        placed.append((len(messages) - 1 if has_reply else len(messages), call))
        start = end
    return messages + _as_chat(thread.events[start:]), placed


def _as_chat(events: list[TranscriptEvent]) -> list[RecordedMessage]:
    """Without the messages that keepline would reject. Their tokens still show in the log's usage."""
    try:
        return chat_history(Thread("", events))
    except KeeplineError:
        return [message for event in events for message in _as_chat([event])] if len(events) > 1 else []


def _contents(request: Json) -> list[MessageContent]:
    tools = [{"role": "system", "content": " ".join(leaves(request["tools"]))}] if request.get("tools") else []
    return [content_of(message) for message in (*tools, *request["messages"])]


def _reusable(last: list[MessageContent], prompt: list[MessageContent]) -> int:
    pairs = takewhile(lambda pair: pair[0].fields == pair[1].fields, zip(prompt, last, strict=False))
    shared = [content for content, _ in pairs]
    if len(last) - len(shared) > _LOOK_BACK:
        shared = list(takewhile(lambda content: content.role == "system", shared))
    return sum(content.tokens for content in shared)


def _missed(scorer: Scorer | None) -> int:
    return scorer.scores.counts["strings_missed"] + scorer.scores.counts["lines_missed"] if scorer else 0

"""The published rules that keepline is compared with. Each ends in a sliding window where it does not fit."""

from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.scoring.content import content_of
from keepline.pipeline.scoring.policy import PolicyFactory

STEPPED_LOW_WATER = 0.6
WHOLE_HISTORY_TOKENS = 200_000
UNMASKED_RESULTS = 10
# opencode's figures, as shares of the window of 128,000 tokens that they were set for.
PRUNE_PROTECTED = 40_000 / 128_000
PRUNE_MINIMUM = 20_000 / 128_000
PRUNE_PROTECTED_TURNS = 2
PRUNE_PROTECTED_TOOLS = ("skill",)

_CLEARED = "[old tool result cleared]"


class SlidingWindow:
    """The first message if it is system text, and as many of the newest as fit, like LangChain's trim_messages."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._messages: list[Json] = []
        self._tokens: list[int] = []
        self._opening = 0

    def add(self, message: Json, headers: dict[str, str]) -> None:
        if message["role"] == "system" and not self._messages:
            self._opening = 1
        self._messages.append(message)
        self._tokens.append(content_of(message).tokens)

    def prompt(self) -> Json:
        return self._request(self._start_within(self._budget))

    def _start_within(self, tokens: float) -> int:
        room = tokens - sum(self._tokens[: self._opening])
        start = len(self._messages)
        while start > self._opening and self._tokens[start - 1] <= room:
            start -= 1
            room -= self._tokens[start]
        # A result cannot be sent without its call.
        while start < len(self._messages) and self._messages[start]["role"] == "tool":
            start += 1
        return start

    def _request(self, start: int) -> Json:
        return {"messages": self._messages[: self._opening] + self._messages[max(start, self._opening) :]}

    def _clear(self, index: int) -> None:
        self._messages[index] = self._messages[index] | {"content": _CLEARED}
        self._tokens[index] = content_of(self._messages[index]).tokens


class SteppedWindow(SlidingWindow):
    """Grows until it is full, then is cut in one go, which keeps the provider's cache warm."""

    _start = 0

    def prompt(self) -> Json:
        if self._start_within(self._budget) > max(self._start, self._opening):
            self._start = self._start_within(self._budget * STEPPED_LOW_WATER)
        return self._request(self._start)


class MaskResults(SlidingWindow):
    """Replaces all but the newest results by a notice, as SWE-agent does."""

    def __init__(self, budget: int) -> None:
        super().__init__(budget)
        self._unmasked: list[int] = []

    def add(self, message: Json, headers: dict[str, str]) -> None:
        super().add(message, headers)
        if message["role"] == "tool":
            self._unmasked.append(len(self._messages) - 1)
            if len(self._unmasked) > UNMASKED_RESULTS:
                self._clear(self._unmasked.pop(0))


class OpencodePrune(SlidingWindow):
    """Clears results behind the newest user turns and a protected amount of output, if that frees enough."""

    def __init__(self, budget: int) -> None:
        super().__init__(budget)
        self._prunable: list[int] = []
        self._user_turns: list[int] = []
        self._protected_calls: set[str] = set()

    def add(self, message: Json, headers: dict[str, str]) -> None:
        super().add(message, headers)
        content = content_of(message)
        if content.role == "user":
            self._user_turns.append(len(self._messages) - 1)
        elif content.role == "assistant":
            self._protected_calls = {id for id, name, _ in content.calls if name.lower() in PRUNE_PROTECTED_TOOLS}
        elif content.role == "tool" and content.answers not in self._protected_calls:
            self._prunable.append(len(self._messages) - 1)

    def prompt(self) -> Json:
        old = self._old_results()
        if sum(self._tokens[index] for index in old) > self._budget * PRUNE_MINIMUM:
            for index in old:
                self._clear(index)
            del self._prunable[: len(old)]
        return super().prompt()

    def _old_results(self) -> list[int]:
        if len(self._user_turns) < PRUNE_PROTECTED_TURNS:
            return []
        old = [index for index in self._prunable if index < self._user_turns[-PRUNE_PROTECTED_TURNS]]
        room = self._budget * PRUNE_PROTECTED
        while old and self._tokens[old[-1]] <= room:
            room -= self._tokens[old.pop()]
        return old


BASELINES: dict[str, PolicyFactory] = {
    "sliding window": SlidingWindow,
    "stepped window": SteppedWindow,
    "mask old results": MaskResults,
    "opencode prune": OpencodePrune,
    # No budget at all, until a large model's window is full.
    "whole history": lambda budget: SteppedWindow(WHOLE_HISTORY_TOKENS),
}

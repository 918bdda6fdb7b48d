"""Scores a prompt against what the recorded agent really did next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import takewhile
from typing import Literal, NamedTuple

from keepline.loadtest.quality.content import Content, content_of, exact_strings, leaves, whole_lines
from keepline.loadtest.quality.history import History
from keepline.loadtest.quality.lasting import Lasting, lasting_items
from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.tokens import count

CACHED_PRICE = 0.1
FRESH_PRICE = 1.25
MIN_REQUEST_CHARS = 20
MAX_REQUEST_SHARE = 1 / 8

MissKind = Literal["string", "line", "request", "lasting"]


class Step(NamedTuple):
    """An assistant turn, and what a prompt for it should hold: each text with the latest message that had it."""

    at: int
    needs: dict[MissKind, dict[str, int]]


class Miss(NamedTuple):
    history: str
    # Both are indexes into the history's messages.
    step: int
    kind: MissKind
    text: str
    held_by: int


@dataclass
class Tally:
    steps: int = 0
    strings_needed: int = 0
    strings_missed: int = 0
    lines_needed: int = 0
    lines_missed: int = 0
    steps_with_requests: int = 0
    steps_with_requests_kept: int = 0
    lasting_items: int = 0
    lasting_items_kept: int = 0
    cached_tokens: int = 0
    fresh_tokens: int = 0
    over_budget: int = 0
    invalid: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    def figures(self) -> dict[str, float | None]:
        """Shares from 0 to 1, and the mean cost of a step. None where there was nothing to measure."""
        ratios = {
            "strings_missed": (self.strings_missed, self.strings_needed),
            "lines_missed": (self.lines_missed, self.lines_needed),
            "requests_kept": (self.steps_with_requests_kept, self.steps_with_requests),
            "lasting_kept": (self.lasting_items_kept, self.lasting_items),
            "cost": (CACHED_PRICE * self.cached_tokens + FRESH_PRICE * self.fresh_tokens, self.steps),
        }
        return {name: part / whole if whole else None for name, (part, whole) in ratios.items()}


def plan_steps(history: History, budget: int) -> tuple[int | None, list[Step]]:
    """The last assistant turn at which the history fits, and the turns after it, which are the ones scored."""
    lasting: dict[int, list[Lasting]] = {}
    for item in lasting_items(history.messages):
        lasting.setdefault(item.at, []).append(item)
    past = _Past(budget)
    last_fitting, steps = None, []
    for at, (message, _) in enumerate(history.messages):
        content = content_of(message)
        if content.role == "assistant":
            if past.tokens > budget:
                steps.append(Step(at, past.needs(content)))
            else:
                last_fitting = at
        past.add(at, content, lasting.get(at, []))
    return last_fitting, steps


@dataclass
class _Past:
    budget: int
    tokens: int = 0
    strings: dict[str, int] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    lasting: dict[str, Lasting] = field(default_factory=dict)
    requests: list[list[Lasting]] = field(default_factory=list)

    def add(self, at: int, content: Content, lasting: list[Lasting]) -> None:
        self.tokens += content.tokens
        self.strings.update(dict.fromkeys(content.strings, at))
        self.lines.update(dict.fromkeys(content.lines, at))
        self.lasting.update({item.key: item for item in lasting})
        written = [item for item in lasting if item.human]
        text = "".join(item.text for item in written)
        if len(text) >= MIN_REQUEST_CHARS and count(text) <= self.budget * MAX_REQUEST_SHARE:
            self.requests.append(written)

    def needs(self, turn: Content) -> dict[MissKind, dict[str, int]]:
        return {
            "string": {
                text: self.strings[text] for text in sorted(exact_strings(turn.arguments) & self.strings.keys())
            },
            "line": {text: self.lines[text] for text in sorted(whole_lines(turn.arguments) & self.lines.keys())},
            "request": {item.text: item.at for request in self.requests[:1] + self.requests[-1:] for item in request},
            "lasting": {item.text: item.at for item in self.lasting.values()},
        }


class Scorer:
    """Scores one policy's prompts for one history, in order."""

    def __init__(self, history: str, budget: int, keep_misses: bool = False) -> None:
        self.tally = Tally()
        self.misses: list[Miss] = []
        self._history = history
        self._budget = budget
        self._keep_misses = keep_misses
        self._last: list[Content] = []

    def warm(self, request: Json) -> None:
        """A prompt that is not scored, but that the provider has cached."""
        self._last = _contents(request)

    def score(self, step: Step, request: Json) -> None:
        prompt = _contents(request)
        missed = dict(_missed(step, prompt))
        tokens = sum(content.tokens for content in prompt)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(prompt, self._last, strict=False))
        cached = sum(content.tokens for content, _ in shared)
        self._last = prompt
        self.tally += Tally(
            steps=1,
            strings_needed=len(step.needs["string"]),
            strings_missed=len(missed["string"]),
            lines_needed=len(step.needs["line"]),
            lines_missed=len(missed["line"]),
            steps_with_requests=bool(step.needs["request"]),
            steps_with_requests_kept=bool(step.needs["request"]) and not missed["request"],
            lasting_items=len(step.needs["lasting"]),
            lasting_items_kept=len(step.needs["lasting"]) - len(missed["lasting"]),
            cached_tokens=cached,
            fresh_tokens=tokens - cached,
            over_budget=tokens > self._budget,
            invalid=not is_paired(prompt),
        )
        if self._keep_misses:
            for kind, texts in missed.items():
                self.misses += [Miss(self._history, step.at, kind, text, step.needs[kind][text]) for text in texts]


def is_paired(prompt: Sequence[Content]) -> bool:
    """Every call is answered once, straight after its message, and every result answers a call."""
    waiting: list[str] = []
    for content in prompt:
        if content.role != "tool":
            if waiting:
                return False
            waiting = [id for id, _, _ in content.calls]
        elif content.answers in waiting:
            waiting.remove(content.answers)
        else:
            return False
    return not waiting


def _contents(request: Json) -> list[Content]:
    """The prompt in the order that a provider caches it, so tool definitions lead."""
    # Providers charge for a definition's names, types and descriptions, not for the JSON around them.
    tools = [{"role": "tools", "content": " ".join(leaves(request["tools"]))}] if request.get("tools") else []
    return [content_of(message) for message in (*tools, *request["messages"])]


def _missed(step: Step, prompt: list[Content]) -> Iterator[tuple[MissKind, list[str]]]:
    strings, lines = set(step.needs["string"]), set(step.needs["line"])
    for content in prompt:
        strings -= strings & content.strings
        lines -= lines & content.lines
    yield "string", sorted(strings)
    yield "line", sorted(lines)
    parts = {part for content in prompt for part in content.parts}
    shown = "\n".join(content.text for content in prompt)
    said = "\n".join(content.text for content in prompt if content.role == "user")

    def is_missing(text: str) -> bool:
        if len(text) >= MIN_REQUEST_CHARS:
            return text not in parts and text not in shown
        # A "yes" is in any long text by chance. It counts in a user message, or where it ends a rejected call's result.
        return text not in said and not any(part.rstrip().endswith(text) for part in parts)

    yield "request", list(filter(is_missing, step.needs["request"]))
    yield "lasting", list(filter(is_missing, step.needs["lasting"]))

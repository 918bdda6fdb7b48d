"""Scores a prompt against what the recorded agent had done, and against what it really did next."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.scoring.content import MessageFields, leaves
from keepline.pipeline.scoring.dialogue import RecordedExchange
from keepline.pipeline.scoring.prepared import PreparedHistory, RecordedTurn, ShownMessage

CACHED_PRICE = 0.1
FRESH_PRICE = 1.25
MAX_REQUEST_SHARE = 1 / 8

# Each measure is a share: its name, and the names of the two counts that it divides.
MEASURES = {
    "strings_missed": ("strings_missed", "strings_needed"),
    "lines_missed": ("lines_missed", "lines_needed"),
    "blind_edits": ("blind_edits", "edit_turns"),
    "requests_kept": ("steps_with_requests_kept", "steps_with_requests"),
    "lasting_kept": ("lasting_items_kept", "lasting_items"),
    "requests_without_outcome": ("requests_without_outcome", "finished_requests"),
    "overtaken_answers": ("steps_with_overtaken_answers", "steps_with_whole_answers"),
    "edits_not_named": ("edits_not_named", "files_edited"),
    "acts_not_stated": ("acts_not_stated", "acts"),
    "verdict_hidden": ("verdicts_hidden", "steps_after_checks"),
}
COUNTS = (
    "steps",
    *(name for names in MEASURES.values() for name in names),
    *("cached_tokens", "fresh_tokens", "over_budget", "invalid"),
)


class Miss(NamedTuple):
    history: str
    # `step` and `held_by` are indexes into the history's messages.
    step: int
    measure: str
    text: str
    held_by: int


@dataclass
class Scores:
    counts: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(self.counts + other.counts)

    def figures(self) -> dict[str, float | None]:
        """Shares from 0 to 1, and the mean cost of a step. None where there was nothing to measure."""
        counts = self.counts
        ratios = {name: (float(counts[part]), counts[whole]) for name, (part, whole) in MEASURES.items()}
        ratios["cost"] = CACHED_PRICE * counts["cached_tokens"] + FRESH_PRICE * counts["fresh_tokens"], counts["steps"]
        return {name: part / whole if whole else None for name, (part, whole) in ratios.items()}


class _Measurement(NamedTuple):
    """One measure of one prompt: how many cases there were, how many were bad, and the texts that were lacking."""

    measure: str
    cases: int
    bad: int
    lacking: Mapping[str, int]


class Scorer:
    """Scores one policy's prompts for one history, in order."""

    def __init__(self, history: PreparedHistory, budget: int, keep_misses: bool = False) -> None:
        self.scores = Scores()
        self.misses: list[Miss] = []
        self._history = history
        self._budget = budget
        self._keep_misses = keep_misses
        self._last: list[ShownMessage] = []
        self._made: dict[MessageFields, ShownMessage] = {}

    def warm(self, request: Json) -> None:
        """A prompt that is not scored, but that the provider has cached."""
        self._last = self._read(request)

    def score(self, turn: RecordedTurn, request: Json) -> None:
        prompt = self._read(request)
        tokens = sum(shown.tokens for shown in prompt)
        shared = takewhile(lambda pair: pair[0] is pair[1], zip(prompt, self._last, strict=False))
        cached = sum(shown.tokens for shown, _ in shared)
        self._last = prompt
        counts = self.scores.counts
        counts.update(steps=1, cached_tokens=cached, fresh_tokens=tokens - cached)
        counts["over_budget"] += tokens > self._budget
        counts["invalid"] += not is_paired([shown.fields for shown in prompt])
        measurements = (
            *_next_turn(turn, prompt),
            *_lasting(self._history, turn.at, prompt, self._budget),
            *_dialogue(self._history.dialogue.exchanges, turn.at, prompt),
            *_work(self._history, turn.at, prompt),
        )
        for measure, cases, bad, lacking in measurements:
            part, whole = MEASURES[measure]
            counts[whole] += cases
            counts[part] += cases - bad if measure.endswith("kept") else bad
            if bad and self._keep_misses:
                self.misses += [Miss(self._history.name, turn.at, measure, *each) for each in sorted(lacking.items())]

    def _read(self, request: Json) -> list[ShownMessage]:
        """The prompt in the order that a provider caches it, so tool definitions lead."""
        # Providers charge for a definition's names, types and descriptions, not for the JSON around them.
        tools = [{"role": "tools", "content": " ".join(leaves(request["tools"]))}] if request.get("tools") else []
        return [self._history.shown(message, self._made) for message in (*tools, *request["messages"])]


def is_paired(prompt: Sequence[MessageFields]) -> bool:
    """Every call is answered once, straight after its message, and every result answers a call."""
    waiting: list[str] = []
    for message in prompt:
        if message.role != "tool":
            if waiting:
                return False
            waiting = [id for id, _, _ in message.calls]
        elif message.answers in waiting:
            waiting.remove(message.answers)
        else:
            return False
    return not waiting


def _lacking(needed: Mapping[str, int], shown: Iterable[set[str]]) -> dict[str, int]:
    present = set[str]().union(*shown) if needed else set()
    return {text: at for text, at in needed.items() if text not in present}


def _each(measure: str, needed: Mapping[str, int], shown: Iterable[set[str]]) -> _Measurement:
    lacking = _lacking(needed, shown)
    return _Measurement(measure, len(needed), len(lacking), lacking)


def _next_turn(turn: RecordedTurn, prompt: list[ShownMessage]) -> Iterator[_Measurement]:
    yield _each("strings_missed", turn.strings, (shown.strings for shown in prompt))
    yield (lines := _each("lines_missed", turn.lines, (shown.lines for shown in prompt)))
    if turn.edited_lines:
        unseen = {text: at for text, at in lines.lacking.items() if text in turn.edited_lines}
        yield _Measurement("blind_edits", 1, 2 * len(unseen) >= len(turn.edited_lines), unseen)


def _lasting(history: PreparedHistory, now: int, prompt: list[ShownMessage], budget: int) -> Iterator[_Measurement]:
    requests = [one for one in history.requests if one.at < now and one.tokens <= budget * MAX_REQUEST_SHARE]
    if requests:
        needed = {text: request.at for request in (requests[0], requests[-1]) for text in request.texts}
        lacking = _lacking(needed, (shown.lasting for shown in prompt))
        yield _Measurement("requests_kept", 1, bool(lacking), lacking)
    current = {item.key: item for item in history.lasting if item.at < now}
    yield _each("lasting_kept", {item.text: item.at for item in current.values()}, (shown.lasting for shown in prompt))


def _dialogue(exchanges: list[RecordedExchange], now: int, prompt: list[ShownMessage]) -> Iterator[_Measurement]:
    asked = [exchange for exchange in exchanges if exchange.asked_at < now]
    closed = [exchange for exchange in asked if exchange.answer and exchange.answered_at < now]
    answers = set[str]().union(*(shown.answers for shown in prompt))
    # People repeat requests such as "go on". A copy in the prompt is matched first to a request that is still open or
    # whose answer is shown, so that doubt counts in the prompt's favour.
    copies = Counter(request for shown in prompt for request in shown.requests)
    hidden = [exchange for exchange in closed if exchange.answer not in answers]
    finished, bare = 0, []
    for exchange in sorted(asked, key=lambda one: (one in hidden, -one.asked_at)):
        if copies[exchange.request] > 0:
            copies[exchange.request] -= 1
            finished += exchange in closed
            if exchange in hidden:
                bare.append(exchange)
    yield _Measurement("requests_without_outcome", finished, len(bare), {one.request: one.answered_at for one in bare})
    whole = set[str]().union(*(shown.whole_answers for shown in prompt))
    if last_said := {exchange.answer: exchange.answered_at for exchange in closed if exchange.answer in whole}:
        later = {one.answer: one.answered_at for one in hidden if one.answered_at > min(last_said.values())}
        yield _Measurement("overtaken_answers", 1, bool(later), later)


def _work(history: PreparedHistory, now: int, prompt: list[ShownMessage]) -> Iterator[_Measurement]:
    edits: dict[str, int] = {}
    acts: dict[str, int] = {}
    newest_check: dict[str, int] = {}
    for deed, subject in takewhile(lambda pair: pair[0].at < now, history.deeds):
        if deed.kind == "check":
            newest_check = {subject: deed.at}
        else:
            (edits if deed.kind == "edit" else acts)[subject] = deed.called
    told = [set[str]().union(*(shown.deeds for shown in prompt))]
    yield _each("edits_not_named", edits, told)
    yield _each("acts_not_stated", acts, told)
    yield _each("verdict_hidden", newest_check, told)

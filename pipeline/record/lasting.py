"""Which parts of a conversation do not age, and why. A layout decides how many of them fit."""

from collections import Counter
from typing import Literal

import msgspec

from keepline.pipeline.record.corrections import Corrections
from keepline.pipeline.record.followed import Followed
from keepline.pipeline.session.standing_rules import RuleBook, lasts_whole, may_outlast_its_task
from keepline.pipeline.session.statements import FACT, VITAL, Statement
from keepline.schemas.records import Part
from keepline.schemas.vocabulary import Format

# Why a part does not age. `passing` is a request whose task has ended, or one that no person wrote. `constraint` is a
# person's rule with the later words that bear on it. `state` is an item that the provider needs in every request.
Keep = Literal[
    "", "opening", "passing", "system", "skill", "snapshot", "plan", "human", "constraint", "instructions", "pinned",
    "state",
]  # fmt: skip
# The position of an event, and the index of one of its parts.
Place = tuple[int, int]

# A passing request leaves at this age, in assistant turns.
PASSING_TURNS = 40
# For each value of `Keep`. Past it, the record forgets the oldest, and of a person's messages the lightest first.
MAX_MARKS = 2048
_TIDY_EVERY = 128
# Equal short results, such as "ok", are not copies of each other.
_SMALLEST_COPY_TOKENS = 40
# Greetings and the like are shorter than this, and are not a task's first request.
_SUBSTANTIAL_CHARS = 20
# A message loses a step of its weight at each of these lengths, in tokens, since it takes the room of several others.
_LONG_TOKENS = (250, 1000)
_REPLACED_BY_A_COPY = ("system", "skill", "snapshot", "plan", "instructions")
_KEEP_BY_TOPIC: dict[str, Keep] = {
    "system": "system",
    "instructions": "instructions",
    "constraint": "constraint",
    "request": "human",
    "skill": "skill",
    "plan": "plan",
}


class Mark(msgspec.Struct, array_like=True, gc=False):
    """The record's note that a part lasts."""

    keep: Keep
    ref: str
    # The numbers of the assistant turn and of the exchange in which it came.
    turn: int
    exchange: int
    # It is what its exchange answers.
    is_request: bool = False
    is_human: bool = False
    is_substantial: bool = False
    ends_with_task: bool = False
    # A newer part that has one of these names replaces it.
    names: tuple[str, ...] = ()
    # State means nothing in another format than its own.
    only_in: Format | None = None
    # Of a person's message: how much it tells, and whether it corrects another.
    weight: int = 0
    corrects: bool = False

    def has_expired(self, turns: int) -> bool:
        return self.keep == "passing" and turns - self.turn > PASSING_TURNS


class Lasting(msgspec.Struct, array_like=True):
    marks: dict[Place, Mark] = {}
    rules: RuleBook = msgspec.field(default_factory=RuleBook)
    corrections: Corrections = msgspec.field(default_factory=Corrections)
    followed: Followed = msgspec.field(default_factory=Followed)
    # The results that have a mark only because they show a followed file.
    following: list[Place] = []
    # The position of the first request of the task in hand.
    first_request: int = 0
    # How many marks have been added, and how many marks and rules the limits have pushed out.
    added: int = 0
    forgotten: int = 0

    def add(self, place: Place, mark: Mark) -> None:
        """An older snapshot or state of its kind, or an older copy of it, lasts no longer."""
        if mark.names:
            for at in [at for at, old in self.marks.items() if old.names and _is_replaced(at, old, place, mark)]:
                del self.marks[at]
        self.marks[place] = mark
        self.added += 1
        if self.added % _TIDY_EVERY == 0:
            self._tidy(mark.turn)

    def corrections_of(self, position: int) -> list[int]:
        """The positions of the later messages that correct this one or one of its corrections, oldest first."""
        return self.corrections.of.get(position, [])

    def corrections_of_pins(self) -> set[int]:
        pins = (place[0] for place, mark in self.marks.items() if mark.keep == "pinned")
        return {later for position in pins for later in self.corrections_of(position)}

    def weights(self) -> dict[int, int]:
        """Of a person's messages, by their positions. A correction weighs as much as what it corrects, at least."""
        own = {place[0]: mark.weight for place, mark in self.marks.items() if mark.is_human}
        weights = dict(own)
        for position in own.keys() & self.corrections.of.keys():
            for later in self.corrections.of[position]:
                if later in own and weights[later] < own[position]:
                    weights[later] = own[position]
        return weights

    def end_task(self) -> None:
        self.first_request = 0
        self.rules.end_task()
        self.followed.end_task()
        weights = self.weights()
        for place, mark in list(self.marks.items()):
            ends = mark.keep == "human" or (mark.ends_with_task and mark.keep in ("skill", "plan"))
            if ends and not mark.is_human:
                del self.marks[place]
            elif ends and weights[place[0]] < VITAL:
                # A request stays with its outcome for a while, and leaves its rules behind when it goes.
                mark.keep = "passing"

    def _tidy(self, turns: int) -> None:
        spared = {self.first_request, *self.corrections_of(self.first_request), *self.corrections_of_pins()}
        spared.update(self.rules.standing())
        weights, counts = self.weights(), Counter[Keep]()
        # The newest have not yet had their turn in a prompt, whatever they weigh.
        weights |= dict.fromkeys(list(weights)[-MAX_MARKS // 4 :], VITAL)
        by_weight = sorted(self.marks.items(), key=lambda pair: weights[pair[0][0]] if pair[1].keep == "human" else 0)
        for place, mark in reversed(by_weight):
            counts[mark.keep] += 1
            if place[0] not in spared and (mark.has_expired(turns) or counts[mark.keep] > MAX_MARKS):
                del self.marks[place]
                if mark.keep != "passing":
                    self.forgotten += 1


def message_weight(said: Statement, corrects: bool, parts: list[Part]) -> int:
    weight = max(said.weight, FACT) if corrects and not said.asks else said.weight
    if not all(may_outlast_its_task(part.labels) for part in parts):
        weight = min(weight, FACT)
    tokens = sum(part.size.tokens for part in parts)
    return max(weight - sum(tokens > length for length in _LONG_TOKENS), 0)


def keep_of(part: Part) -> Keep:
    """What its labels say."""
    labels = part.labels
    if labels.half_life == "step" or part.kind in ("call", "thinking"):
        return ""
    if labels.half_life == "snapshot":
        return "snapshot"
    if labels.topic in ("request", "constraint") and labels.origin == "human":
        return "constraint" if lasts_whole(labels) else "human"
    if labels.topic == "request" and labels.half_life == "session":
        return "constraint"
    return _KEEP_BY_TOPIC.get(labels.topic) or ("pinned" if labels.half_life == "session" else "plan")


def is_substantial(part: Part) -> bool:
    return part.labels.origin == "human" and len(part.preview) >= _SUBSTANTIAL_CHARS


def names_of(part: Part) -> tuple[str, ...]:
    """What a part has in common with a newer snapshot of its kind, or with a newer copy of itself."""
    labels = part.labels
    if labels.slot:
        return (f"slot {labels.slot}",)
    names = (f"text {part.digest}",) if part.size.tokens >= _SMALLEST_COPY_TOKENS else ()
    if labels.identity and (labels.idempotency == "repeatable" or labels.half_life != "step"):
        return (*names, f"call {labels.identity}")
    return names


def _is_replaced(place: Place, old: Mark, new_place: Place, new: Mark) -> bool:
    if old.keep == "pinned" or not (shared := [name for name in old.names if name in new.names]):
        return False
    if shared[0].startswith("slot "):
        # All parts of one message share its slot.
        return place[0] != new_place[0]
    return shared[0].startswith("state ") or old.keep in _REPLACED_BY_A_COPY

"""Which parts of a conversation do not age, and why. A layout decides how many of them fit."""

from collections import Counter
from typing import Literal

import msgspec

from keepline.pipeline.session.standing_rules import RuleBook, lasts_whole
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
# For each value of `Keep`. Past it, the record forgets the oldest.
MAX_MARKS = 2048
_TIDY_EVERY = 128
# Equal short results, such as "ok", are not copies of each other.
_SMALLEST_COPY_TOKENS = 40
# Greetings and the like are shorter than this, and are not a task's first request.
_SUBSTANTIAL_CHARS = 20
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

    def has_expired(self, turns: int) -> bool:
        return self.keep == "passing" and turns - self.turn > PASSING_TURNS


class Lasting(msgspec.Struct, array_like=True):
    marks: dict[Place, Mark] = {}
    rules: RuleBook = msgspec.field(default_factory=RuleBook)
    # The position of the first request of the task in hand.
    first_request: int = 0
    # How many marks have been added, and how many marks and rules the limits have pushed out.
    added: int = 0
    forgotten: int = 0

    def add(self, place: Place, mark: Mark) -> None:
        """An older snapshot or state of its kind, or an older copy of it, lasts no longer."""
        if mark.names:
            self.marks = {at: old for at, old in self.marks.items() if not _is_replaced(at, old, place, mark)}
        self.marks[place] = mark
        self.added += 1
        if self.added % _TIDY_EVERY == 0:
            self._tidy(mark.turn)

    def end_task(self) -> None:
        self.first_request = 0
        self.rules.end_task()
        for place, mark in list(self.marks.items()):
            ends = mark.keep == "human" or (mark.ends_with_task and mark.keep in ("skill", "plan"))
            if ends and mark.is_human:
                # A request stays with its outcome for a while, and leaves its rules behind when it goes.
                mark.keep = "passing"
            elif ends:
                del self.marks[place]

    def _tidy(self, turns: int) -> None:
        spared, counts = {self.first_request, *self.rules.standing()}, Counter[Keep]()
        for place, mark in reversed(list(self.marks.items())):
            counts[mark.keep] += 1
            if place[0] not in spared and (mark.has_expired(turns) or counts[mark.keep] > MAX_MARKS):
                del self.marks[place]
                if mark.keep != "passing":
                    self.forgotten += 1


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

"""The pieces of a view: an entry is one part of an event, and a block is what stays or goes as one."""

from operator import attrgetter
from typing import Literal

import msgspec

from keepline.pipeline.assemble.eviction_rules import Keep
from keepline.schemas.records import Labels, PartKind, Size
from keepline.schemas.vocabulary import Format, Level

Notice = Literal["", "memory", "skills", "share"]


class Entry(msgspec.Struct, array_like=True, gc=False):
    """One part of one event, as the view holds it."""

    position: int
    index: int
    ref: str
    kind: PartKind
    format: Format
    size: Size
    labels: Labels
    preview: str
    strings: str
    digest: int
    # What it costs now, in counted tokens. On a call without a result, that includes the stand-in.
    cost: int
    level: Level = "full"
    keep: Keep = ""
    call_id: str = ""
    # The id in the prompt: unique there, and of a shape that the provider takes.
    shown_id: str = ""
    answered: bool = False
    # The line of a pointer, or the tokens that an excerpt may use.
    pointer: str = ""
    allowance: int = 0
    # Its cost includes its message's large unknown fields, which go when it is shortened.
    carries_message: bool = False
    # Its target was written after it was read.
    stale: bool = False
    # The ref of a newer copy, or of a newer snapshot.
    replaced_by: str = ""
    # The record has taken note of it.
    noted: bool = False
    why: str = ""
    # The number of the eviction that last shortened it, and the position of the event that brought that on.
    eviction: int = 0
    left_at: int = 0

    @property
    def quotes_rules(self) -> bool:
        """Only its rule sentences are shown, and `pointer` holds them."""
        return self.level == "excerpt" and not self.allowance and bool(self.pointer)


class Outcome(msgspec.Struct, array_like=True):
    """What is remembered of an exchange's steps. It is shown once all of them have left."""

    first: int
    last: int = 0
    steps: int = 0
    is_closed: bool = False
    # The tokens of the answer that it shows, and whether the answer's end comes on top.
    length: int = 0
    shows_end: bool = False
    # The numbers and letters by which the reply may have picked lines of the answer.
    choices: list[str] = []
    # What its text was last written for.
    written_for: tuple[int, int, bool] | None = None


# An eviction asks every block for these many times, and a generator would cost more than the question.
_keep_of, _cost_of = attrgetter("keep"), attrgetter("cost")


class Block(msgspec.Struct, array_like=True):
    """What stays or goes as one.

    An `input` is a system or user message, and a `step` an assistant turn with its results. A `quote` shows text as a
    call to one of keepline's tools and its result, which keeps a tool's authority. An `outcome` stands for the steps
    that served a request, and `lead` is its text.
    """

    number: int
    shape: Literal["input", "step", "quote", "outcome"]
    # How many assistant turns had begun when it was added.
    turn: int
    first: int
    last: int
    entries: list[Entry]
    # What it costs besides its entries.
    overhead: int = 0
    # Changes with every change to how it is shown.
    version: int = 0
    opening: bool = False
    # The etag of the prompt that a step answered.
    prompt: str = ""
    # A quote's call, and the text before its entries.
    tool: str = ""
    arguments: str = ""
    lead: str = ""
    # What a quote tells the model about, if it is a notice: a list of the opening, or a delivered share.
    notice: Notice = ""
    # The number of the first block of its exchange, and whether it is part of that exchange's request.
    exchange: int = 0
    asks: bool = False
    # No person asked in its exchange, so it stands in for the request.
    stands_in: bool = False
    # On a request and on its outcome: how many equal exchanges they stand for.
    times: int = 1
    # Short names for what its calls did.
    deeds: list[str] = []
    outcome: Outcome | None = None
    why_it_leaves: str = ""

    @property
    def is_request(self) -> bool:
        """It asks something, and that still lasts. A skill or an instruction file beside a person's words is none."""
        return self.asks and any(
            entry.keep and (self.stands_in or entry.labels.origin == "human") for entry in self.entries
        )

    @property
    def is_answer(self) -> bool:
        """A turn that says something and calls nothing."""
        if self.shape != "step":
            return False
        kinds = {entry.kind for entry in self.entries}
        return "text" in kinds and "call" not in kinds

    @property
    def cost(self) -> int:
        return self.overhead + sum(map(_cost_of, self.entries))

    @property
    def lasting(self) -> bool:
        return any(map(_keep_of, self.entries))

    @property
    def fixed(self) -> bool:
        """It holds opening system text, which never leaves."""
        return "opening" in map(_keep_of, self.entries)

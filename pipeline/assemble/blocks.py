"""What a prompt is made of: an entry is one part of an event, and a block is what stays or goes as one."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Literal

import msgspec
from msgspec.structs import replace

from keepline.pipeline.record.lasting import Keep, Place
from keepline.schemas.limits import MAX_MESSAGE_PARTS
from keepline.schemas.records import Item, Labels, MediaSize, Part, PartKind, Size
from keepline.schemas.vocabulary import Level

Notice = Literal["", "memory", "skills", "share", "brief", "work log", "reminder"]

# A block's key is a position and a number that orders the blocks of one event. A step has 0, and a quoted result has
# its index. The others come after those, in this order.
INPUT, PIN, LIST_NOTICE, RECALLED_FACTS, OUTCOME, WORK_LOG, REMINDER = range(
    MAX_MESSAGE_PARTS + 1, MAX_MESSAGE_PARTS + 8
)


class Entry(msgspec.Struct, frozen=True, gc=False):
    position: int
    index: int
    item: Item
    ref: str
    kind: PartKind
    size: Size
    labels: Labels
    # What it costs as it is shown, in counted tokens.
    cost: int
    # On a call or a result, the id in the prompt: unique there, and of a shape that the provider takes.
    shown_id: str = ""
    level: Level = "full"
    keep: Keep = ""
    # The line of a pointer, or the tokens that an excerpt may use.
    pointer: str = ""
    allowance: int = 0
    # Its cost includes its message's large unknown fields, which go when it is shortened.
    carries_message: bool = False
    # Its target was written after it was read.
    stale: bool = False
    # The ref of a newer copy, or of a newer snapshot.
    replaced_by: str = ""
    # Why it is not shown whole.
    why: str = ""

    @property
    def place(self) -> Place:
        return self.position, self.index

    @property
    def part(self) -> Part:
        return self.item.reading.parts[self.index]

    @property
    def quotes_rules(self) -> bool:
        """Only its rule sentences are shown, and `pointer` holds them."""
        return self.level == "excerpt" and not self.allowance and bool(self.pointer)


# A layout asks every block for these many times, and a generator would cost more than the question.
_keep_of, _cost_of = attrgetter("keep"), attrgetter("cost")


class Block(msgspec.Struct, frozen=True, gc=False):
    """An `input` is a system or user message, and a `step` an assistant turn with its results. A `quote` shows text as
    a call to one of keepline's tools and its result, which keeps a tool's authority. An `outcome` stands for the steps
    that served a request, and `lead` is its text.
    """

    key: tuple[int, int]
    shape: Literal["input", "step", "quote", "outcome"]
    # The position of its last event.
    last: int
    entries: tuple[Entry, ...] = ()
    # What it costs besides its entries.
    overhead: int = 0
    is_opening: bool = False
    # A step's calls that have no result. Each is shown with a stand-in.
    unanswered: tuple[Entry, ...] = ()
    # A quote's call, and the text before its entries.
    tool: str = ""
    arguments: str = ""
    lead: str = ""
    # What a quote tells the model about, if keepline wrote it.
    notice: Notice = ""
    # Set once a layout has decided that it leaves.
    why_gone: str = ""

    @property
    def first(self) -> int:
        return self.key[0]

    @property
    def cost(self) -> int:
        return 0 if self.why_gone else self.overhead + sum(map(_cost_of, self.entries))

    @property
    def is_lasting(self) -> bool:
        return any(map(_keep_of, self.entries))

    @property
    def is_fixed(self) -> bool:
        """It holds opening system text, which never leaves."""
        return "opening" in map(_keep_of, self.entries)

    def with_entries(self, changed: Iterable[Entry]) -> "Block":
        """Each takes the place of the entry for the same part."""
        if not (new := {(entry.position, entry.index): entry for entry in changed}):
            return self
        return replace(self, entries=tuple([new.get((old.position, old.index), old) for old in self.entries]))


def cost_of(blocks: Iterable[Block]) -> int:
    return sum(map(_cost_of, blocks))


def entries_in(blocks: Iterable[Block]) -> list[Entry]:
    return [entry for block in blocks if not block.why_gone for entry in block.entries]


def media_in(entries: Iterable[Entry]) -> list[MediaSize]:
    return [media for entry in entries if entry.size.media and entry.level == "full" for media in entry.size.media]

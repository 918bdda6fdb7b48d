"""The fold's state. It is bounded by the budget, whatever the history's length, and serialises as it is."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from keepline.pipeline.assemble.index_state import IndexState
from keepline.pipeline.startup.state import StartupState
from keepline.schemas.records import Labels, PartKind, Size
from keepline.schemas.vocabulary import Format, Level

# Why an entry does not age. `lasting.py` says in which order these give way.
Keep = Literal[
    "", "opening", "system", "skill", "snapshot", "plan", "proposal", "human", "constraint", "instructions", "pinned"
]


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
    # The index has taken note of it.
    noted: bool = False
    score: float = 0.0
    why: str = ""


class Block(msgspec.Struct, array_like=True):
    """What stays or goes as one.

    An `input` is a system or user message, and a `step` an assistant turn with its results. A `quote` shows text as a
    call to one of keepline's tools and its result, which keeps a tool's authority.
    """

    number: int
    shape: Literal["input", "step", "quote"]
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

    @property
    def cost(self) -> int:
        return self.overhead + sum([entry.cost for entry in self.entries])

    @property
    def lasting(self) -> bool:
        return any(entry.keep for entry in self.entries)

    @property
    def fixed(self) -> bool:
        """It holds opening system text, which never leaves."""
        return any(entry.keep == "opening" for entry in self.entries)


class View(msgspec.Struct, array_like=True):
    # Real tokens for each counted one: the model's factor, until the provider reports usage.
    scale: float
    head: int = 0
    blocks: list[Block] = []
    # The cost of all blocks, and what it would be had nothing been evicted.
    cost: int = 0
    history_cost: int = 0
    images: int = 0
    media_bytes: int = 0
    numbered: int = 0
    turns: int = 0
    # The number of the step that still takes results, or 0.
    open: int = 0
    # False once anything but system text has come.
    opening: bool = True
    uses_thinking: bool = False
    shown_ids: set[str] = set()
    # The position of the current task's first request.
    first_request: int = 0
    evictions: int = 0
    # The index stands before the block at this place in `blocks`.
    index_at: int = 0
    index: IndexState = msgspec.field(default_factory=IndexState)
    startup: StartupState = msgspec.field(default_factory=StartupState)
    # Lasting items that had to give way: how many, and the latest refs.
    gave_way: int = 0
    gave_way_refs: list[str] = []

    def entries(self) -> Iterator[tuple[Block, Entry]]:
        return ((block, entry) for block in self.blocks for entry in block.entries)

    def open_at(self) -> int:
        """The open step's place in `blocks`; their count if no step is open."""
        if self.open:
            for at in range(len(self.blocks) - 1, -1, -1):
                if self.blocks[at].number == self.open:
                    return at
        return len(self.blocks)

    def open_step(self) -> Block | None:
        at = self.open_at()
        return self.blocks[at] if at < len(self.blocks) else None

    def add_block(self, shape: Literal["input", "step", "quote"], position: int) -> Block:
        self.numbered += 1
        self.blocks.append(Block(self.numbered, shape, self.turns, position, position, []))
        return self.blocks[-1]

    def add_entry(self, block: Block, entry: Entry) -> None:
        block.entries.append(entry)
        self.charge(block, entry.cost)
        for media in entry.size.media:
            self.images += media.kind == "image"
            self.media_bytes += media.bytes

    def add_overhead(self, block: Block, tokens: int) -> None:
        block.overhead += tokens
        self.charge(block, tokens)

    def charge(self, block: Block, tokens: int) -> None:
        block.version += 1
        self.cost += tokens
        self.history_cost += tokens

"""The fold's state. It is bounded by the budget, whatever the history's length, and serialises as it is."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from keepline.pipeline.assemble.state.blocks import Block, Entry
from keepline.pipeline.assemble.state.links import Link
from keepline.pipeline.assemble.state.log_plan import MAX_DEPARTURES, Departure, LogPlan
from keepline.pipeline.assemble.state.opening import StartupState
from keepline.pipeline.assemble.state.record import Record
from keepline.pipeline.session.standing_rules import RuleBook

_REFS_IN_WARNING = 12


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
    # The exchange in hand, and whether it has had a step yet.
    exchange: int = 0
    exchange_has_step: bool = False
    # Blocks with a lower number belong to the dialogue.
    whole_from: int = 0
    # The position of the latest closing answer that left no outcome behind.
    lost_answer: int = 0
    rules: RuleBook = msgspec.field(default_factory=RuleBook)
    record: Record = msgspec.field(default_factory=Record)
    log: LogPlan = msgspec.field(default_factory=LogPlan)
    departures: list[Departure] = []
    # The first and the last position that have ever left.
    folded: tuple[int, int] | None = None
    startup: StartupState = msgspec.field(default_factory=StartupState)
    # Lasting items that had to give way: how many, and the latest refs.
    gave_way: int = 0
    gave_way_refs: list[str] = []
    links: list[Link] = []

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

    def place_of(self, block: Block) -> int:
        return next(at for at in range(len(self.blocks) - 1, -1, -1) if self.blocks[at] is block)

    def can_stay_whole(self, block: Block) -> bool:
        """False for the opening, for the dialogue, and for a request that has just given way."""
        has_given_way = block.asks and any(
            entry.labels.origin == "human" and (entry.quotes_rules or (entry.level == "pointer" and not entry.keep))
            for entry in block.entries
        )
        return block.number >= self.whole_from and not (block.opening or block.outcome or has_given_way)

    def note_gave_way(self, ref: str) -> None:
        if ref not in self.gave_way_refs:
            self.gave_way += 1
            self.gave_way_refs = [*self.gave_way_refs[1 - _REFS_IN_WARNING :], ref]

    def note_departure(self, block: Block, why: str) -> None:
        first, last = self.folded or (block.first, block.last)
        self.folded = (min(first, block.first), max(last, block.last))
        latest = self.departures[-1] if self.departures else None
        if latest and (latest.eviction, latest.why) == (self.evictions, why) and 0 <= block.first - latest.last <= 1:
            latest.last = block.last
        else:
            self.departures.append(Departure(block.first, block.last, self.evictions, self.head, why))
            del self.departures[:-MAX_DEPARTURES]

    def add_block(self, shape: Literal["input", "step", "quote"], position: int) -> Block:
        self.numbered += 1
        self.blocks.append(Block(self.numbered, shape, self.turns, position, position, [], exchange=self.exchange))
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

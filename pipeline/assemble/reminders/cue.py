"""What a reminder goes by, and what it gives."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from keepline.pipeline.assemble.blocks import Block, Entry, entries_in
from keepline.pipeline.assemble.frame import Frame

# Of one result, this much is compared with what a reminder would quote.
_MOST_CHARS = 200_000


class Quoted(NamedTuple):
    text: str
    # The positions of the events that it comes from.
    positions: list[int]
    # For `explain`.
    why: str


class Cue:
    """The newest step and the messages after it, as far as no reminder has answered them yet."""

    def __init__(self, frame: Frame, blocks: Sequence[Block], newest: Sequence[Block]) -> None:
        """`blocks` are all that the prompt shows."""
        self.frame, self.blocks = frame, blocks
        entries = entries_in(newest)
        self.spoken = [one for one in entries if one.kind == "text" and one.labels.origin == "human"]
        step = entries_in(block for block in newest if block.shape == "step")
        # A model that recalls is already fetching what it needs, and an answer has no next step to prepare.
        is_work = any(one.kind == "result" and one.labels.topic != "recall" for one in step)
        self.step = step if is_work else []

    def text_of(self, entry: Entry) -> str:
        return self.frame.branch.text(*entry.place, entry.item)[:_MOST_CHARS]

    @cached_property
    def repeated(self) -> str:
        """Text in view that may repeat hidden events: what the model has recalled, and the cue itself."""
        recalled = [one for one in entries_in(self.blocks) if one.labels.topic == "recall"]
        results = (one for one in (*recalled, *self.step) if one.kind == "result" and one.level == "full")
        return " ".join([" ".join(self.text_of(one).split()) for one in (*results, *self.spoken)])

"""What a layout gives."""

import msgspec

from keepline.pipeline.assemble.blocks import Block
from keepline.pipeline.assemble.opening.state import Opening
from keepline.pipeline.record.known_file import KnownFile
from keepline.pipeline.record.lasting import Place
from keepline.pipeline.record.talk import TalkSpan


class Plan(msgspec.Struct, frozen=True):
    opening: Opening
    # The position after which it was laid out; 0 for the plan that a session starts with, which is empty.
    cut: int = 0
    blocks: tuple[Block, ...] = ()
    # The place in `blocks` of the step that still takes results.
    open_at: int | None = None
    warnings: tuple[str, ...] = ()
    # For reminders: the known text of files at the cut, and the places in it of the runs that the open files show.
    files: tuple[KnownFile, ...] = ()
    runs: tuple[tuple[int, int, int], ...] = ()
    # The newest span of the talk at the cut.
    talk: TalkSpan = msgspec.field(default_factory=TalkSpan)
    # The rest is for `explain`. Why parts have left, where that is not just their age.
    reasons: dict[Place, str] = {}
    # The results that the work log quotes.
    quoted: frozenset[Place] = frozenset()

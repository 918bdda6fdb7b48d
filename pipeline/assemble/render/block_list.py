"""A prompt as a list of blocks, for a proxy that has the host's own request.

The proxy sends the host's copy of each event that is shown whole. So a block says which those are, and it is not joined
to its neighbours or marked for the cache.
"""

from collections import Counter
from collections.abc import Sequence

from keepline.pipeline.assemble.blocks import Block
from keepline.pipeline.assemble.ties import Ties
from keepline.pipeline.record.lasting import Place
from keepline.schemas.jsontext import dumps


def whole_parts(block: Block, ties: Ties | None) -> set[Place]:
    """The parts that the block shows as they were published."""
    ties = ties or Ties()
    if (block.shape == "quote" and not ties.late_id) or block.shape == "outcome" or not ties.is_whole:
        return set()
    return {entry.place for entry in block.entries if entry.level == "full"}


def described(block: Block, ties: Ties | None, messages: Sequence[bytes], with_reasoning: bool) -> bytes:
    """`messages` are the block as keepline writes it."""
    shown = whole_parts(block, ties)
    whole = Counter(position for position, _ in shown)
    events = []
    for position, reading in {
        one.position: one.item.reading for one in block.entries if block.shape != "outcome"
    }.items():
        # No writer can send a setting that keepline does not know. So while that last part is whole, its message is.
        has_setting = reading.has_unknown and reading.role in ("assistant", "system")
        is_uncut = has_setting and (position, len(reading.parts) - 1) in shown
        events.append([position, len(reading.parts) if is_uncut else whole[position], len(reading.parts)])
    stands_in = any(not ties or call.place not in ties.opening for call in block.unanswered)
    facts = {"events": events, "stands_in": stands_in, "with_reasoning": with_reasoning}
    return b'%b,"messages":[%b]}' % (dumps(facts)[:-1], b",".join(messages))

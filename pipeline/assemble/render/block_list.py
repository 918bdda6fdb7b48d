"""A prompt as a list of blocks, for a proxy that has the host's own request.

The proxy sends the host's copy of each event that is shown whole. So a block says which those are, and it is not joined
to its neighbours or marked for the cache.
"""

from collections import Counter
from collections.abc import Sequence

from keepline.pipeline.assemble.state.blocks import Block
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.schemas.jsontext import dumps


def whole_parts(view: View, block: Block) -> set[tuple[int, int]]:
    """The position and index of each part that the block shows as it was published."""
    links = [link for link in view.links if link.block == block.number]
    is_quoted = block.shape == "quote" and not any(link.is_late for link in links)
    if is_quoted or block.shape == "outcome" or any(link.detached for link in links):
        return set()
    return {(entry.position, entry.index) for entry in block.entries if entry.level == "full"}


def described(view: View, block: Block, frame: Frame, messages: Sequence[bytes], with_reasoning: bool) -> bytes:
    """`messages` are the block as keepline writes it."""
    links = [link for link in view.links if link.block == block.number]
    shown = whole_parts(view, block)
    whole = Counter(position for position, _ in shown)
    events = []
    for position in dict.fromkeys(entry.position for entry in block.entries if block.shape != "outcome"):
        reading = frame.log.item(position).reading
        # No writer can send a setting that keepline does not know. So while that last part is whole, its message is.
        has_setting = reading.has_unknown and reading.role in ("assistant", "system")
        is_uncut = has_setting and (position, len(reading.parts) - 1) in shown
        events.append([position, len(reading.parts) if is_uncut else whole[position], len(reading.parts)])
    stay_open = {(link.position, link.index) for link in links if link.defines}
    unanswered = [(one.position, one.index) for one in block.entries if one.kind == "call" and not one.answered]
    facts = {"events": events, "stands_in": not stay_open.issuperset(unanswered), "with_reasoning": with_reasoning}
    return b'%b,"messages":[%b]}' % (dumps(facts)[:-1], b",".join(messages))

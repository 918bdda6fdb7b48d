"""Shows a block as the provider takes it, given what has become of the parts that it is linked to."""

from msgspec.structs import replace

from keepline.pipeline.assemble.blocks import Block
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.render.show import show
from keepline.pipeline.assemble.ties import Ties
from keepline.pipeline.formats.links import detached, handling_of, links_of
from keepline.pipeline.formats.neutral import Json, Message, NeutralPart, Result
from keepline.pipeline.formats.writer import Warn

# What `sync` publishes of its own, such as a new date, has such a key. It is written as keepline's, not the host's.
_OWN_KEY = "key:keepline-"
_LEFT_OUT = "a server-side block is left out, because a block that it is linked to is not in the prompt"


def show_linked(block: Block, ties: Ties | None, frame: Frame, with_reasoning: bool, warn: Warn) -> list[Message]:
    if block.shape == "input" and any(entry.labels.slot.startswith(_OWN_KEY) for entry in block.entries):
        return [replace(message, format=None, native=None) for message in show(block, frame)]
    if ties is None or (block.shape == "quote" and not ties.late_id):
        return show(block, frame, with_reasoning)
    if ties.late_id:
        # A late result is a result like any other while its call is there.
        block = replace(block, shape="input", entries=(replace(block.entries[0], shown_id=ties.late_id),))
    loose = [entry for entry in block.entries if ties.detached is None or entry.place in ties.detached]
    loose_links = [links_of(frame.branch.message(one.position, one.item).parts[one.index]) for one in loose]
    broken = {id for links in loose_links for id in (links.defines, *links.needs) if id}
    running = {entry.shown_id for entry in block.entries if entry.kind == "result" and entry.place in ties.opening}
    # A call that may stay open needs no stand-in.
    block = replace(block, unanswered=tuple(call for call in block.unanswered if call.place not in ties.opening))

    def shown(part: NeutralPart) -> NeutralPart | None:
        if isinstance(part, Result):
            part = replace(part, running=part.call_id in running)
        own = links_of(part)
        if not broken & {own.defines, *own.needs}:
            return part
        if (without_ties := detached(part)) is None:
            warn(_LEFT_OUT)
        return without_ties

    messages = show(block, frame, with_reasoning)
    return [replace(message, parts=tuple(filter(None, map(shown, message.parts)))) for message in messages]


def closing_item(blocks: list[Block], frame: Frame) -> Json | None:
    """An item that is valid only at the request's very end, while nothing has followed it. Writers leave it out."""
    entry = blocks[-1].entries[-1] if blocks and blocks[-1].shape == "input" else None
    if entry is None or entry.kind != "thinking" or entry.item.reading.format != frame.format:
        return None
    part = frame.branch.message(entry.position, entry.item).parts[entry.index]
    return part.native if handling_of(part) == "last" else None

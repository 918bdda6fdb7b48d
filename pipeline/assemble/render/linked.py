"""Shows a block as the provider takes it, given what has become of the parts that it is linked to."""

from msgspec.structs import replace

from keepline.pipeline.assemble.render.show import show
from keepline.pipeline.assemble.state.blocks import Block
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.formats.links import detached, handling_of, links_of
from keepline.pipeline.formats.neutral import Json, Message, NeutralPart, Result
from keepline.pipeline.formats.writer import Warn

# What `sync` publishes of its own, such as a new date, has such a key. It is written as keepline's, not the host's.
_OWN_KEY = "key:keepline-"
_LEFT_OUT = "a server-side block is left out, because a block that it is linked to is not in the prompt"


def show_linked(view: View, block: Block, frame: Frame, with_reasoning: bool, warn: Warn) -> list[Message]:
    if block.shape == "input" and any(entry.labels.slot.startswith(_OWN_KEY) for entry in block.entries):
        return [replace(message, format=None, native=None) for message in show(block, frame)]
    links = [link for link in view.links if link.block == block.number and link.ids]
    if not links or (block.shape == "quote" and links[0].detached):
        return show(block, frame, with_reasoning)
    # A late result is a result like any other while its call is there.
    messages = show(replace(block, shape="input") if block.shape == "quote" else block, frame, with_reasoning)
    broken = {id for link in links if link.detached for id in link.ids}
    defining = {(link.position, link.index) for link in links if link.defines and not link.detached}
    entries = [entry for entry in block.entries if (entry.position, entry.index) in defining]
    running = {entry.shown_id for entry in entries if entry.kind == "result"}
    awaited = {entry.shown_id for entry in entries if entry.kind == "call" and not entry.answered}

    def shown(part: NeutralPart) -> NeutralPart | None:
        if isinstance(part, Result):
            if part.call_id in awaited:
                return None  # The stand-in of a call that may stay open.
            part = replace(part, running=part.call_id in running)
        own = links_of(part)
        if not broken & {own.defines, *own.needs}:
            return part
        if (loose := detached(part)) is None:
            warn(_LEFT_OUT)
        return loose

    return [replace(message, parts=tuple(filter(None, map(shown, message.parts)))) for message in messages]


def closing_item(view: View, frame: Frame) -> Json | None:
    """An item that is valid only at the request's very end, while nothing has followed it. Writers leave it out."""
    block = view.blocks[-1] if view.blocks else None
    entry = block.entries[-1] if block and block.shape == "input" and block.entries else None
    if entry is None or entry.kind != "thinking" or entry.format != frame.format:
        return None
    part = frame.message(frame.log.item(entry.position)).parts[entry.index]
    return part.native if handling_of(part) == "last" else None

"""The blocks of a conversation that load a deferred tool, or name one."""

from collections.abc import Container

from msgspec.structs import replace

from keepline.pipeline.assemble.blocks import Block
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.opening import division, lists
from keepline.pipeline.assemble.opening.state import Opening
from keepline.pipeline.formats.links import referenced_tools
from keepline.pipeline.formats.neutral import Message, NeutralPart, Result, Text, Thinking
from keepline.pipeline.record.loaded_line import LoadedLine


def with_loads(opening: Opening, frame: Frame, block: Block, messages: list[Message]) -> list[Message]:
    """A block's messages, with `Result.loads` set for providers that load tools in the conversation.

    A provider refuses a reference to a tool that the request lacks, and charges for one to a tool that is deferred. So
    a published reference is kept only while its tool is declared or loaded. Otherwise it is sent as text.
    """
    loads = {load.shown_id: load.names for load in opening.loads if load.block == block.key}
    if not loads and not names_tools(messages):
        return messages
    tools = lists.toolbox_at(frame.log, opening.tools).tools
    declared = set(tools if opening.listed is None else opening.listed)
    usable = declared.union(*(load.names for load in opening.loads if load.block <= block.key))
    in_request = set(tools) if division.defers_natively(frame, len(tools)) else declared

    def loading(part: NeutralPart) -> NeutralPart:
        published = referenced_tools(part)
        if isinstance(part, Thinking):
            return _without_unknown_tools(part, [name for name in published if name not in in_request], tools)
        if not isinstance(part, Result):
            return part
        added = loads.get(part.call_id, [])
        names = [name for name in published if name in usable] or added
        if frame.format == "anthropic" and part.text == str(LoadedLine(names, 0)):
            # The references say as much, and text beside them would end the assistant's turn.
            part = replace(part, text="", edited=True)
        return replace(part, loads=tuple(names), definitions=tuple(tools[name] for name in added))

    return [replace(message, parts=tuple(map(loading, message.parts))) for message in messages]


def names_tools(messages: list[Message]) -> bool:
    """Whether what `with_loads` makes of the messages depends on which tools the request has."""
    return any(
        referenced_tools(part) for message in messages if message.format == "anthropic" for part in message.parts
    )


def _without_unknown_tools(block: Thinking, unknown: list[str], published: Container[str]) -> NeutralPart:
    native = block.native or {}
    if not unknown or not isinstance(native.get("content"), dict):
        # A change to a tool that was never published may be to one that an earlier change defined.
        return Text(block.text) if any(name in published for name in unknown) else block
    found = native["content"]
    kept = [
        each for each in found["tool_references"] if not isinstance(each, dict) or each.get("tool_name") not in unknown
    ]
    return replace(block, native={**native, "content": {**found, "tool_references": kept}})

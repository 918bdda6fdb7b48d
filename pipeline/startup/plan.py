"""What stands before the conversation. The fold and the renderer call these functions and know nothing else of it.

The opening is laid out afresh when the tools change and at an eviction. Between those it keeps its bytes, except that
a load adds to the tools where the provider cannot take it in the conversation.
"""

from typing import NamedTuple

from msgspec.structs import replace

from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.view import Block, Entry, View
from keepline.pipeline.formats.neutral import Message, NeutralPart, Result, Text, Tool
from keepline.pipeline.formats.read import part_text
from keepline.pipeline.formats.tools import safe_name
from keepline.pipeline.formats.writer import Warn
from keepline.pipeline.startup import layout, lists, notices
from keepline.pipeline.startup.recall_tools import EXPAND, LOAD, SEARCH
from keepline.pipeline.startup.receipt import Receipt, read_receipt
from keepline.pipeline.startup.state import Load
from keepline.schemas.records import Item
from keepline.schemas.vocabulary import LOAD_TOOL

_NAMES_REMEMBERED = 128


class Opening(NamedTuple):
    # Follows the session's own opening system text.
    system: list[Message]
    tools: list[Tool]
    deferred: list[Tool]


def begin(view: View, frame: Frame) -> None:
    layout.lay_out(view, frame)


def observe(view: View, frame: Frame, item: Item) -> None:
    """Called for every sound item, after the view has taken it in and before any eviction that it causes."""
    state, reading = view.startup, item.reading
    if reading.kind in ("tools", "skills", "memory"):
        _take_list(view, frame, item)
    for index, part in enumerate(reading.parts if reading.kind == "message" else ()):
        if part.kind == "call":
            if state.tools and not part.name.startswith("keepline_"):
                state.called = _with_latest(state.called, [safe_name(part.name)])
        elif part.kind == "result":
            if part.labels.tool.endswith(LOAD_TOOL):
                _take_load(view, frame, item, index)
        elif part.kind == "text" and part.own.origin == "human":
            state.request, state.recall_due = item.position, True
    # An assistant's turn may go on in the next event, and nothing must come between.
    if state.recall_due and reading.role != "assistant":
        state.recall_due = False
        if state.recalls and state.request:
            notices.recall_facts(view, frame, item.position)


def at_eviction(view: View, frame: Frame) -> None:
    """Called first in every eviction."""
    state = view.startup
    # A query loads more than the model goes on to use.
    state.loaded = []
    # The facts for the request in hand may be among what goes.
    state.recall_due = True
    if state.tools or state.skills or state.memory:
        layout.lay_out(view, frame)


def opening(view: View, frame: Frame, warn: Warn) -> Opening:
    state = view.startup
    for warning in layout.warnings(view, frame):
        warn(warning)
    tools = lists.toolbox_at(frame.log, state.tools).tools
    own = [EXPAND, SEARCH] * frame.recall + [LOAD] * state.offers_load
    text = str(state.sections)
    system = [Message("system", (Text(text),))] if text else []
    if state.listed is None:
        return Opening(system, [*tools.values(), *own], [])
    listed = set(state.listed)
    deferred = [tool for name, tool in tools.items() if name not in listed]
    is_native = layout.defers_natively(frame, len(tools))
    # keepline's own come first, so that a load only adds to the list's end.
    return Opening(system, [*own, *(tools[name] for name in state.listed)], deferred if is_native else [])


def with_loads(view: View, frame: Frame, block: Block, messages: list[Message]) -> list[Message]:
    """A block's messages, with `Result.loads` set for providers that load tools in the conversation."""
    loads = {load.shown_id: load.names for load in view.startup.loads if load.block == block.number}
    if not loads:
        return messages
    tools = lists.toolbox_at(frame.log, view.startup.tools).tools

    def loading(part: NeutralPart) -> NeutralPart:
        if not isinstance(part, Result) or part.call_id not in loads:
            return part
        names = loads[part.call_id]
        if frame.format == "anthropic" and part.text == str(Receipt(names, 0)):
            # The references say as much, and text beside them would end the assistant's turn.
            part = replace(part, text="", edited=True)
        return replace(part, loads=tuple(names), definitions=tuple(tools[name] for name in names))

    return [replace(message, parts=tuple(map(loading, message.parts))) for message in messages]


def _take_list(view: View, frame: Frame, item: Item) -> None:
    state, kind = view.startup, item.reading.kind
    earlier = getattr(state, kind)
    setattr(state, kind, item.position)
    if lists.content_key(frame.log, earlier) == item.sha256:
        return
    if kind == "tools":
        layout.lay_out(view, frame)
        return
    state.recall_due = state.recall_due or kind == "memory"
    tell = notices.tell_of_memory if kind == "memory" else notices.tell_of_skills
    # Before the first answer there is no cache to keep warm.
    if not view.turns or not tell(view, frame, earlier):
        layout.lay_out(view, frame)


def _take_load(view: View, frame: Frame, item: Item, index: int) -> None:
    state, held = view.startup, _holder(view, item.position, index)
    if held is None:
        return
    block, entry = held
    receipt = read_receipt(part_text(frame.message(item).parts[index]))
    if receipt.skills and frame.policy.use_labels and not entry.keep:
        entry.keep, entry.labels = "skill", replace(entry.labels, half_life="task")
    prices = layout.tool_prices(frame, state.tools)
    names = [name for name in dict.fromkeys(receipt.tools) if name in prices]
    if not names:
        return
    same_turn = state.fresh if state.fresh_turn == view.turns else []
    state.fresh, state.fresh_turn = list(dict.fromkeys(same_turn + names))[:_NAMES_REMEMBERED], view.turns
    state.loaded = _with_latest(state.loaded, names[::-1])
    if state.listed is None:
        return
    present = {*state.listed, *(name for load in state.loads for name in load.names)}
    new = [name for name in names if name not in present]
    if new and block.shape == "step" and layout.defers_natively(frame, len(prices)):
        state.loads.append(Load(block.number, entry.shown_id, new))
        state.cost += sum(prices[name] for name in new)
    elif new:
        layout.list_tools(view, frame)


def _holder(view: View, position: int, index: int) -> tuple[Block, Entry] | None:
    """None for a result that was retracted."""
    recent = ((block, entry) for block in reversed(view.blocks) if block.last == position for entry in block.entries)
    return next(((block, entry) for block, entry in recent if (entry.position, entry.index) == (position, index)), None)


def _with_latest(names: list[str], latest: list[str]) -> list[str]:
    return [*(name for name in names if name not in latest), *latest][-_NAMES_REMEMBERED:]

"""What stands before the conversation. The fold and the renderer call these functions and know nothing else of it.

The opening is laid out afresh when the tools change and at an eviction. Between those it keeps its bytes, except that
a load adds to the tools where the provider cannot take it in the conversation.
"""

from typing import NamedTuple

from msgspec.structs import replace

from keepline.pipeline.assemble.opening import layout, lists, notices
from keepline.pipeline.assemble.opening.learning import learn_habits
from keepline.pipeline.assemble.opening.lists import EXPAND, LOAD, SEARCH
from keepline.pipeline.assemble.opening.loaded_line import read_loaded_line
from keepline.pipeline.assemble.state.blocks import Block, Entry
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.opening import Load
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.formats.links import referenced_tools
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.neutral import Message, Result, Text, Tool
from keepline.pipeline.formats.tools import safe_name
from keepline.pipeline.formats.writer import Warn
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
    learn_habits(view, frame, item)
    if state.listed is not None and reading.kind == "message" and reading.format == "anthropic":
        _take_references(view, frame, item)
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
    # A query loads more tools than the model goes on to use, so those that were never called are unloaded.
    state.loaded = []
    # The eviction may take the facts that were recalled for the current request, so they are recalled again.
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
    held = _holder(view, item.position, index)
    if held is None:
        return
    block, entry = held
    loaded = read_loaded_line(part_text(frame.message(item).parts[index]))
    if loaded.skills and frame.policy.use_labels and not entry.keep:
        entry.keep, entry.labels = "skill", replace(entry.labels, half_life="task")
    _load(view, frame, block, entry, loaded.tools)


def _take_references(view: View, frame: Frame, item: Item) -> None:
    """The host's own tool search loads tools as keepline's does, and so does the provider's."""
    may_refer = any(
        part.kind == "thinking" or (part.kind == "result" and part.size.native) for part in item.reading.parts
    )
    if not may_refer or b'"tool_reference"' not in frame.log.payload(item):
        return
    for index, part in enumerate(frame.message(item).parts):
        names = [] if (part.native or {}).get("type") == "tool_removal" else referenced_tools(part)
        if names and (held := _holder(view, item.position, index)):
            _load(view, frame, *held, names)
            if not isinstance(part, Result):
                # Such a block cannot be rewritten without its references, so an eviction must not unload its tools.
                view.startup.called = _with_latest(view.startup.called, names)


def _load(view: View, frame: Frame, block: Block, entry: Entry, wanted: list[str]) -> None:
    state, prices = view.startup, layout.tool_prices(frame, view.startup.tools)
    names = [name for name in dict.fromkeys(wanted) if name in prices]
    if not names:
        return
    same_turn = state.fresh if state.fresh_turn == view.turns else []
    state.fresh, state.fresh_turn = list(dict.fromkeys(same_turn + names))[:_NAMES_REMEMBERED], view.turns
    state.loaded = _with_latest(state.loaded, names[::-1])
    if state.listed is None:
        return
    present = {*state.listed, *(name for load in state.loads for name in load.names)}
    new = [name for name in names if name not in present]
    if new and block.shape != "quote" and layout.defers_natively(frame, len(prices)):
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

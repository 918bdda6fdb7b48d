"""What stands before the conversation. The fold and the renderer call these functions and know nothing else of it."""

from typing import NamedTuple

from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.view import Block, View
from keepline.pipeline.formats.neutral import Message, Tool
from keepline.pipeline.formats.tools import read_tools
from keepline.pipeline.formats.writer import Warn
from keepline.pipeline.startup.recall_tools import EXPAND, SEARCH
from keepline.schemas.records import Item
from keepline.schemas.vocabulary import RECALL_TOOLS


class Opening(NamedTuple):
    # Follows the session's own opening system text.
    system: list[Message]
    tools: list[Tool]
    deferred: list[Tool]


def begin(view: View, frame: Frame) -> None:
    _price(view, frame)


def observe(view: View, frame: Frame, item: Item) -> None:
    """Called for every sound item, after the view has taken it in and before any eviction that it causes."""
    if item.reading.kind == "tools":
        view.startup.tools = item.position
        _price(view, frame)


def at_eviction(view: View, frame: Frame) -> None:
    """Called first in every eviction."""


def opening(view: View, frame: Frame, warn: Warn) -> Opening:
    return Opening([], _tools(view, frame), [])


def with_loads(view: View, frame: Frame, block: Block, messages: list[Message]) -> list[Message]:
    """A block's messages, with `Result.loads` set for providers that load tools in the conversation."""
    return messages


def _tools(view: View, frame: Frame) -> list[Tool]:
    published = read_tools(frame.log.payload(frame.log.item(view.startup.tools))) if view.startup.tools else []
    return [tool for tool in published if tool.name not in RECALL_TOOLS] + ([EXPAND, SEARCH] if frame.recall else [])


def _price(view: View, frame: Frame) -> None:
    tools = _tools(view, frame)
    view.startup.cost = frame.pricer.request(bool(tools)) + sum(map(frame.pricer.tool, tools))
    view.startup.version += 1

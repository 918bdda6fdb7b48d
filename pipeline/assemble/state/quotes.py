"""Quote blocks: text shown as the result of a call to one of keepline's tools."""

from keepline.pipeline.assemble.state.blocks import Block
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.formats.family import OWN_ID_PREFIX
from keepline.schemas import jsontext
from keepline.schemas.records import Reading
from keepline.schemas.vocabulary import EXPAND_TOOL

ID_PREFIX = OWN_ID_PREFIX
_ID_TOKENS = 10


def expand_arguments(ref: str) -> str:
    return jsontext.dumps({"ref": ref}).decode()


def overhead(frame: Frame, tool: str, arguments: str, lead_tokens: int) -> int:
    messages = sum(frame.pricer.message(Reading(role=role)) for role in ("assistant", "tool"))
    call = frame.price_own("call", frame.count(tool) + frame.count(arguments) + 2, _ID_TOKENS)
    return messages + call + frame.price_own("result", lead_tokens, _ID_TOKENS)


def make_quote(block: Block, frame: Frame, arguments: str, lead: str, tool: str = EXPAND_TOOL) -> int:
    """Turn `block` into a quote, and return the overhead that it then has."""
    block.shape, block.tool, block.arguments, block.lead = "quote", tool, arguments, lead
    return overhead(frame, tool, arguments, frame.count(lead))


def add_quote(view: View, frame: Frame, position: int, arguments: str, lead: str, tool: str = EXPAND_TOOL) -> Block:
    block = view.add_block("quote", position)
    view.opening = False
    view.add_overhead(block, make_quote(block, frame, arguments, lead, tool))
    return block

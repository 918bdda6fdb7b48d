"""Quote blocks: text shown as the result of a call to one of keepline's tools."""

from collections.abc import Iterable

from msgspec.structs import replace

from keepline.pipeline.assemble.blocks import Block, Entry, Notice
from keepline.pipeline.assemble.frame import Frame
from keepline.schemas import jsontext
from keepline.schemas.records import Reading
from keepline.schemas.vocabulary import EXPAND_TOOL, SEARCH_TOOL

_ID_TOKENS = 10


def expand_arguments(ref: str) -> str:
    return jsontext.dumps({"ref": ref}).decode()


def overhead(frame: Frame, tool: str, arguments: str, lead_tokens: int) -> int:
    messages = sum(frame.pricer.message(Reading(role=role)) for role in ("assistant", "tool"))
    call = frame.price_own("call", frame.count_line(tool) + frame.count(arguments) + 2, _ID_TOKENS)
    return messages + call + frame.price_own("result", lead_tokens, _ID_TOKENS)


def quote(
    frame: Frame, key: tuple[int, int], ref: str, lead: str, entries: Iterable[Entry] = (), notice: Notice = ""
) -> Block:
    """As if the model had expanded `ref`."""
    arguments, quoted = expand_arguments(ref), tuple(_quoted(frame, entry) for entry in entries)
    cost = overhead(frame, EXPAND_TOOL, arguments, frame.count(lead))
    return Block(key, "quote", key[0], quoted, cost, tool=EXPAND_TOOL, arguments=arguments, lead=lead, notice=notice)


def found(frame: Frame, key: tuple[int, int], lead: str, notice: Notice) -> Block:
    """As if the model had searched for what the notice is about."""
    arguments = jsontext.dumps({"query": notice}).decode()
    cost = overhead(frame, SEARCH_TOOL, arguments, frame.count(lead))
    return Block(key, "quote", key[0], (), cost, tool=SEARCH_TOOL, arguments=arguments, lead=lead, notice=notice)


def _quoted(frame: Frame, entry: Entry) -> Entry:
    if entry.level != "full":
        return entry
    return replace(entry, cost=frame.pricer.part("result", replace(entry.size, framing=0, native=0), None))

"""What a child session starts with: its parent's system text, instruction files and standing constraints."""

from keepline.pipeline.formats.read import part_text, read_message
from keepline.pipeline.log import Lineage, SessionLog, part_ref, result_indexes
from keepline.schemas import headers
from keepline.schemas.records import Item, Part
from keepline.schemas.refs import Ref, parse_ref
from keepline.schemas.shares import Inherited


def inheritance(log: SessionLog, head: int) -> list[Inherited]:
    """As of `head`, in the parent's order. Of two copies of one thing, the newer counts."""
    lineage = Lineage(log.edits(), head)
    lasting: dict[object, tuple[Item, int]] = {}
    unpinned: set[tuple[int, int]] = set()
    for item in lineage.items(log):
        reading = item.reading
        if item.rejected:
            continue
        if reading.directive and reading.kind in ("pin", "unpin"):
            named = _parts_at(log, parse_ref(reading.directive.ref, item.position - 1))
            unpinned = unpinned | named if reading.kind == "unpin" else unpinned - named
        elif reading.kind == "message" and reading.role != "assistant":
            numbers = {index: number for number, index in enumerate(result_indexes(item), 1)}
            for index, part in enumerate(reading.parts):
                if _is_inherited(item, part) and not lineage.hides(item.position, numbers.get(index)):
                    slot = part.labels.slot and (part.labels.slot, index)
                    lasting[slot or part.labels.identity or (reading.role, part.digest)] = (item, index)
    kept = sorted(lasting.values(), key=lambda pair: (pair[0].reading.role != "system", pair[0].position, pair[1]))
    return [_copy(log, item, index) for item, index in kept if (item.position, index) not in unpinned]


def _parts_at(log: SessionLog, ref: Ref) -> set[tuple[int, int]]:
    item = log.item(ref.first)
    indexes = range(len(item.reading.parts)) if ref.result is None else [result_indexes(item)[ref.result - 1]]
    return {(ref.first, index) for index in indexes}


def _is_inherited(item: Item, part: Part) -> bool:
    is_current_system_text = item.reading.role == "system" and part.labels.half_life == "snapshot"
    return part.kind in ("text", "result") and (part.labels.half_life == "session" or is_current_system_text)


def _copy(log: SessionLog, item: Item, index: int) -> Inherited:
    """Each keeps its authority: a file that a tool read is a tool's output in the child too."""
    reading, part = item.reading, item.reading.parts[index]
    text = part_text(read_message(reading.format, log.payload(item)).parts[index])
    message = {"role": str(reading.role), "content": text}
    if part.kind == "result":
        message |= {"role": "tool", "tool_call_id": "inherited"}
    own: dict[str, str]
    if reading.role == "system":
        own = {headers.KEY: reading.key} if reading.key else {headers.ORIGIN: part.labels.origin}
    else:
        own = {headers.ORIGIN: part.labels.origin, headers.HALF_LIFE: "session"}
    return Inherited(part_ref(item, index), message, own)

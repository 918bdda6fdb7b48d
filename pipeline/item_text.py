"""An item as text: what `expand` pages through and `search` looks in."""

import json

from keepline.pipeline.classify.brief import one_line
from keepline.pipeline.classify.lists import read_facts
from keepline.pipeline.formats.read import part_text, read_message, text_of
from keepline.pipeline.log import result_indexes
from keepline.pipeline.summaries.stored import summary_text
from keepline.pipeline.teams.received import delivered_text
from keepline.schemas import jsontext
from keepline.schemas.records import Item


def item_text(item: Item, payload: bytes, result: int | None = None) -> str:
    reading = item.reading
    if reading.rejected:
        return payload.decode(errors="replace")
    if reading.kind == "message":
        message = read_message(reading.format, payload)
        return text_of(message) if result is None else part_text(message.parts[result_indexes(item)[result - 1]])
    if reading.kind == "memory":
        return "\n".join(fact.text for fact in read_facts(payload))
    if reading.kind == "summary":
        return summary_text(payload)
    if reading.kind == "share" and reading.directive and not reading.directive.ref:
        return delivered_text(payload)
    return json.dumps(jsontext.loads_trusted(payload.strip() or b"{}"), ensure_ascii=False)


def listing_line(item: Item, remark: str = "") -> str:
    """One line that says what an item is."""
    reading = item.reading
    if item.rejected:
        what = f"rejected: {item.rejected}"
    elif reading.directive and reading.kind == "summary":
        # Without its text, which may tell of something that has since been retracted.
        what = f"summary of {reading.directive.ref}"
    elif reading.directive:
        what = f"{reading.kind} {reading.directive.ref} {reading.directive.text}"
    else:
        told = [
            f"calls {part.labels.summary}" if part.kind == "call" else f"{'error ' * part.labels.error}{part.preview}"
            for part in reading.parts[:8]
            if part.kind != "thinking"
        ]
        what = f"{reading.role or reading.kind}: {' | '.join(told)}"
    return f"{item.position} ({item.tokens} tokens{remark}) {one_line(what, 300)}\n"

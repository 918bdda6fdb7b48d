"""An item as text: what `expand` pages through and `search` looks in."""

import json

from keepline.pipeline.classify.targets import ANY
from keepline.pipeline.formats.bodies import delivered_text, read_brief, read_facts
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.neutral import Call, NeutralPart
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.session.change_text import change_text
from keepline.pipeline.session.log import result_indexes
from keepline.pipeline.session.summary import summary_text
from keepline.pipeline.text.brief import one_line
from keepline.schemas import jsontext
from keepline.schemas.records import Item, Part


def item_text(item: Item, payload: bytes, result: int | None = None) -> str:
    reading = item.reading
    if reading.rejected:
        return payload.decode(errors="replace")
    if reading.kind == "message":
        message = message_of(reading, payload)
        if result is not None:
            return part_text(message.parts[result_indexes(item)[result - 1]])
        text = "\n".join(filter(None, map(expanded_part, message.parts, reading.parts)))
        return f"{message.speaker}: {text}" if message.speaker else text
    if reading.kind == "memory":
        return "\n".join(fact.text for fact in read_facts(payload))
    if reading.kind == "brief":
        return read_brief(payload).text
    if reading.kind == "summary":
        return summary_text(payload)
    if reading.kind == "share" and reading.directive and not reading.directive.ref:
        return delivered_text(payload)
    return json.dumps(jsontext.loads_trusted(payload.strip() or b"{}"), ensure_ascii=False)


def expanded_part(part: NeutralPart, known: Part) -> str:
    writes_a_file = any(path != ANY for path in known.labels.writes)
    return change_text(part) if isinstance(part, Call) and writes_a_file else part_text(part)


def listing_line(item: Item, remark: str = "", speaker: str = "") -> str:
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
        what = f"{reading.role or reading.kind} {speaker}".rstrip() + f": {' | '.join(told)}"
    return f"{item.position} ({item.tokens} tokens{remark}) {one_line(what, 300)}\n"

"""An event as this release reads it, where the release that tagged it read it as something else."""

from msgspec.structs import replace

from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.classify.event import classify
from keepline.pipeline.classify.rules import load_rules
from keepline.schemas.records import Item

# The types that an earlier release kept as unknown blocks, and that now have another role or are text or media.
_READ_SINCE = (b'"agent_message"', b'"context_compaction"', b'"resource"', b'"resource_link"', b'"audio"')


def as_read_now(frame: Frame, item: Item) -> Item:
    reading = item.reading
    if all(part.kind != "thinking" for part in reading.parts) or (reading.role, reading.format) == (
        "assistant",
        "openai-chat",
    ):
        return item
    payload = frame.log.payload(item)
    if not any(map(payload.__contains__, _READ_SINCE)):
        return item
    now = classify(item.headers, payload, load_rules())
    # Results keep the labels that their calls gave them.
    parts = tuple(old if old.kind == "result" else new for old, new in zip(reading.parts, now.parts, strict=False))
    is_same = now.role == reading.role and [part.kind for part in parts] == [part.kind for part in reading.parts]
    return item if is_same or now.rejected else replace(item, reading=replace(now, parts=parts))

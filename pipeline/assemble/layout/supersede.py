"""What later events say of earlier ones: a write makes a read stale, and a newer copy replaces an older."""

from collections.abc import Sequence

from msgspec.structs import replace

from keepline.pipeline.assemble.blocks import Block, Entry
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.layout import shorten
from keepline.pipeline.classify.targets import ANY, same_target
from keepline.pipeline.record.lasting import names_of


def with_later_events(blocks: Sequence[Block]) -> list[Block]:
    """With `stale` and `replaced_by` set. What lasts is never replaced here, because the record has seen to that."""
    written: set[str] = set()
    newest: dict[str, Entry] = {}
    result = []
    for block in reversed(blocks):
        changed = []
        for entry in reversed(block.entries):
            if entry.kind == "call":
                written.update(entry.labels.writes)
            elif entry.kind != "thinking" and entry.level != "folded" and block.shape != "outcome":
                newer = [newest.setdefault(name, entry) for name in names_of(entry.part)]
                replaced_by = next((one.ref for one in newer if _gives_way_to(entry, one)), "")
                if (stale := _is_stale(entry, written)) or replaced_by:
                    changed.append(replace(entry, stale=stale, replaced_by=replaced_by))
        result.append(block.with_entries(changed))
    return result[::-1]


def without_replaced(frame: Frame, block: Block) -> Block:
    """An older snapshot, or an older copy of a read, goes at every eviction, however new it is."""
    replaced = [entry for entry in block.entries if entry.replaced_by and shorten.can_shorten(block, entry)]
    if replaced and block.shape == "input" and len(replaced) == len(block.entries) and replaced[0].labels.slot:
        return replace(block, why_gone=_why(replaced[0]))
    return block.with_entries(shorten.to_pointer(frame, block, entry, _why(entry)) for entry in replaced)


def _why(entry: Entry) -> str:
    return f"ref {entry.replaced_by} replaces it"


def _is_stale(entry: Entry, written: set[str]) -> bool:
    labels = entry.labels
    if not written or labels.idempotency != "repeatable" or labels.topic == "recall":
        return False
    return ANY in written or any(same_target(read, target) for read in labels.reads for target in written)


def _gives_way_to(entry: Entry, newer: Entry) -> bool:
    if newer is entry or entry.keep:
        return False
    if entry.labels.slot:
        return entry.position != newer.position
    # An answer that repeats an earlier one still closes a request of its own, and a person means each message.
    return entry.kind != "text" or entry.labels.origin not in ("agent", "human")

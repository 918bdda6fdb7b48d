"""What later events say of earlier ones: a write makes a read stale, and a newer copy replaces an older."""

from keepline.pipeline.assemble.state.blocks import Entry
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.classify.targets import same_target

# Equal short results ("ok") are not copies of each other.
_SMALLEST_DUPLICATE = 40
_NEVER_REPLACED = frozenset({"pinned", "human", "constraint", "passing", "state"})


def mark_stale_and_replaced(view: View) -> None:
    """Writes that an earlier eviction noted have already marked the reads before them."""
    written: set[str] = set()
    newest: dict[str | int, Entry] = {}
    for block in reversed(view.blocks):
        for entry in reversed(block.entries):
            labels = entry.labels
            if entry.kind == "call":
                if not entry.noted:
                    written.update(labels.writes)
                continue
            if written and labels.idempotency == "repeatable" and not entry.stale and labels.topic != "recall":
                entry.stale = _is_written(labels.reads, written)
            if entry.kind == "thinking" or entry.level == "folded" or block.shape == "outcome":
                continue
            for name in _names(entry):
                newer = newest.get(name)
                if newer is None:
                    if entry.level == "full" or labels.slot:
                        newest[name] = entry
                elif not entry.replaced_by and _gives_way_to(entry, newer):
                    entry.replaced_by, entry.keep = newer.ref, ""


def _is_written(reads: tuple[str, ...], written: set[str]) -> bool:
    return "*" in written or any(same_target(read, target) for read in reads for target in written)


def _names(entry: Entry) -> list[str | int]:
    labels = entry.labels
    if labels.slot:
        return [f"slot {labels.slot}"]
    names: list[str | int] = [entry.digest] if entry.size.tokens >= _SMALLEST_DUPLICATE else []
    if labels.identity and (labels.idempotency == "repeatable" or labels.half_life != "step"):
        names.append(labels.identity)
    return names


def _gives_way_to(entry: Entry, newer: Entry) -> bool:
    if entry.position == newer.position and entry.labels.slot:
        return False
    if entry.labels.slot:
        return entry.keep != "pinned"
    if entry.labels.origin == "agent" and entry.kind == "text":
        # An answer that repeats an earlier one still closes a request of its own.
        return False
    if entry.keep == "opening" or entry.keep in _NEVER_REPLACED:
        return False
    return not entry.keep or bool(newer.keep)

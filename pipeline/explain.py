"""Where each part of a session stands in a view, and why."""

from collections.abc import Iterator

import msgspec

from keepline.pipeline.assemble.follower import Follower
from keepline.pipeline.assemble.supersede import mark_stale_and_replaced
from keepline.pipeline.assemble.view import Entry, View
from keepline.pipeline.item_text import listing_line
from keepline.pipeline.log import Lineage, part_ref
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.records import Item
from keepline.schemas.wire import Explanation, Placement

_PAGE_EVENTS = 2000
_KEPT = {
    "opening": "opening system text always stays",
    "system": "system text lasts",
    "skill": "a skill lasts until its task ends",
    "snapshot": "the newest snapshot of its kind",
    "plan": "lasts until its task ends",
    "proposal": "a short reply answers it",
    "human": "a person's words last",
    "constraint": "a standing constraint",
    "instructions": "instructions last",
    "pinned": "pinned",
}


def explain(follower: Follower, cursor: str | None) -> Explanation:
    if cursor is not None and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 16):
        raise bad_request(f"{quoted(cursor)} is not a cursor; pass the `next` of the page before")
    log, tokens = follower.frame.log, follower.prompt().tokens
    # On a copy, because the view itself learns of staleness only at an eviction.
    view = msgspec.msgpack.decode(msgspec.msgpack.encode(follower.view), type=View)
    mark_stale_and_replaced(view)
    entries = {(entry.position, entry.index): entry for _, entry in view.entries()}
    lineage = Lineage(log.edits(), view.head)
    first = max(int(cursor or 1), 1)
    last = min(view.head, first + _PAGE_EVENTS - 1)
    return Explanation(
        tokens=tokens,
        history_tokens=round((view.history_cost + view.startup.cost) * view.scale),
        index_tokens=round(follower.renderer.index_tokens * view.scale),
        evictions=view.evictions,
        items=[row for item in log.items(first, last) for row in _placements(item, entries, lineage, view.scale)],
        next=str(last + 1) if last < view.head else None,
    )


def _placements(
    item: Item, entries: dict[tuple[int, int], Entry], lineage: Lineage, scale: float
) -> Iterator[Placement]:
    reading = item.reading
    absent = _why_absent(item, lineage)
    if item.rejected or not reading.parts:
        is_list = reading.kind in ("tools", "skills", "memory")
        why = absent or ("a list: see `keepline weigh`" if is_list else "nothing to show")
        preview = listing_line(item).partition(") ")[2].strip()
        yield Placement(str(item.position), reading.kind, "folded", item.tokens, 0, None, None, None, [], why, preview)
        return
    for index, part in enumerate(reading.parts):
        entry, labels = entries.get((item.position, index)), part.labels
        stale = entry is not None and entry.stale
        yield Placement(
            ref=part_ref(item, index),
            kind=part.kind if part.kind != "text" else str(reading.role),
            level=entry.level if entry else "folded",
            tokens=part.size.tokens,
            shown_tokens=round(entry.cost * scale) if entry else 0,
            origin=labels.origin,
            half_life=labels.half_life,
            idempotency="volatile" if stale else labels.idempotency,
            reasons=[*labels.reasons, *["target-written-since"] * stale],
            why=_why_shown(entry) if entry else absent or "it was folded at an eviction; the index lists its range",
            preview=labels.summary if part.kind == "call" else part.preview,
        )


def _why_absent(item: Item, lineage: Lineage) -> str:
    if item.rejected:
        return f"rejected: {item.rejected}"
    if lineage.hides_any_of(item.position):
        return "retracted"
    return "" if lineage.includes(item.position) else "a rewind left it behind"


def _why_shown(entry: Entry) -> str:
    if entry.level != "full":
        return entry.why
    if entry.replaced_by:
        return f"ref {entry.replaced_by} replaces it at the next eviction"
    return _KEPT[entry.keep] if entry.keep else f"it fits{', though ' + entry.why if entry.why else ''}"

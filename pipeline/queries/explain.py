"""Where each part of a session stands in a view, and why."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from keepline.pipeline.assemble.fold.supersede import mark_stale_and_replaced
from keepline.pipeline.assemble.live_view import Follower
from keepline.pipeline.assemble.state.blocks import Block, Entry
from keepline.pipeline.assemble.state.log_plan import Departure
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.session.item_text import listing_line
from keepline.pipeline.session.ledger import existing_ref
from keepline.pipeline.session.log import Lineage, part_ref
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.inspection import ExplainRequest, Explanation, Placement
from keepline.schemas.records import Item
from keepline.schemas.refs import Ref
from keepline.schemas.vocabulary import Level

_PAGE_EVENTS = 2000
_KEPT = {
    "opening": "opening system text always stays",
    "state": "the provider needs it in every request",
    "system": "system text lasts",
    "skill": "a skill lasts until its task ends",
    "snapshot": "the newest snapshot of its kind",
    "plan": "lasts until its task ends",
    "passing": "its task has ended, or no person wrote it, so it stays with its outcome for a while",
    "human": "a person's words last",
    "constraint": "it states a rule, or bears on one",
    "instructions": "instructions last",
    "pinned": "pinned",
}
_LONG_AGO = "it left at an early eviction; ask with `at` set to an earlier ref to learn which"


class _Fate(NamedTuple):
    level: Level
    why: str
    shown_tokens: int = 0
    # The eviction that shortened or took it, and the position of the event that brought that on.
    eviction: int = 0
    left_at: int = 0


def explain(follower: Follower, request: ExplainRequest) -> Explanation:
    cursor = request.cursor
    if cursor is not None and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 16):
        raise bad_request(f"{quoted(cursor)} is not a cursor; pass the `next` of the page before")
    log, tokens = follower.frame.log, follower.prompt().tokens
    # On a copy, because the view itself learns of staleness only at an eviction.
    view = msgspec.msgpack.decode(msgspec.msgpack.encode(follower.view), type=View)
    mark_stale_and_replaced(view)
    explainer = _Explainer(view, Lineage(log.edits(), view.head))
    wanted = Ref(1, view.head) if request.ref is None else existing_ref(str(request.ref), view.head, log)
    first = max(int(cursor or 1), wanted.first)
    if request.last_eviction:
        last, items = wanted.last, [log.item(at) for at in explainer.last_taken() if first <= at <= wanted.last]
    else:
        last = min(wanted.last, first + _PAGE_EVENTS - 1)
        items = list(log.items(first, last))
    rows = [row for item in items for row in explainer.placements(item)]
    if request.last_eviction:
        rows = [row for row in rows if row.eviction == view.evictions]
    if wanted.result is not None:
        rows = [row for row in rows if row.kind == "result" and row.ref in (str(wanted), str(wanted.first))]
    return Explanation(
        tokens=tokens,
        history_tokens=round((view.history_cost + view.startup.cost) * view.scale),
        index_tokens=round(follower.renderer.work_log_tokens * view.scale),
        evictions=view.evictions,
        items=rows,
        next=str(last + 1) if last < wanted.last else None,
    )


class _Explainer:
    def __init__(self, view: View, lineage: Lineage) -> None:
        self._view, self._lineage = view, lineage
        self._held = {(entry.position, entry.index): (block, entry) for block, entry in view.entries()}
        self._departures: dict[int, list[Departure]] = {}
        for departure in view.departures:
            for page in range(departure.first // _PAGE_EVENTS, departure.last // _PAGE_EVENTS + 1):
                self._departures.setdefault(page, []).append(departure)
        record, files = view.record, view.record.open_files.files
        self._quoted = {(record.findings[at].position, record.findings[at].index) for at, _ in view.log.findings}
        self._in_open_files = {
            sighting.position
            for passage in view.log.passages
            for sighting in files[passage.file].stretches[passage.stretch].sightings[passage.start : passage.end]
        }

    def last_taken(self) -> list[int]:
        view = self._view
        departed = (one for one in view.departures if one.eviction == view.evictions)
        shortened = (entry.position for _, entry in view.entries() if entry.eviction == view.evictions > 0)
        return sorted({*(at for one in departed for at in range(one.first, one.last + 1)), *shortened})

    def placements(self, item: Item) -> Iterator[Placement]:
        reading, absent = item.reading, _why_absent(item, self._lineage)
        if item.rejected or not reading.parts:
            is_list = reading.kind in ("tools", "skills", "memory")
            why = absent or ("a list: see `keepline weigh`" if is_list else "nothing to show")
            ref, preview = str(item.position), listing_line(item).partition(") ")[2].strip()
            yield Placement(ref, reading.kind, "folded", item.tokens, 0, None, None, None, [], why, preview)
            return
        for index, part in enumerate(reading.parts):
            held, labels = self._held.get((item.position, index)), part.labels
            stale = held is not None and held[1].stale
            fate = self._shown(*held) if held else _Fate("folded", absent) if absent else self._left(item, index)
            yield Placement(
                ref=part_ref(item, index),
                kind=part.kind if part.kind != "text" else str(reading.role),
                level=fate.level,
                tokens=part.size.tokens,
                shown_tokens=round(fate.shown_tokens * self._view.scale),
                origin=labels.origin,
                half_life=labels.half_life,
                idempotency="volatile" if stale else labels.idempotency,
                reasons=[*labels.reasons, *["target-written-since"] * stale],
                why=fate.why,
                preview=labels.summary if part.kind == "call" else part.preview,
                eviction=fate.eviction or None,
                left_at=str(fate.left_at) if fate.eviction else None,
            )

    def _shown(self, block: Block, entry: Entry) -> _Fate:
        if block.shape == "outcome":
            tokens = block.cost * (entry is block.entries[0])
            return _Fate(entry.level, entry.why, tokens, entry.eviction, entry.left_at)
        if entry.level != "full":
            return _Fate(entry.level, entry.why, entry.cost, entry.eviction, entry.left_at)
        if entry.replaced_by:
            return _Fate("full", f"ref {entry.replaced_by} replaces it at the next eviction", entry.cost)
        why = _KEPT[entry.keep] if entry.keep else f"it fits{', though ' + entry.why if entry.why else ''}"
        return _Fate("full", why, entry.cost)

    def _left(self, item: Item, index: int) -> _Fate:
        """An answer leaves twice, as a step and then as an outcome, and a person's words may share a step's event."""
        position, part = item.position, item.reading.parts[index]
        nearby = self._departures.get(position // _PAGE_EVENTS, [])
        found = [departure for departure in nearby if departure.first <= position <= departure.last]
        if not found:
            return _Fate("folded", _LONG_AGO)
        departure = found[-1] if part.kind == "text" else found[0]
        why = departure.why
        if (position, index) in self._quoted:
            why += "; it cannot be had again, so the work log quotes it"
        elif position in self._in_open_files and part.kind != "text" and (part.labels.reads or part.labels.writes):
            why += "; the open files still show lines from it"
        elif part.kind == "result" and part.labels.shows_file:
            why += "; its lines were seen again later, have changed, or ranked below those in the open files"
        return _Fate("folded", why, 0, departure.eviction, departure.at)


def _why_absent(item: Item, lineage: Lineage) -> str:
    if item.rejected:
        return f"rejected: {item.rejected}"
    if item.replaces:
        return f"it was published to take the place of ref {item.replaces}"
    if lineage.is_removed(item.position):
        return "dropped"
    if lineage.hides_any_of(item.position):
        return "retracted"
    return "" if lineage.includes(item.position) else "a rewind left it behind"

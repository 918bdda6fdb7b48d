"""Where each part of a session stands in a prompt, and why."""

from collections.abc import Iterator

from keepline.pipeline.assemble.blocks import cost_of
from keepline.pipeline.assemble.layout.sources import keeps_in, marked
from keepline.pipeline.assemble.layout.supersede import with_later_events
from keepline.pipeline.assemble.view import View
from keepline.pipeline.assemble.views import CachedView, Views
from keepline.pipeline.queries.departures import Departure, Departures
from keepline.pipeline.queries.timeline import cursor_of
from keepline.pipeline.record.lasting import Place
from keepline.pipeline.session.item_text import listing_line
from keepline.pipeline.session.ledger import Ledger, existing_ref
from keepline.pipeline.session.log import Lineage, part_ref
from keepline.schemas.inspection import ExplainRequest, Explanation, Placement, Reminder
from keepline.schemas.records import Item, Part, Reading
from keepline.schemas.refs import Ref
from keepline.schemas.vocabulary import Level

_PAGE_EVENTS = 2000
_KEPT = {
    "opening": "opening system text always stays",
    "state": "the provider needs it in every request",
    "system": "system text lasts",
    "skill": "a skill, or a file to follow, lasts until its task ends",
    "snapshot": "the newest snapshot of its kind",
    "plan": "lasts until its task ends",
    "passing": "its task has ended, or no person wrote it, so it stays with its outcome for a while",
    "human": "a person's words last",
    "constraint": "it states a rule, or bears on a rule or a pin",
    "instructions": "instructions last, as does a file that a person said to follow",
    "pinned": "pinned",
}
_UNKNOWN = "it left at a much later eviction; ask about this ref alone to learn which"


def explain(views: Views, ledger: Ledger, found: CachedView, request: ExplainRequest) -> Explanation:
    view, tokens = found.view, found.prompt().tokens
    log, cut = view.frame.log, view.page().plan.cut
    wanted = Ref(1, view.head) if request.ref is None else existing_ref(str(request.ref), view.head, log)
    first = max(cursor_of(request.cursor), wanted.first)
    departures = Departures(view, lambda before: views.at_anchor(ledger, found, before))
    if request.last_eviction:
        last, left = wanted.last, departures.at_the_last_cut()
        items = [log.item(at) for at in sorted({position for position, _ in left}) if first <= at <= last]
    else:
        last = min(wanted.last, first + _PAGE_EVENTS - 1)
        items, left = list(log.items(first, last)), departures.of_range(first, last)
    explainer = _Explainer(view, left)
    rows = [row for item in items for row in explainer.placements(item)]
    if request.last_eviction:
        rows = [row for row in rows if row.left_at == str(cut)]
    if wanted.result is not None:
        rows = [row for row in rows if row.kind == "result" and row.ref in (str(wanted), str(wanted.first))]
    work_log = cost_of(block for block in view.page().plan.blocks if block.notice == "work log")
    return Explanation(
        tokens=tokens,
        history_tokens=view.history_tokens,
        index_tokens=round(work_log * view.scale),
        evicted_at=str(cut) if cut else None,
        items=rows,
        next=str(last + 1) if last < wanted.last else None,
        reminders=[
            Reminder(str(one.after), round(one.cost * view.scale), list(map(str, one.positions)), one.why)
            for one in view.page().reminders.added
            if any(wanted.first <= position <= wanted.last for position in (one.after, *one.positions))
        ],
    )


class _Explainer:
    def __init__(self, view: View, left: dict[Place, Departure]) -> None:
        self._view, self._left, self._plan = view, left, view.page().plan
        self._reminded = {at: one.after for one in view.page().reminders.added for at in one.positions}
        keeps = keeps_in(view.structure, view.frame)
        blocks = with_later_events([marked(block, keeps) for block in view.page().blocks])
        self._shown = {entry.place: (block, entry) for block in blocks for entry in block.entries}

    def placements(self, item: Item) -> Iterator[Placement]:
        branch = self._view.frame.branch
        reading, absent, counted = item.reading, _why_absent(item, branch.lineage), dict(branch.parts(item))
        if item.rejected or not reading.parts:
            is_list = reading.kind in ("tools", "skills", "memory")
            why = absent or ("a list: see `keepline weigh`" if is_list else "nothing to show")
            ref, preview = str(item.position), listing_line(item).partition(") ")[2].strip()
            yield Placement(ref, reading.kind, "folded", item.tokens, 0, None, None, None, [], why, preview)
            return
        for index, part in enumerate(reading.parts):
            place, labels = (item.position, index), part.labels
            departure, is_stale = self._left.get(place), place in self._shown and self._shown[place][1].stale
            level: Level = "folded"
            if place in self._shown:
                level, why, cost = self._as_shown(place)
            else:
                why, cost = absent or (self._why_it_left(item, index) if index in counted else "retracted"), 0
            if level != "full" and item.position in self._reminded:
                why += f"; the reminder after ref {self._reminded[item.position]} quotes from it"
            yield Placement(
                ref=part_ref(item, index),
                kind=_kind_of(reading, part),
                level=level,
                tokens=part.size.tokens,
                shown_tokens=round(cost * self._view.scale),
                origin=labels.origin,
                half_life=labels.half_life,
                idempotency="volatile" if is_stale else labels.idempotency,
                reasons=[*labels.reasons, "target-written-since"] if is_stale else list(labels.reasons),
                why=why,
                preview=labels.summary if part.kind == "call" else part.preview,
                left_at=str(departure.cut) if departure and level != "full" else None,
            )

    def _as_shown(self, place: Place) -> tuple[Level, str, int]:
        block, entry = self._shown[place]
        if block.shape == "outcome":
            return entry.level, entry.why, block.cost if entry is block.entries[0] else 0
        if entry.level != "full":
            return entry.level, entry.why, entry.cost
        if entry.replaced_by:
            return "full", f"ref {entry.replaced_by} replaces it at the next eviction", entry.cost
        if block.notice == "brief":
            return "full", "a space's brief lasts", entry.cost
        return "full", _KEPT[entry.keep] if entry.keep else "it fits", entry.cost

    def _why_it_left(self, item: Item, index: int) -> str:
        if item.reading.kind == "share":
            return "a share is only announced, until it is expanded or pinned"
        if (departure := self._left.get((item.position, index))) is None:
            return _UNKNOWN
        part, why = item.reading.parts[index], departure.why
        if (item.position, index) in self._plan.quoted:
            return f"{why}; it cannot be had again, so the work log quotes it"
        if part.kind == "text" or not (part.labels.reads or part.labels.writes):
            return why
        if item.position in self._plan.in_open_files:
            return f"{why}; the open files still show lines from it"
        because = "were seen again later, have changed, or ranked below those in the open files"
        if departure.text_left_at:
            return f"{why}; the open files showed lines from it until ref {departure.text_left_at}, when they {because}"
        return f"{why}; its lines {because}" if part.kind == "result" and part.labels.shows_file else why


def _kind_of(reading: Reading, part: Part) -> str:
    if reading.kind == "brief":
        return reading.kind
    return str(reading.role) if part.kind == "text" else part.kind


def _why_absent(item: Item, lineage: Lineage) -> str:
    if item.rejected:
        return f"rejected: {item.rejected}"
    if item.replaces:
        return f"it was published to take the place of ref {item.replaces}"
    if lineage.is_removed(item.position):
        return "dropped"
    if lineage.is_retracted(item.position):
        return "retracted, or replaced by a later brief" if item.reading.kind == "brief" else "retracted"
    return "" if lineage.includes(item.position) else "a rewind left it behind"

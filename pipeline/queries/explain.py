"""The `explain` verb: what one prompt has of a session's items or of a file, and what an eviction took."""

from msgspec.structs import replace

from keepline.pipeline.assemble.blocks import cost_of, entries_in
from keepline.pipeline.assemble.view import View
from keepline.pipeline.assemble.views import CachedView, Views
from keepline.pipeline.queries.cuts import RANKS, Cut, Cuts
from keepline.pipeline.queries.departures import Departure, Departures
from keepline.pipeline.queries.file_story import file_story
from keepline.pipeline.queries.file_text import Losses
from keepline.pipeline.queries.placements import Placer, files_of
from keepline.pipeline.queries.seen import seen_by_its_step
from keepline.pipeline.queries.timeline import cursor_of
from keepline.pipeline.session.ledger import Ledger, existing_ref
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.inspection import Eviction, ExplainRequest, Explanation, Placement, Reminder
from keepline.schemas.refs import Ref

_PAGE_EVENTS = 2000


def explain(views: Views, ledger: Ledger, found: CachedView, request: ExplainRequest) -> Explanation:
    narrowed = (request.ref, request.refs, request.file, request.eviction, request.last_eviction or None)
    if sum(one is not None for one in narrowed) > 1:
        raise bad_request("ask about refs, a file or an eviction, and not about several of those at once")
    view, seen = found.view, seen_by_its_step(ledger, found, request)
    cuts = Cuts(view, lambda before: views.at_anchor(ledger, found, before))
    as_it_came = seen is not None and seen.match == "as it came"
    if as_it_came:
        whole = Explanation(view.history_tokens, view.history_tokens, 0, None, [], seen=seen)
    else:
        whole = replace(_of_the_prompt(found), seen=seen)

    if request.file is not None:
        story, rows = file_story(cuts, request.file, as_it_came)
        return replace(_reminded_of(whole, {row.ref.partition(".")[0] for row in rows}), items=rows, file=story)
    if request.refs is not None:
        placer, refs = Placer(view, {}, as_it_came), [_ref(view, ref) for ref in request.refs]
        rows = [row for ref in refs for row in _rows(placer, view, ref, ref.first, ref.first)]
        return replace(whole, items=rows, paths=_paths(view))
    if request.eviction or request.last_eviction:
        position = request.eviction or int(whole.evicted_at or 0)
        return _of_eviction(whole, cuts, position) if position else whole

    wanted = Ref(1, view.head) if request.ref is None else _ref(view, str(request.ref))
    first = max(cursor_of(request.cursor), wanted.first)
    last = min(wanted.last, first + _PAGE_EVENTS - 1)
    placer = Placer(view, {} if as_it_came else Departures(cuts).of_range(first, last), as_it_came)
    reminders = [one for one in whole.reminders if any(wanted.first <= int(at) <= wanted.last for at in _refs_in(one))]
    rows, following = _rows(placer, view, wanted, first, last), str(last + 1) if last < wanted.last else None
    return replace(whole, items=rows, next=following, reminders=reminders)


def _of_the_prompt(found: CachedView) -> Explanation:
    view, page = found.view, found.view.page()
    work_log = cost_of(block for block in page.plan.blocks if block.notice == "work log")
    return Explanation(
        tokens=found.prompt().tokens,
        history_tokens=view.history_tokens,
        index_tokens=round(work_log * view.scale),
        evicted_at=str(page.plan.cut) if page.plan.cut else None,
        items=[],
        reminders=[
            Reminder(str(one.after), round(one.cost * view.scale), list(map(str, one.positions)), one.why)
            for one in page.reminders.added
        ],
    )


def _refs_in(reminder: Reminder) -> list[str]:
    return [reminder.after, *reminder.refs]


def _reminded_of(whole: Explanation, refs: set[str]) -> Explanation:
    return replace(whole, reminders=[one for one in whole.reminders if refs.intersection(one.refs)])


def _ref(view: View, text: str) -> Ref:
    return existing_ref(text, view.head, view.frame.log)


def _rows(placer: Placer, view: View, wanted: Ref, first: int, last: int) -> list[Placement]:
    rows = [row for item in view.frame.log.items(first, last) for row in placer.placements(item)]
    if wanted.result is None:
        return rows
    return [row for row in rows if row.kind == "result" and row.ref in (str(wanted), str(wanted.first))]


def _paths(view: View) -> list[str]:
    notes = view.take_notes()
    known = (file.path for file in (*view.page().plan.files, *notes.open_files.files))
    called = (path for entry in entries_in(view.page().blocks) for path in files_of(entry.part))
    return sorted({*known, *called, *(deed.key for deed in notes.work.lists.get("files", ()))})


def _of_eviction(whole: Explanation, cuts: Cuts, position: int) -> Explanation:
    following = cuts.between(position, cuts.last)
    cut = next(following, None)
    if cut is None or cut.position != position:
        nearest = f"; the next is at ref {cut.position}" if cut else ""
        raise KeeplineError("not_found", f"no eviction before this prompt is at ref {position}{nearest}")
    rows, texts, earlier = _taken_by(cut), Losses(cut).all(), cut.earlier
    step, previous, reminders = cut.step, earlier.plan.cut, len(earlier.reminders.added)
    # A cut holds only until the next one is asked for.
    later = next(following, None)
    neighbours = (str(previous) if previous else None, str(later.position) if later else None)
    return replace(whole, items=rows, eviction=Eviction(str(position), step, *neighbours, texts, reminders))


def _taken_by(cut: Cut) -> list[Placement]:
    """The parts of which the prompt has less than before. One that was cut earlier counts with what was left of it."""
    freed = {}
    for place, was in cut.before.items():
        level, cost = cut.after[place][:2] if place in cut.after else ("folded", 0)
        if RANKS[level] < RANKS[was.level] or (level == was.level == "excerpt" and cost < was.cost):
            freed[place] = max(was.cost - cost, 0)
    left = {at: Departure(cut.position, cut.step, cut.level_after(at), cut.why_gone(at)) for at in freed}
    placer, view = Placer(cut.view, left), cut.view
    return [
        replace(row, was=cut.before[position, index].level, freed_tokens=round(freed[position, index] * view.scale))
        for position in sorted({position for position, _ in freed})
        for index, row in enumerate(placer.placements(view.frame.log.item(position)))
        if (position, index) in freed
    ]

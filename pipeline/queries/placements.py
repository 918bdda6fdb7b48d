"""Where each part of an item stands in one prompt, and why."""

from collections.abc import Iterator

from keepline.pipeline.assemble.layout.sources import keeps_in, marked
from keepline.pipeline.assemble.layout.supersede import with_later_events
from keepline.pipeline.assemble.view import View
from keepline.pipeline.classify.targets import ANY, HERE
from keepline.pipeline.queries.cuts import ShownPart, shown_in
from keepline.pipeline.queries.departures import Departure
from keepline.pipeline.queries.file_text import FileText, open_runs, runs_in, sources_in, sources_of
from keepline.pipeline.queries.later_events import base_name
from keepline.pipeline.queries.steps import sent_ref
from keepline.pipeline.record.lasting import Place
from keepline.pipeline.session.item_text import listing_line
from keepline.pipeline.session.log import Lineage, part_ref
from keepline.schemas.inspection import Placement, Quoter
from keepline.schemas.records import Item, Part, Reading
from keepline.schemas.vocabulary import Level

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
_UNKNOWN = "it has left; ask about this ref alone to learn when and why"
_AS_IT_CAME = "the request went as it came"


class Placer:
    def __init__(self, view: View, left: dict[Place, Departure], as_it_came: bool = False) -> None:
        """With `as_it_came`, the model was given the host's own history, and not the view's prompt."""
        self._view, self._left, self._as_it_came = view, left, as_it_came
        page = view.page()
        self._plan, self._open = page.plan, sources_in(open_runs(page.plan))
        self._reminded = {at: one.after for one in page.reminders.added for at in one.positions}
        text = FileText(page, view.frame)
        # A range is mostly only listed, so it does not count as text of its items.
        quoted, self._recalled = text.quoted, {str(ref): one.ref for ref, one in text.recalls if not ref.is_range}
        self._reminded_files = {base_name(path) for path in quoted if "a reminder" in quoted[path]}
        self._known = sources_in((file, run) for file in page.plan.files for run in runs_in(file))
        keeps = keeps_in(view.structure, view.frame)
        self._shown = shown_in(with_later_events([marked(block, keeps) for block in page.blocks]))

    def placements(self, item: Item) -> Iterator[Placement]:
        branch = self._view.frame.branch
        reading, absent, counted = item.reading, _why_absent(item, branch.lineage), dict(branch.parts(item))
        if item.rejected or not reading.parts:
            ref, preview = str(item.position), listing_line(item).partition(") ")[2].strip()
            why = absent or _why_never_shown(item)
            yield Placement(ref, reading.kind, "folded", item.tokens, 0, None, None, None, [], why, preview)
            return
        for index, part in enumerate(reading.parts):
            place, labels = (item.position, index), part.labels
            shown, departure = self._shown.get(place), self._left.get(place)
            is_stale, quoted_in = bool(shown and shown.entry.stale), list[Quoter]()
            level: Level
            if not shown and (absent or index not in counted):
                level, why, tokens, departure = "folded", absent or "retracted", 0, None
            elif self._as_it_came and reading.kind == "message":
                level, why, tokens = "full", _AS_IT_CAME, round(part.size.tokens * self._view.scale)
            elif self._as_it_came:
                level, why, tokens = "folded", f"{_AS_IT_CAME}, and keepline added nothing to it", 0
            else:
                level, tokens = (shown.level, round(shown.cost * self._view.scale)) if shown else ("folded", 0)
                quoted_in = [] if level == "full" else self._quoters(item, index)
                why = _why_shown(shown) if shown else ""
                why = why or self._why_it_left(item, departure)
                why += "" if level == "full" else self._of_its_text(item, index, departure, quoted_in)
            departure = None if level == "full" else departure
            has_lost_text = departure and departure.text_left_at and "the open files" not in quoted_in
            yield Placement(
                ref=part_ref(item, index),
                kind=_kind_of(reading, part),
                level=level,
                tokens=part.size.tokens,
                shown_tokens=tokens,
                origin=labels.origin,
                half_life=labels.half_life,
                idempotency="volatile" if is_stale else labels.idempotency,
                reasons=[*labels.reasons, "target-written-since"] if is_stale else list(labels.reasons),
                why=why,
                preview=labels.summary if part.kind == "call" else part.preview,
                left_at=str(departure.cut) if departure else None,
                left_before_step=departure.step if departure else None,
                quoted_in=quoted_in,
                text_left_at=str(departure.text_left_at) if departure and has_lost_text else None,
                files=files_of(part),
            )

    def _quoters(self, item: Item, index: int) -> list[Quoter]:
        part, quoters = item.reading.parts[index], list[Quoter]()
        sources = sources_of(item, part)
        if (item.position, index) in self._plan.quoted or sources & self._open:
            quoters.append("the open files")
        is_quotable = part.kind == "text" or any(name in self._reminded_files for _, name in sources)
        is_talk = all(
            name not in self._reminded_files for one in item.reading.parts for _, name in sources_of(item, one)
        )
        if item.position in self._reminded and is_quotable and (part.kind != "text" or is_talk):
            quoters.append("a reminder")
        if self._recall_of(item, index):
            quoters.append("a recall")
        return quoters

    def _recall_of(self, item: Item, index: int) -> str | None:
        return self._recalled.get(part_ref(item, index)) or self._recalled.get(str(item.position))

    def _why_it_left(self, item: Item, departure: Departure | None) -> str:
        if item.reading.kind == "share":
            return "a share is only announced, until it is expanded or pinned"
        return departure.why if departure else _UNKNOWN

    def _of_its_text(self, item: Item, index: int, departure: Departure | None, quoted_in: list[Quoter]) -> str:
        part, said = item.reading.parts[index], ""
        if (item.position, index) in self._plan.quoted:
            said = "; it cannot be had again, so the work log quotes it"
        elif "the open files" in quoted_in:
            said = "; the open files still show lines from it"
        elif departure and departure.text_left_at:
            what = "showed lines from it" if sources_of(item, part) else "quoted it"
            said = f"; the open files {what} until ref {departure.text_left_at}, when {departure.why_text_left}"
        elif part.kind == "result" and part.labels.shows_file and part.labels.idempotency != "repeatable":
            said = "; the open files take no text from a call that may give another result"
        elif part.kind == "result" and part.labels.shows_file:
            is_known = sources_of(item, part) & self._known
            because = "other text ranked higher" if is_known else "they were read again, changed or not kept"
            said = f"; the open files do not show its lines, since {because}"
        if "a reminder" in quoted_in:
            said += f"; the reminder after ref {self._reminded[item.position]} quotes from it"
        if "a recall" in quoted_in:
            said += f"; the model has recalled it at ref {self._recall_of(item, index)}"
        return said


def files_of(part: Part) -> list[str]:
    """Without the folders that a search or a listing reads."""
    labels = part.labels
    paths = (*(labels.reads if labels.shows_file else ()), *labels.writes) if part.kind in ("call", "result") else ()
    return [path for path in dict.fromkeys(paths) if path not in (ANY, HERE)]


def _why_shown(shown: ShownPart) -> str:
    _, _, block, entry = shown
    assert block
    if block.shape == "outcome" or entry.level != "full":
        return entry.why
    if entry.kind == "thinking" and entry.item.reading.role == "assistant":
        return "its step is whole, but the format or the model may leave thinking out"
    if entry.replaced_by:
        return f"ref {entry.replaced_by} replaces it at the next eviction"
    if block.notice == "brief":
        return "a space's brief lasts"
    return _KEPT[entry.keep] if entry.keep else "it fits"


def _why_never_shown(item: Item) -> str:
    if item.reading.kind in ("tools", "skills", "memory"):
        return "a list: see `keepline weigh`"
    if item.reading.kind == "summary":
        return "a summary is no message; the work log may quote it"
    return f"it sent ref {sent} to another session" if (sent := sent_ref(item)) else "nothing to show"


def _kind_of(reading: Reading, part: Part) -> str:
    if reading.kind == "brief":
        return reading.kind
    # A block that keepline passes on unread has the kind "thinking" too, but only a model thinks.
    is_said = part.kind == "text" or (part.kind == "thinking" and reading.role != "assistant")
    return str(reading.role) if is_said else part.kind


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

"""A `summary` event in a session's log: whether it still holds, and the way down to its originals."""

from keepline.pipeline.formats.bodies import checked
from keepline.pipeline.session.log import Lineage, SessionLog
from keepline.schemas import jsontext
from keepline.schemas.bodies import Summary
from keepline.schemas.records import Item
from keepline.schemas.refs import Ref, parse_ref


def summarised_range(item: Item) -> Ref:
    assert item.reading.directive
    return parse_ref(item.reading.directive.ref, item.position - 1)


def still_holds(log: SessionLog, item: Item, lineage: Lineage) -> bool:
    """False once any of its range was changed or left behind after being read: the summary would show it again."""
    if not lineage.last_edit:
        return True
    ref = summarised_range(item)
    read_at = min(max(_body(log.payload(item)).at, ref.last), item.position)
    then = Lineage(log.edits(), read_at)
    changes = then.changes_to(ref.first, ref.last) ^ lineage.changes_to(ref.first, ref.last)
    # No summary tells of system text, which some hosts replace with every call.
    places = {edit.first if edit.kind == "replace" else 0 for edit in changes}
    is_as_read = all(at and log.item(then.replacements.get(at, at)).reading.role == "system" for at in places)
    return is_as_read and _clipped(then, ref) == _clipped(lineage, ref)


def summary_text(payload: bytes) -> str:
    """What `expand` reads."""
    summary = _body(payload)
    parts = ", ".join(f"ref {ref} for {span}" for span, ref in summary.sources.items())
    made_from = f" It was made from other summaries: {parts}." if parts else ""
    return f'{summary.text}\n[keepline: a model wrote this.{made_from} Ref "{summary.ref}" lists the originals]'


def _body(payload: bytes) -> Summary:
    return checked(jsontext.loads_trusted(payload), Summary, "summary")


def _clipped(lineage: Lineage, ref: Ref) -> list[tuple[int, int]]:
    spans = [(max(first, ref.first), min(last, ref.last)) for first, last in lineage.spans]
    return [(first, last) for first, last in spans if first <= last]

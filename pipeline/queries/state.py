"""The lists in a `state` reply: a session's events without their content, and what a child session inherits."""

from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.queries.steps import link_of, sent_ref
from keepline.pipeline.session import etags
from keepline.pipeline.session.log import Lineage, SessionLog, part_ref, result_indexes
from keepline.pipeline.session.standing_rules import RuleBook, lasts_whole
from keepline.schemas import headers
from keepline.schemas.bodies import Inherited
from keepline.schemas.records import Item, Part
from keepline.schemas.refs import Ref, parse_ref
from keepline.schemas.requests import OUTLINE_PAGE_EVENTS, Logged


def outline(log: SessionLog, first: int, head: int) -> list[Logged]:
    last = min(head, first + OUTLINE_PAGE_EVENTS - 1)
    if first > last:
        return []
    edits = [edit for edit in log.edits() if edit.position >= first]
    rewinds = {edit.position: str(edit.last) for edit in edits if edit.kind == "rewind"}
    drops = {edit.position: f"{edit.first}-{edit.last}" for edit in edits if edit.kind == "drop"}
    return [
        Logged(
            ref=str(item.position),
            seq=item.seq,
            kind=item.reading.kind,
            id=item.headers.get(headers.ID),
            key=item.headers.get(headers.KEY),
            origin=item.headers.get(headers.ORIGIN),
            rewinds_to=rewinds.get(item.position),
            drops=drops.get(item.position),
            replaces=str(item.replaces) if item.replaces else None,
            rejected=bool(item.rejected),
            prompted=bool(item.reading.prompt) and not item.reading.prompt.startswith(etags.HOSTS_OWN),
            link=link_of(log, item) if item.reading.kind == "share" and not item.rejected else None,
            shares=sent_ref(item),
            names=_named_ref(item),
        )
        for item in log.items(first, last)
    ]


def _named_ref(item: Item) -> str | None:
    directive = item.reading.directive
    if item.rejected or not directive or item.reading.kind not in ("pin", "unpin", "retract"):
        return None
    return str(parse_ref(directive.ref, item.position - 1))


def inheritance(log: SessionLog, head: int) -> list[Inherited]:
    """As of `head`, in the parent's order: system text, instruction files, and a person's rules as sentences."""
    lineage, book = Lineage(log.edits(), head), RuleBook()
    log = lineage.shown(log)
    # Of two copies of one thing, the newer counts.
    whole: dict[object, tuple[Item, int]] = {}
    unpinned: set[tuple[int, int]] = set()
    for item in lineage.items(log):
        reading = item.reading
        if item.rejected:
            continue
        if reading.kind == "task":
            book.end_task()
        elif reading.directive and reading.kind in ("pin", "unpin"):
            named = _parts_at(log, parse_ref(reading.directive.ref, item.position - 1))
            unpinned = unpinned | named if reading.kind == "unpin" else unpinned - named
        elif reading.kind == "message" and reading.role != "assistant":
            numbers = {index: number for number, index in enumerate(result_indexes(item), 1)}
            for index, part in enumerate(reading.parts):
                if part.kind not in ("text", "result") or lineage.hides(item.position, numbers.get(index)):
                    continue
                if part.labels.origin == "human":
                    book.hear(item.position, _text(log, item, index), part.labels)
                if _is_inherited_whole(item, part):
                    slot = part.labels.slot and (part.labels.slot, index)
                    whole[slot or part.labels.identity or (reading.role, part.digest)] = (item, index)
    for position, _ in unpinned:
        book.forget(position)
    copies = {
        (item.reading.role != "system", item.position, index): _copy(log, item, index)
        for item, index in whole.values()
        if (item.position, index) not in unpinned
    }
    copied = {position for _, position, _ in copies}
    copies |= {(True, at, 0): _rules_of(at, said) for at, said in book.standing().items() if at not in copied}
    return [copies[place] for place in sorted(copies)]


def _parts_at(log: SessionLog, ref: Ref) -> set[tuple[int, int]]:
    item = log.item(ref.first)
    indexes = range(len(item.reading.parts)) if ref.result is None else [result_indexes(item)[ref.result - 1]]
    return {(ref.first, index) for index in indexes}


def _is_inherited_whole(item: Item, part: Part) -> bool:
    if part.labels.origin == "human":
        return lasts_whole(part.labels)
    return part.labels.half_life == "session" or (item.reading.role == "system" and part.labels.half_life == "snapshot")


def _text(log: SessionLog, item: Item, index: int) -> str:
    return part_text(message_of(item.reading, log.payload(item)).parts[index])


def _rules_of(position: int, sentences: list[str]) -> Inherited:
    message = {"role": "user", "content": "\n".join(sentences)}
    return Inherited(str(position), message, {headers.ORIGIN: "human", headers.HALF_LIFE: "session"})


def _copy(log: SessionLog, item: Item, index: int) -> Inherited:
    """A copy keeps its role and origin, so a file that a tool read gains no authority in the child session."""
    reading, part = item.reading, item.reading.parts[index]
    message = {"role": str(reading.role), "content": _text(log, item, index)}
    if part.kind == "result":
        message |= {"role": "tool", "tool_call_id": "inherited"}
    own: dict[str, str]
    if reading.role == "system":
        own = {headers.KEY: reading.key} if reading.key else {headers.ORIGIN: part.labels.origin}
    else:
        own = {headers.ORIGIN: part.labels.origin, headers.HALF_LIFE: "session"}
    return Inherited(part_ref(item, index), message, own)

"""The lists in a `state` reply that say what a session has done: its steps, and its shares."""

from itertools import islice

from keepline.pipeline.formats.bodies import checked, read_delivered
from keepline.pipeline.session import steps
from keepline.pipeline.session.ledger import existing_ref
from keepline.pipeline.session.log import SessionLog
from keepline.pipeline.session.tally import time_of
from keepline.schemas import jsontext
from keepline.schemas.activity import Link, Step
from keepline.schemas.bodies import OutgoingShare
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Item
from keepline.schemas.refs import parse_ref, parse_steps

_CALLS_LISTED = 8


def prompt_position(log: SessionLog, head: int, at: str) -> int:
    """The newest event in the prompt that `at` names. A step names the prompt that its turn answered."""
    if not (named := parse_steps(at)):
        return existing_ref(at, head, log).last
    if not (position := steps.span_of(log, head, named.last).prompt_at):
        raise KeeplineError("not_found", f"step {named.last} is the session's first event, so it has no prompt")
    return position


def list_steps(log: SessionLog, head: int, ref: str, limit: int) -> list[Step]:
    """From the step that `ref` names, or the newest that had begun by then."""
    if named := parse_steps(ref):
        first = steps.span_of(log, head, named.first).number
    else:
        first = max(steps.begun_by(log, existing_ref(ref, head, log).last), 1)
    return [_step(span) for span in islice(steps.spans(log, head, first), limit)]


def _step(span: steps.Span) -> Step:
    parts = [part for item in span.items for part in item.reading.parts]
    said = (part for item in span.items if item.reading.role == "assistant" for part in item.reading.parts)
    return Step(
        number=span.number,
        ref=str(span.items[0].position),
        last=str(span.items[-1].position),
        prompt_at=str(span.prompt_at),
        time_ms=time_of(span.items[0]),
        etag=span.turn.etag,
        asked=span.turn.asked,
        usage=span.turn.usage,
        text=next((part.preview for part in said if part.kind == "text" and part.preview), ""),
        calls=[part.labels.summary or part.name for part in parts if part.kind == "call"][:_CALLS_LISTED],
        failed_calls=sum(part.kind == "result" and part.labels.error for part in parts),
    )


def list_links(log: SessionLog, positions: list[int]) -> list[Link]:
    return [link_of(log, log.item(position)) for position in positions]


def link_of(log: SessionLog, share: Item) -> Link:
    if share.reading.parts:
        sender = read_delivered(log.payload(share)).sender
        return Link("received", str(share.position), sender.agent, sender.session)
    to = checked(jsontext.loads_trusted(log.payload(share)), OutgoingShare, "share").to
    return Link("sent", str(share.position), to.agent, to.session)


def sent_ref(item: Item) -> str | None:
    """The ref of what a share sends, however its sender wrote that. None for any other item."""
    directive = item.reading.directive
    if item.reading.kind != "share" or item.rejected or not (directive and directive.ref):
        return None
    return str(parse_ref(directive.ref, item.position - 1))

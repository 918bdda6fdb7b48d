"""Reads the events that act on a session instead of adding a message to it."""

from keepline.pipeline.formats.bodies import announcement, brief_parts, checked, delivered_part, read_brief
from keepline.pipeline.text.brief import one_line
from keepline.schemas import jsontext
from keepline.schemas.bodies import (
    DeliveredShare,
    Erased,
    Follow,
    Join,
    OutgoingShare,
    Receipt,
    Score,
    Summary,
    Target,
    TaskChange,
    Withdrawal,
)
from keepline.schemas.records import Directive, Part
from keepline.schemas.refs import parse_ref, parse_steps
from keepline.schemas.vocabulary import Kind

_TITLE_CHARS = 200


def read_directive(kind: Kind, body: bytes) -> tuple[Directive, tuple[Part, ...]]:
    """The directive, and the item that a delivered share or a brief carries."""
    value = jsontext.loads(body) if body.strip() else {}
    if kind == "task":
        return Directive(text=one_line(checked(value, TaskChange, kind).title, _TITLE_CHARS)), ()
    if kind == "erase":
        checked(value, Erased, kind)
        return Directive(), ()
    if kind == "withdraw":
        checked(value, Withdrawal, kind)
        return Directive(), ()
    if kind == "space":
        return Directive(text=one_line(checked(value, Join, kind).name, _TITLE_CHARS)), ()
    if kind == "brief":
        return Directive(), brief_parts(read_brief(body))
    if kind == "follow":
        follow = checked(value, Follow, kind)
        return Directive(
            text=one_line("" if follow.agent is None else f"{follow.agent}/{follow.session}", _TITLE_CHARS)
        ), ()
    if kind == "summary":
        summary = checked(value, Summary, kind)
        return Directive(_ref(summary.ref), summary.text), ()
    if kind == "score":
        score = checked(value, Score, kind)
        return Directive(_ref(score.ref), score=score.score), ()
    if kind == "share" and isinstance(value, dict) and "from" in value:
        delivered = checked(value, DeliveredShare, kind)
        part = delivered_part(delivered)
        return Directive(text=announcement(delivered, part.size.tokens)), (part,)
    if kind == "receipt":
        receipt = checked(value, Receipt, kind)
        cause = f"{receipt.error.code}: {one_line(receipt.error.message, 500)}" if receipt.error else ""
        return Directive(_ref(receipt.ref), cause), ()
    if kind == "share":
        outgoing = checked(value, OutgoingShare, kind)
        return Directive(_ref(outgoing.ref), outgoing.note), ()
    return Directive(_ref(checked(value, Target, kind).ref)), ()


def _ref(ref: str | int) -> str:
    if not parse_steps(str(ref)):
        parse_ref(str(ref), head=1)
    return str(ref)

"""Reads the events that act on a session instead of adding a message to it."""

from keepline.pipeline import tokens
from keepline.pipeline.classify.brief import one_line
from keepline.pipeline.classify.lists import checked
from keepline.schemas import jsontext
from keepline.schemas.bodies import Score, Summary, Target, TaskChange
from keepline.schemas.records import Directive
from keepline.schemas.refs import parse_ref
from keepline.schemas.shares import DeliveredShare, OutgoingShare
from keepline.schemas.vocabulary import Kind

_TITLE_CHARS = 200


def read_directive(kind: Kind, body: bytes) -> tuple[Directive, int]:
    """The directive, and the tokens of any text that the event carries for `expand`."""
    value = jsontext.loads(body) if body.strip() else {}
    if kind == "task":
        return Directive(text=one_line(checked(value, TaskChange, kind).title, _TITLE_CHARS)), 0
    if kind == "summary":
        summary = checked(value, Summary, kind)
        return Directive(_ref(summary.ref), summary.text), 0
    if kind == "score":
        score = checked(value, Score, kind)
        return Directive(_ref(score.ref), score=score.score), 0
    if kind == "share" and isinstance(value, dict) and "from" in value:
        delivered = checked(value, DeliveredShare, kind)
        return Directive(text=_announcement(delivered)), tokens.count(delivered.text)
    if kind == "share":
        outgoing = checked(value, OutgoingShare, kind)
        return Directive(_ref(outgoing.ref), outgoing.note), 0
    return Directive(_ref(checked(value, Target, kind).ref)), 0


def _ref(ref: str | int) -> str:
    parse_ref(str(ref), head=1)
    return str(ref)


def _announcement(share: DeliveredShare) -> str:
    sender = f"{one_line(share.sender.agent, 64)}/{one_line(share.sender.session, 64)}"
    note = f" ({one_line(share.note, 200)})" if share.note.strip() else ""
    return f"shared by {sender}{note}: {one_line(share.text, 100)}"

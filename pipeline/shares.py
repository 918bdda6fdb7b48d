"""Turns a share in its sender's log into the two events that a courier writes: the delivery and the receipt."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from keepline.pipeline.formats.bodies import checked, read_delivered
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.neutral import Media, NeutralPart, Result, Thinking
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.session.item_text import item_text
from keepline.pipeline.session.log import Lineage, SessionLog, result_indexes
from keepline.pipeline.session.quoting import Quoting
from keepline.pipeline.spaces.members import is_among
from keepline.schemas import bodies, headers, jsontext, pieces
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.records import Item
from keepline.schemas.refs import Ref, parse_ref
from keepline.schemas.subjects import Scope, unescape

Teams = Mapping[str, Sequence[str]]


class Event(NamedTuple):
    scope: Scope
    body: bytes
    headers: dict[str, str]


class ShareOrder(NamedTuple):
    """A share that may be delivered."""

    sender: Scope
    receiver: Scope
    position: int
    ref: Ref
    note: str


def in_one_team(teams: Teams, *agents: str) -> bool:
    return any(all(is_among(agent, members) for agent in agents) for members in teams.values())


def check_one_team(teams: Teams, agent: str, other: str) -> None:
    if not in_one_team(teams, agent, other):
        raise KeeplineError(
            "forbidden", f"no team in the operator's settings holds both {quoted(agent)} and {quoted(other)}"
        )


def read_order(log: SessionLog, sender: Scope, position: int, teams: Teams) -> ShareOrder:
    """Raises an error that says why, if the share may not be delivered.

    The sender is known from the subject and never from the body, so that one agent cannot pose as another.
    """
    item = log.item(position)
    assert item.reading.directive
    share = checked(jsontext.loads_trusted(log.payload(item)), bodies.OutgoingShare, "share")
    agent, receiver = unescape(sender.agent), Scope.named(share.to.agent, share.to.session)
    check_one_team(teams, agent, share.to.agent)
    if receiver == sender:
        raise bad_request("a session cannot share with itself")
    ref, lineage = parse_ref(item.reading.directive.ref, position - 1), Lineage(log.edits(), position)
    is_hidden = lineage.hides(ref.first, ref.result) if ref.result else lineage.hides_any_of(ref.first)
    if is_hidden or Quoting(log, lineage).any_shows_hidden(lineage.shown(log).item(ref.first), ref.result):
        raise bad_request(f"ref {ref} holds something that was retracted or dropped")
    return ShareOrder(sender, receiver, position, ref, share.note)


def delivery(log: SessionLog, order: ShareOrder) -> Event:
    """Every courier makes the same id and bytes, so the receiver's session stores a repeated delivery only once."""
    item = Lineage(log.edits(), order.position).shown(log).item(order.ref.first)
    text, media = _content(item, log.payload(item), order.ref.result)
    sender = bodies.Sender(unescape(order.sender.agent), unescape(order.sender.session), str(order.ref))
    body = jsontext.dumps(bodies.DeliveredShare(sender, text, order.note, media))
    pieces.check_event_size(len(body))
    identity = hashlib.sha256(
        jsontext.dumps([*order.sender, order.position, str(order.ref), order.note, item.sha256.hex()])
    )
    return Event(
        order.receiver, body, {headers.KIND: "share", headers.ID: bodies.DELIVERY_ID + identity.hexdigest()[:32]}
    )


def receipt(sender: Scope, position: int, failure: KeeplineError | None) -> Event:
    error = bodies.Undelivered(failure.code, failure.message[:2000]) if failure else None
    body = jsontext.dumps(bodies.Receipt(str(position), error))
    name = f"{bodies.RECEIPT_ID}{position}:{hashlib.sha256(body).hexdigest()[:8]}"
    return Event(sender, body, {headers.KIND: "receipt", headers.ID: name})


def _content(item: Item, payload: bytes, result: int | None) -> tuple[str, list[bodies.Attachment]]:
    reading = item.reading
    if reading.kind == "share" and reading.parts:
        passed_on = read_delivered(payload)
        return passed_on.text, passed_on.media
    if reading.kind != "message" or reading.rejected:
        return item_text(item, payload), []
    parts: Sequence[NeutralPart] = message_of(reading, payload).parts
    if result is not None:
        parts = [parts[result_indexes(item)[result - 1]]]
    texts, media = [], []
    for part in parts:
        attached = part.media if isinstance(part, Result) else ()
        for one in list[NeutralPart]([part, *attached]):
            if isinstance(one, Media) and (one.base64 or one.url):
                media.append(bodies.Attachment(one.kind, one.media_type, one.base64, one.url))
            elif not (isinstance(one, Thinking) and one.is_reasoning):
                texts.append(part_text(one))
    return "\n".join(text for text in texts if text), media

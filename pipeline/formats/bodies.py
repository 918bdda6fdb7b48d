"""Reads the event bodies that are not messages: lists of skills and facts, delivered shares and briefs."""

from typing import Any, TypeVar

import msgspec

from keepline.pipeline.formats.measure import measure
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.neutral import Media, Message, Result
from keepline.pipeline.text.brief import digest, one_line
from keepline.schemas import jsontext
from keepline.schemas.bodies import DeliveredShare, Fact, Skill
from keepline.schemas.errors import bad_request
from keepline.schemas.limits import MAX_LIST_ENTRIES
from keepline.schemas.records import Labels, Part
from keepline.schemas.spaces import Brief

T = TypeVar("T")


def read_skills(body: bytes) -> list[Skill]:
    return checked(_entries(body, "skills"), list[Skill], "skills")


def read_facts(body: bytes) -> list[Fact]:
    entries = [{"text": entry} if isinstance(entry, str) else entry for entry in _entries(body, "memory")]
    return checked(entries, list[Fact], "memory")


def checked(value: object, shape: type[T], kind: str) -> T:
    """`value` as the body of a `kind` event, with U+FFFD for each lone surrogate."""
    try:
        return msgspec.convert(jsontext.loads_trusted(jsontext.dumps_well_formed(value)), shape)
    except msgspec.ValidationError as error:
        raise bad_request(f"the body of a {kind} event is wrong: {error}") from None


def _entries(body: bytes, kind: str) -> list[Any]:
    value = jsontext.loads(body)
    entries = value.get(kind) if isinstance(value, dict) else value
    if not isinstance(entries, list):
        raise bad_request(f'the body of a {kind} event must be a list, or {{"{kind}": [...]}}')
    if len(entries) > MAX_LIST_ENTRIES:
        raise bad_request(f"the {kind} list has {len(entries)} entries; the limit is {MAX_LIST_ENTRIES}")
    return entries


def read_delivered(body: bytes) -> DeliveredShare:
    return checked(jsontext.loads_trusted(body), DeliveredShare, "share")


def read_brief(body: bytes) -> Brief:
    return checked(jsontext.loads(body), Brief, "brief")


def brief_message(brief: Brief) -> Message:
    return Message("tool", (Result("", brief.text, ()),))


def brief_parts(brief: Brief) -> tuple[Part, ...]:
    """It has no preview, since a listing would go on showing that after the brief was replaced."""
    (size,), _ = measure(brief_message(brief))
    return (Part("result", size, Labels("tool"), digest=digest(brief.text)),) if brief.text else ()


def delivered_message(share: DeliveredShare) -> Message:
    media = tuple(Media(one.kind, one.media_type, one.base64, one.url) for one in share.media)
    return Message("tool", (Result("", share.text, media),))


def delivered_part(share: DeliveredShare) -> Part:
    """The share as one result. With it, a `pin` can bring the whole share into a prompt, media included."""
    (size,), _ = measure(delivered_message(share))
    labels = Labels("tool")
    content = digest(share.text, *(one.base64 or one.url for one in share.media))
    return Part("result", size, labels, one_line(share.text, 100), digest=content)


def delivered_text(body: bytes) -> str:
    """The text that `expand` returns for a delivered share."""
    share = read_delivered(body)
    media = [part_text(Media(one.kind, one.media_type, one.base64, one.url)) for one in share.media]
    return "\n".join(text for text in (share.text, *media) if text)


def announcement(share: DeliveredShare, tokens: int) -> str:
    sender = f"{one_line(share.sender.agent, 64)}/{one_line(share.sender.session, 64)}"
    size = ", ".join([f"{tokens} tokens", *(one.kind for one in share.media[:3])])
    told = f"note: {one_line(share.note, 200)}" if share.note.strip() else f"it starts: {one_line(share.text, 100)}"
    return f"shared by {sender}, {size}; {told}"

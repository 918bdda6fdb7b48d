"""A delivered share, in its receiver's session. It is a tool's output, whoever wrote it and whatever it says."""

from keepline.pipeline.classify.brief import digest, one_line
from keepline.pipeline.classify.lists import checked
from keepline.pipeline.formats.neutral import Media, Message, Result
from keepline.pipeline.formats.read import part_text
from keepline.pipeline.measure import measure
from keepline.schemas import jsontext
from keepline.schemas.records import Labels, Part
from keepline.schemas.shares import DeliveredShare


def read_delivered(body: bytes) -> DeliveredShare:
    return checked(jsontext.loads_trusted(body), DeliveredShare, "share")


def delivered_message(share: DeliveredShare) -> Message:
    media = tuple(Media(one.kind, one.media_type, one.base64, one.url) for one in share.media)
    return Message("tool", (Result("", share.text, media),))


def delivered_part(share: DeliveredShare) -> Part:
    """What lets a `pin` bring the whole item into a prompt, media included."""
    (size,), _ = measure(delivered_message(share))
    labels = Labels("tool")
    content = digest(share.text, *(one.base64 or one.url for one in share.media))
    return Part("result", size, labels, one_line(share.text, 100), digest=content)


def delivered_text(body: bytes) -> str:
    """What `expand` reads."""
    share = read_delivered(body)
    media = [part_text(Media(one.kind, one.media_type, one.base64, one.url)) for one in share.media]
    return "\n".join(text for text in (share.text, *media) if text)


def announcement(share: DeliveredShare, tokens: int) -> str:
    sender = f"{one_line(share.sender.agent, 64)}/{one_line(share.sender.session, 64)}"
    size = ", ".join([f"{tokens} tokens", *(one.kind for one in share.media[:3])])
    told = f"note: {one_line(share.note, 200)}" if share.note.strip() else f"it starts: {one_line(share.text, 100)}"
    return f"shared by {sender}, {size}; {told}"

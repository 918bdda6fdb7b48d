"""The bodies of a share: as its sender publishes it, as it is delivered, and the courier's receipt."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from keepline.schemas.errors import ErrorCode
from keepline.schemas.limits import MAX_NAME_BYTES

MAX_UNSETTLED_SHARES = 1000
# The start of the Keepline-Id of what a courier writes.
DELIVERY_ID = "delivery:"
RECEIPT_ID = "receipt:"

Name = Annotated[str, Meta(max_length=MAX_NAME_BYTES)]
Note = Annotated[str, Meta(max_length=8000)]


class Recipient(msgspec.Struct, frozen=True):
    """Names as people write them, not escaped as in a subject."""

    agent: Name
    session: Name


class Sender(msgspec.Struct, frozen=True):
    """`ref` is the item's place in the sender's session. It gives no access to that session."""

    agent: Name
    session: Name
    ref: str | int


class OutgoingShare(msgspec.Struct, frozen=True, omit_defaults=True):
    """In the sender's session: give the item at `ref` to another session."""

    ref: str | int
    to: Recipient
    note: Note = ""


class Attachment(msgspec.Struct, frozen=True, omit_defaults=True):
    """An image, a document or a sound, as data or as a URL."""

    kind: Literal["image", "document", "audio"]
    media_type: str = ""
    base64: str = ""
    url: str = ""


class DeliveredShare(msgspec.Struct, frozen=True, omit_defaults=True):
    """In the recipient's session: a copy of the item."""

    sender: Sender = msgspec.field(name="from")
    text: str
    note: Note = ""
    media: list[Attachment] = []


class Undelivered(msgspec.Struct, frozen=True):
    """Why a share was refused, or failed for good."""

    code: ErrorCode
    message: Annotated[str, Meta(max_length=2000)]


class Receipt(msgspec.Struct, frozen=True, omit_defaults=True):
    """In the sender's session: what became of the share at `ref`. Without `error`, it was delivered."""

    ref: str | int
    error: Undelivered | None = None


class Inherited(msgspec.Struct, frozen=True):
    """An instruction or a constraint of a session, with the headers under which a child session stores it."""

    ref: str
    message: dict[str, str]
    headers: dict[str, str]

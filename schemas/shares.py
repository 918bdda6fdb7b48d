"""The two bodies of a `share` event: as the sender publishes it, and as it is delivered."""

from typing import Annotated

import msgspec
from msgspec import Meta

Name = Annotated[str, Meta(min_length=1)]
Note = Annotated[str, Meta(max_length=8000)]


class Recipient(msgspec.Struct, frozen=True):
    agent: Name
    session: Name


class Sender(msgspec.Struct, frozen=True):
    agent: Name
    session: Name
    ref: str | int


class OutgoingShare(msgspec.Struct, frozen=True, omit_defaults=True):
    """In the sender's session: give the item at `ref` to another session."""

    ref: str | int
    to: Recipient
    note: Note = ""


class DeliveredShare(msgspec.Struct, frozen=True, omit_defaults=True):
    """In the recipient's session: a copy of the item's text."""

    sender: Sender = msgspec.field(name="from")
    text: str
    note: Note = ""

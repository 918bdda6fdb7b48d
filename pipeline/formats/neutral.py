"""A message as neutral parts. Every provider format is read into these and written from them."""

from typing import Any, Literal

import msgspec

from keepline.schemas.records import Role
from keepline.schemas.vocabulary import Format

Json = dict[str, Any]


class Text(msgspec.Struct, frozen=True):
    text: str
    # The block this was read from. A writer of the same format starts from it, so unknown fields survive.
    native: Json | None = None
    # The view changed the part, so the writer takes its content from the fields here and not from `native`.
    edited: bool = False


class Media(msgspec.Struct, frozen=True):
    kind: Literal["image", "document", "audio"]
    media_type: str = ""
    base64: str = ""
    url: str = ""
    native: Json | None = None


class Call(msgspec.Struct, frozen=True):
    id: str
    name: str
    # As the model wrote them; usually, but not always, a JSON object.
    arguments: str
    native: Json | None = None


class Result(msgspec.Struct, frozen=True):
    call_id: str
    text: str
    media: tuple[Media, ...] = ()
    is_error: bool = False
    native: Json | None = None
    edited: bool = False
    # Names of the deferred tools that this result loads, for providers that load them in the conversation.
    loads: tuple[str, ...] = ()


class Thinking(msgspec.Struct, frozen=True):
    text: str
    native: Json | None = None


NeutralPart = Text | Media | Call | Result | Thinking


class Message(msgspec.Struct, frozen=True):
    role: Role
    parts: tuple[NeutralPart, ...]
    # None for a message that keepline made.
    format: Format | None = None
    native: Json | None = None
    # False once the view has dropped, replaced or renamed any part.
    intact: bool = True


class Tool(msgspec.Struct, frozen=True):
    name: str
    description: str
    parameters: Json
    # The form it was published in; "mcp" is no provider's, so it is always converted.
    form: Format | Literal["mcp"] = "mcp"
    native: Json | None = None
    annotations: Json = {}
    server: str = ""
    pinned: bool = False

"""A message as neutral parts. Every provider format is read into these and written from them."""

from typing import Any, Literal

import msgspec

from keepline.schemas.records import Role
from keepline.schemas.vocabulary import Format

Json = dict[str, Any]


class Tool(msgspec.Struct, frozen=True):
    name: str
    description: str
    parameters: Json
    # The form that it was published in. No provider accepts the "mcp" form, so such a tool is always converted.
    form: Format | Literal["mcp"] = "mcp"
    native: Json | None = None
    annotations: Json = {}
    server: str = ""
    pinned: bool = False
    # Defined or run by its provider, so no other format can declare it.
    hosted: bool = False
    # The Responses namespace that it was published in, without its tools.
    namespace: Json | None = None


class Text(msgspec.Struct, frozen=True):
    text: str
    # The block this was read from. A writer of the same format starts from it, so unknown fields survive.
    native: Json | None = None
    # keepline changed the part, so the writer takes its content from the fields here and not from `native`.
    edited: bool = False


class Media(msgspec.Struct, frozen=True):
    kind: Literal["image", "document", "audio"]
    media_type: str = ""
    base64: str = ""
    url: str = ""
    native: Json | None = None
    # An image's `detail` setting, kept here for when `native` has been dropped.
    detail: str = ""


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
    # Their definitions. Required with `loads` for openai-responses, which sends a tool's schema where it is loaded.
    definitions: tuple[Tool, ...] = ()
    # The call stays open, and more results for it may come in later turns.
    running: bool = False


class Thinking(msgspec.Struct, frozen=True):
    """Reasoning, or any other block that can only be sent unchanged and in the format that it came in."""

    text: str
    native: Json | None = None
    # False for server-side tool blocks and for types that keepline does not know.
    is_reasoning: bool = True


NeutralPart = Text | Media | Call | Result | Thinking


class Message(msgspec.Struct, frozen=True):
    role: Role
    parts: tuple[NeutralPart, ...]
    # None for a message that keepline made.
    format: Format | None = None
    native: Json | None = None
    # The speaker's name, where several people or agents share a role.
    speaker: str = ""
    # True for a user message that holds another agent's report, and so is not a person's request.
    from_agent: bool = False

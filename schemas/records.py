"""Tags and items: what TAGS and the store hold.

They are stored as MessagePack arrays, so a field may only ever be added at the end of its struct, with a default.
No string in them holds a lone surrogate.
"""

import builtins
from typing import Literal

import msgspec

from keepline.schemas.vocabulary import Format, HalfLife, Idempotency, Kind, Origin

TAG_VERSION = 1
TAG_HEADER = "Keepline-Tag"
# An operator's message in EVENTS that removes a session from every store.
TOMBSTONE_VERSION = 1
TOMBSTONE_HEADER = "Keepline-Forget"

# Not plain `bytes`: from Python 3.14, that word means the field in a class that has a field called `bytes`.
Sha256 = bytes
Role = Literal["system", "user", "assistant", "tool"]
PartKind = Literal["text", "call", "result", "thinking", "media"]
# What a part is about, where eviction treats that apart. `request` is anything else that a person wrote.
Topic = Literal["", "system", "instructions", "constraint", "request", "skill", "plan", "recall"]


class Labels(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A part's labels. A call's labels describe the result that it will get."""

    origin: Origin
    half_life: HalfLife = "step"
    idempotency: Idempotency | None = None
    reasons: tuple[str, ...] = ()
    topic: Topic = ""
    error: bool = False
    # A newer snapshot with the same slot replaces this one.
    slot: str = ""
    # The rest is set on calls, and on results once joined. `tool` is the name inside any wrapper.
    tool: str = ""
    summary: str = ""
    # Equal for two calls that ask the same thing. Empty on a result that must supersede nothing.
    identity: str = ""
    # Normalised paths. In `writes`, "*" means that any file may have changed.
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    # The result is the text of the files in `reads`, as opposed to a search or a listing of them.
    shows_file: bool = False


class MediaSize(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What pricing needs to know of an image, a document or a sound. Zero means unknown."""

    kind: Literal["image", "document", "audio"]
    width: int = 0
    height: int = 0
    pages: int = 0
    bytes: int = 0
    detail: str = ""
    text_tokens: int = 0


class Size(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A part's weight in o200k tokens."""

    # Text, a result's text, a call's name and arguments, or what thinking is taken to cost.
    tokens: int
    # The call id.
    framing: int = 0
    # Fields of the part that only its own format carries.
    native: int = 0
    media: tuple[MediaSize, ...] = ()


class Part(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What is known of one part of a message without reading its payload."""

    kind: PartKind
    size: Size
    own: Labels
    preview: str = ""
    # Paths, identifiers, ids and URLs, without repeats, separated by spaces.
    strings: str = ""
    # Equal for equal content.
    digest: int = 0
    # The provider's id, on calls and results; hashed if it is very long.
    call_id: str = ""
    # A call's name as the model wrote it.
    name: str = ""
    # Set by the externalizer: `own`, with what the call and the tool's annotations add.
    joined: Labels | None = None
    # Set by the externalizer on a result: the position at which its call is shown; 0 if it has none.
    call_at: int = 0

    @property
    def labels(self) -> Labels:
        return self.joined or self.own


class Directive(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """The small fields of an event that is not a message or a list."""

    ref: str = ""
    text: str = ""
    score: float = 0.0


class Reading(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """All that the classifier makes of one event."""

    kind: Kind = "message"
    format: Format = "openai-chat"
    role: Role | None = None
    parts: tuple[Part, ...] = ()
    # Tokens in fields of the message that only its own format carries.
    native_tokens: int = 0
    key: str = ""
    prompt: str = ""
    input_tokens: int = 0
    directive: Directive | None = None
    # The size of an event that has no parts.
    list_tokens: int = 0
    # Why the event cannot be used. It is kept all the same.
    rejected: str = ""
    # Its last part holds what keepline could not read. See `pipeline/formats/unknown.py`.
    has_unknown: bool = False


class Tag(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    seq: int
    sha256: Sha256
    # 0 from a classifier; higher from `replay --relabel`. The first tag of the highest generation wins.
    generation: int
    rules: str
    reading: Reading


class Item(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One event of a session, tagged and joined."""

    position: int
    seq: int
    sha256: Sha256
    bytes: int
    reading: Reading
    headers: dict[str, str] = {}
    payload_id: int = 0
    generation: int = 0
    # Why the session refuses an event that is sound by itself: a reused id, a ref that does not exist.
    refused: str = ""
    # When the stream stored it, in Unix milliseconds, and how many steps have begun up to and with it.
    time_ms: int = 0
    step: int | None = None
    # On some items, the calls that were waiting just after it. See `session/rewind.py`.
    snapshot: builtins.bytes = b""
    # The position of the earlier message in whose place this one is shown.
    replaces: int = 0
    # On an assistant's message, the position at which its turn began; 0 on any other event. It is None until the item
    # is admitted, and in a store that has yet to be upgraded.
    turn: int | None = None

    @property
    def rejected(self) -> str:
        return self.refused or self.reading.rejected

    @property
    def tokens(self) -> int:
        return self.reading.list_tokens + sum(part.size.tokens for part in self.reading.parts)

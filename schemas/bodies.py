"""Bodies of the events that are not provider messages: directives, lists, shares and their receipts."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from keepline.schemas.errors import ErrorCode
from keepline.schemas.limits import MAX_NAME_BYTES, MIN_ERASED_BYTES

MAX_SUMMARY_CHARS = 8000


class Target(msgspec.Struct, frozen=True):
    """The body of `pin`, `unpin`, `retract`, `drop` and `rewind`."""

    ref: str | int


class Parent(msgspec.Struct, frozen=True):
    """The session that started this one, and its newest ref at the time."""

    agent: str
    session: str
    ref: str


class TaskChange(msgspec.Struct, frozen=True):
    """The body of `task`: the task so far has ended. The next request starts another."""

    title: str = ""
    parent: Parent | None = None


class Summary(msgspec.Struct, frozen=True, omit_defaults=True):
    """The body of `summary`: advice on how the work log should describe a range."""

    ref: str | int
    text: Annotated[str, Meta(min_length=1, max_length=MAX_SUMMARY_CHARS)]
    # The session's newest ref when the range was read. A later `retract` or `rewind` of the range voids the summary.
    at: Annotated[int, Meta(ge=0)] = 0
    # For a summary of summaries: the range of each, and its ref.
    sources: Annotated[dict[str, str], Meta(max_length=256)] = {}


class Score(msgspec.Struct, frozen=True):
    """The body of `score`: among equals, the item with the lower score is evicted first."""

    ref: str | int
    score: Annotated[float, Meta(ge=-1e300, le=1e300)]


class Spelling(msgspec.Struct, frozen=True):
    """One way to write an erased value, such as with JSON's escapes."""

    length: Annotated[int, Meta(ge=MIN_ERASED_BYTES // 2, le=1 << 20)]
    sample: Annotated[str, Meta(pattern="^[0-3]{3,8}$")]
    digest: Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]


class Erased(msgspec.Struct, frozen=True):
    """The body of `erase`, which `keepline erase` writes: how to recognise a value that no later event may hold."""

    salt: Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]
    spellings: Annotated[list[Spelling], Meta(max_length=64)]


class Withdrawal(msgspec.Struct, frozen=True, omit_defaults=True):
    """The body of `withdraw`, which `keepline forget` writes as it empties these copies. Alone it changes nothing."""

    refs: list[int] = []
    # When the session was last active. A withdrawal is no activity, or it would keep a session from expiring.
    quiet_since_ms: int = 0


class Skill(msgspec.Struct, frozen=True):
    """An entry of a `skills` event. `body` is what loading the skill returns."""

    name: Annotated[str, Meta(min_length=1, max_length=256)]
    description: str = ""
    body: str = ""
    pinned: bool = False


class Fact(msgspec.Struct, frozen=True):
    """An entry of a `memory` event."""

    text: Annotated[str, Meta(min_length=1)]
    id: str = ""
    always: bool = False


MAX_UNSETTLED_SHARES = 1000
# The start of the Keepline-Id of what a courier writes.
DELIVERY_ID = "delivery:"
RECEIPT_ID = "receipt:"
# The same for what a child session starts with, and for the rules that reach a follower.
CHILD_ID = "child/"
RULE_ID = "rule:"
# The Keepline-Id of the event with which the gateway begins a subagent's session.
SUBAGENT_ID = "gateway:parent"
MAX_FOLLOW_DEPTH = 8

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


class Follow(msgspec.Struct, frozen=True, omit_defaults=True):
    """The body of `follow`: take the rules that this session hears after `ref`. Without `agent`, follow nobody."""

    agent: Name | None = None
    session: Name = ""
    ref: Annotated[str, Meta(pattern="^[0-9]{1,15}$")] = "0"


SpaceName = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_BYTES)]


class Join(msgspec.Struct, frozen=True, omit_defaults=True):
    """The body of `space`: from now on, this session and the others of that space may recall each other."""

    name: SpaceName
    # A model wrote its user messages, so no brief quotes them as a person's. A session with a parent need not say so.
    is_subagent: bool = False


class TeamRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """A person's sentences at `ref` that state a rule or bear on one."""

    ref: str
    text: str
    # Stands for the session in which they were said.
    source: str
    received: bool = False
    # For one that was received: stands for the parent that passed it on, and for when that began.
    giver: str = ""


class Inherited(msgspec.Struct, frozen=True):
    """An instruction or a constraint of a session, with the headers under which a child session stores it."""

    ref: str
    message: dict[str, str]
    headers: dict[str, str]

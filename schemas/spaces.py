"""What assemblers ask each other about a space, whose sessions may be on any shard. These shapes are private."""

import hashlib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from keepline.schemas.bodies import Erased
from keepline.schemas.limits import MAX_QUERY_CHARS
from keepline.schemas.requests import Hit, Page, Request
from keepline.schemas.subjects import Scope

# No shard is mapped for this verb, and no agent's account may use it.
SPACE_VERB = "space"
# For each shard.
MAX_SPACE_SESSIONS, MAX_SPACE_EVENTS = 20_000, 1_000_000
STILL_READING = "its sessions are still being read; try again shortly"


def scope_of(agent: str, space: str) -> Scope:
    """What requests about a space go under. No session's name is escaped to this."""
    return Scope(agent, f"%space{hashlib.sha256(space.encode()).hexdigest()[:16]}")


class SpaceRequest(Request, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    """To one shard. The agent is the one in the subject."""

    space: str
    # The agents that share the space with this one. The assembler that answers fills it from its own settings.
    sharers: tuple[str, ...] = ()


class WordCounts(msgspec.Struct, frozen=True):
    """What a ranking needs to know of some passages: their number, their length, and how many have each clue."""

    passages: int = 0
    chars: int = 0
    holders: tuple[int, ...] = ()


class CountWords(SpaceRequest, frozen=True, kw_only=True, omit_defaults=True):
    query: Annotated[str, Meta(max_length=MAX_QUERY_CHARS)]
    # The handle of the session that asks, which is searched as itself and not as one of the others.
    own: str = ""
    at: str | int | None = None
    all_branches: bool = False


class FindHits(CountWords, frozen=True, kw_only=True, omit_defaults=True):
    limit: int = 10
    # Of all shards. Without it, a shard with few passages would take its rarest word for a common one.
    counts: WordCounts | None = None


class RankedHit(msgspec.Struct, frozen=True):
    hit: Hit
    has_phrase: bool
    score: float
    # The files whose text it shows.
    files: tuple[str, ...] = ()


class FoundHits(msgspec.Struct, frozen=True):
    hits: list[RankedHit]
    # How many sessions the space has on the shard.
    sessions: int
    # Whether the session that asks was searched, and the cursor of its older events.
    has_own: bool = False
    next: str | None = None


class FindWrites(SpaceRequest, frozen=True, kw_only=True, omit_defaults=True):
    paths: list[str]


class Write(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A session's latest write of a file."""

    path: str
    time_ms: int
    handle: str
    position: int


class ReadOther(SpaceRequest, frozen=True, kw_only=True, omit_defaults=True):
    handle: str
    ref: str
    cursor: str | None = None
    max_tokens: int


class OtherPage(msgspec.Struct, frozen=True):
    # None from a shard that does not have the session.
    page: Page | None = None


class Source(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An event that a brief quotes: its session's handle, where it was published, and the start of its hash."""

    handle: str
    position: int
    sha: str


class Sentence(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One of a person's, with what its wording shows. `session/statements.py` explains the last five."""

    text: str
    source: Source
    ref: int
    time_ms: int
    # How many of a person's messages its session had before this one.
    message: int
    # A report is a fact until the agent works on its message. It then belongs to that job, and has no kind.
    kind: Literal["rule", "vital", "fact", "report", ""]
    # It ends a rule in any words, withdraws what was just said, or has a word that may grant what a rule forbade.
    lifts: bool
    takes_back: bool
    permits: bool
    changes: bool
    is_bare_change: bool
    subjects: tuple[str, ...]
    values: tuple[tuple[str, str], ...]
    words: tuple[str, ...]


class Quotation(msgspec.Struct, frozen=True, array_like=True, gc=False):
    text: str
    source: Source
    ref: int


class PastRequest(msgspec.Struct, frozen=True, array_like=True):
    request: Quotation
    # The text of the model's last turn on it, unless that turn has a call.
    answer: tuple[Quotation, ...] = ()
    # A few words, which may be a new request or may only say to go on with the one before.
    is_short: bool = False
    # The person wrote nothing between the request before it in the list and this one.
    is_next: bool = False


class PastSession(msgspec.Struct, frozen=True, array_like=True):
    handle: str
    active_ms: int
    head: int
    # Its first request, its latest if it had more, and a short one after that.
    requests: tuple[PastRequest, ...]


class GatherPast(SpaceRequest, frozen=True, kw_only=True, omit_defaults=True):
    own: str


class Past(msgspec.Struct, frozen=True):
    """What one shard has for a brief."""

    sentences: list[Sentence] = []
    # Sentences up to this time were left out, because there are too many.
    horizon_ms: int = 0
    sessions: list[PastSession] = []


class CheckSources(SpaceRequest, frozen=True, kw_only=True, omit_defaults=True):
    sources: list[Source]


class Checked(msgspec.Struct, frozen=True):
    """The indexes of the sources that this shard has as they were quoted, and of those that are also still shown."""

    stored: list[int] = []
    shown: list[int] = []


class WithdrawBriefs(SpaceRequest, frozen=True, kw_only=True, omit_defaults=True):
    """Take back every brief that has quoted the session with this handle."""

    handle: str
    # The last session of the reply before. Each is asked once, since its next prompt may quote the session again.
    last: tuple[str, str] | None = None


class Withdrawn(msgspec.Struct, frozen=True):
    # The subject tokens of some of the sessions that had such a brief. None is left once the list is empty.
    sessions: list[tuple[str, str]] = []


# How a session stands to another: it is in its space, has recalled from it, is its child or follower, or is only
# another of the agent's conversations that name no session, and so may be a fork of it.
Tie = Literal["space", "recall", "kin", "stranger"]


class FindHolders(SpaceRequest, frozen=True, kw_only=True, omit_defaults=True):
    """The sessions that have recalled from this one or, with a `value`, those near it that hold that value."""

    # As a subject token.
    session: str
    value: Erased | None = None
    # Both look through all sessions, and not just those of the space.
    with_kin: bool = False
    with_strangers: bool = False
    # A session's key, and how far it has been read.
    cursor: tuple[Annotated[str, Meta(pattern="^([0-9a-f]{2}){0,64}$")], int] = ("", 0)


class Holder(msgspec.Struct, frozen=True, array_like=True):
    # As subject tokens.
    agent: str
    session: str
    tie: Tie


class Holders(msgspec.Struct, frozen=True):
    found: list[Holder]
    next: tuple[str, int] | None = None


class IndexSpace(SpaceRequest, frozen=True, kw_only=True, omit_defaults=True):
    """Bring the index up to date, before any search waits for it."""


AnySpaceRequest = (
    CountWords
    | FindHits
    | FindWrites
    | ReadOther
    | GatherPast
    | CheckSources
    | WithdrawBriefs
    | FindHolders
    | IndexSpace
)


class Brief(msgspec.Struct, frozen=True, omit_defaults=True):
    """The body of `brief`. It takes the place of the session's last one."""

    text: str = ""
    sources: Annotated[list[Source], Meta(max_length=256)] = []
    # What earlier briefs quoted was forgotten or erased, so the session is written anew without their text.
    erases: bool = False
    # It only withdraws the last brief. The next prompt gets a new one.
    is_due: bool = False
    # When the session was last active. A withdrawal is no activity, or it would keep a session from expiring.
    quiet_since_ms: int = 0

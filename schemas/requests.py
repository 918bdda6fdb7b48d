"""Requests, replies and pointers of the public verbs. A reader ignores fields that it does not know."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from keepline.schemas import jsontext
from keepline.schemas.activity import Activity, Link, Step
from keepline.schemas.bodies import MAX_FOLLOW_DEPTH, Erased, Follow, Inherited, SpaceName, TeamRule
from keepline.schemas.errors import ErrorCode, KeeplineError, bad_request
from keepline.schemas.limits import (
    DEFAULT_PAGE_TOKENS,
    MAX_BUDGET,
    MAX_PAGE_TOKENS,
    MAX_QUERY_CHARS,
    MAX_REQUEST_BYTES,
    MAX_SEARCH_HITS,
)
from keepline.schemas.vocabulary import Format, HalfLife, Idempotency

OUTLINE_PAGE_EVENTS = 2000
MAX_STEPS_LISTED = 1000


class Logged(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One event, without its content. `id`, `key` and `origin` are the publisher's headers."""

    ref: str
    seq: int
    kind: str
    id: str | None = None
    key: str | None = None
    origin: str | None = None
    rewinds_to: str | None = None
    drops: str | None = None
    replaces: str | None = None
    rejected: bool = False
    # It is a turn that answered a prompt of keepline's.
    prompted: bool = False
    # For a share: the session at its other end and, if this session sent it, the ref of what it sent.
    link: Link | None = None
    shares: str | None = None
    # For a pin, an unpin or a retract: the ref that it names.
    names: str | None = None


Shape = TypeVar("Shape")

MAX_LOAD_NAMES = 32


class Request(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    # The sequence in the caller's last ack: the reply reflects at least that much of the session.
    after: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None


class AssembleRequest(Request, frozen=True, kw_only=True, omit_defaults=True):
    budget: Annotated[int, Meta(ge=1, le=MAX_BUDGET)]
    format: Format = "openai-chat"
    model: Annotated[str, Meta(max_length=256)] | None = None
    recall: bool = True
    at: str | int | None = None
    since: str | None = None
    # For a proxy: the prompt as a list of blocks, each of which names the events that it shows.
    blocks: bool = False


class Delta(msgspec.Struct, frozen=True):
    """Keep the first `keep` messages of the prompt named by `since`, then add `append`. The rest is unchanged."""

    keep: int
    append: list[dict[str, Any]]


class AssembleReply(msgspec.Struct, frozen=True, kw_only=True):
    request: dict[str, Any] | None = None
    delta: Delta | None = None
    tokens: int
    head: str
    etag: str
    policy: str
    warnings: list[str]
    # What the prompt would have had with nothing evicted.
    history_tokens: int | None = None
    # With `blocks`: real tokens for each counted one, as the provider's usage has shown.
    scale: float | None = None


class RecallRequest(Request, frozen=True, kw_only=True, omit_defaults=True):
    """What a model may ask for. It reaches the branch that the session is on, or was on just after the ref `at`."""

    at: str | int | None = None


class ExpandRequest(RecallRequest, frozen=True, kw_only=True, omit_defaults=True):
    ref: str | int
    cursor: str | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=MAX_PAGE_TOKENS)] = DEFAULT_PAGE_TOKENS
    raw: bool = False
    # For a model or a person to read: without terminal escapes, and with the escapes of a result in JSON undone.
    plain: bool = False
    # False gives one line for each item of a range, however long or short it is.
    outline: bool = True
    # For an operator: also what was retracted, dropped, replaced or left behind. `raw` implies it.
    all_branches: bool = False


class Page(msgspec.Struct, frozen=True):
    text: str
    next: str | None


class SearchRequest(RecallRequest, frozen=True, kw_only=True, omit_defaults=True):
    query: Annotated[str, Meta(min_length=1, max_length=MAX_QUERY_CHARS)]
    limit: Annotated[int, Meta(ge=1, le=MAX_SEARCH_HITS)] = 10
    cursor: str | None = None
    # For an operator: also what was dropped, replaced or left behind.
    all_branches: bool = False
    # Search this space of the agent's, in place of the session in the subject.
    space: SpaceName | None = None


class Hit(msgspec.Struct, frozen=True):
    ref: str
    snippet: str
    # Pass it to `expand` to read from the match on.
    cursor: str | None = None
    # Who wrote the text, or which call it belongs to.
    source: str = ""
    # Why the text no longer holds, if the log shows that.
    outdated: str = ""
    # How many of the events searched have this very text. `ref` is the newest of them.
    copies: int = 1
    # When the event happened, in Unix milliseconds. 0 if that is not known.
    time_ms: int = 0
    # In a space: that its file was written since, which may or may not have changed these lines.
    written_since: str = ""
    # Set on a hit in another session of the space.
    agent: str | None = None
    session: str | None = None


class SearchReply(msgspec.Struct, frozen=True):
    hits: list[Hit]
    # Set when the search stopped before the session's start: the `cursor` that goes on from there.
    next: str | None = None
    # Why some of a space was not searched.
    warnings: list[str] = []


class LoadRequest(RecallRequest, frozen=True, kw_only=True, omit_defaults=True):
    """Finds tools and skills. They are loaded once the reply's `text` is published as the result of the call."""

    names: Annotated[list[Annotated[str, Meta(max_length=MAX_QUERY_CHARS)]], Meta(max_length=MAX_LOAD_NAMES)] = []
    query: Annotated[str, Meta(max_length=MAX_QUERY_CHARS)] = ""


class LoadReply(msgspec.Struct, frozen=True):
    text: str
    # Best first, named as the prompt declares them.
    tools: list[str]
    skills: list[str]


class StateRequest(Request, frozen=True, kw_only=True, omit_defaults=True):
    # Also list one page of the session's events, from this position on.
    events_from: Annotated[int, Meta(ge=1, le=2**53)] | None = None
    # Also list the instructions and constraints in force at this ref, for a child session.
    inherit_at: str | int | None = None
    # Also fetch the parent's rules, and list this session's. It holds the `source` of each follower that is asking.
    rules_for: Annotated[list[str], Meta(max_length=MAX_FOLLOW_DEPTH)] | None = None
    # Also give the session's totals and shares, and list `steps` steps from this ref or step on.
    steps_from: str | int | None = None
    steps: Annotated[int, Meta(ge=0, le=MAX_STEPS_LISTED)] = 100


class PendingCall(msgspec.Struct, frozen=True):
    id: str
    name: str
    ref: str
    idempotency: Idempotency | None


class Rejection(msgspec.Struct, frozen=True):
    ref: str
    reason: str


class State(msgspec.Struct, frozen=True):
    head: str
    seq: int
    pending_calls: list[PendingCall]
    rejected: list[Rejection]
    bytes: int = 0
    tokens: int = 0
    events: list[Logged] = []
    # The newest event that is no share, receipt, summary or score, and its sequence.
    own_head: str = "0"
    own_seq: int = 0
    inherited: list[Inherited] = []
    follows: Follow | None = None
    rules: list[TeamRule] = []
    activity: Activity | None = None
    steps: list[Step] = []
    links: list[Link] = []
    # What the gateway finds the session by. It is opaque.
    path: str = ""
    # How to recognise each value that `keepline erase` has taken out.
    erased: list[Erased] = []
    space: str | None = None
    # For a follower that asks: when the first event happened. A session that is forgotten and begun again has another.
    first_ms: int | None = None


class Pointer(msgspec.Struct, frozen=True):
    ref: str
    id: str | None
    seq: int
    sha256: str
    bytes: int
    tokens: int
    half_life: HalfLife
    idempotency: Idempotency | None
    reasons: list[str]
    rejected: str | None = None


class Problem(msgspec.Struct, frozen=True):
    code: ErrorCode
    message: str


class ErrorReply(msgspec.Struct, frozen=True):
    error: Problem


def error_reply(error: KeeplineError) -> bytes:
    return jsontext.dumps({"error": {"code": error.code, "message": error.message}})


def read_request(body: bytes, shape: type[Shape]) -> Shape:
    if len(body) > MAX_REQUEST_BYTES:
        raise KeeplineError("too_large", f"the request is {len(body):,} bytes; the limit is {MAX_REQUEST_BYTES:,}")
    try:
        return msgspec.json.decode(body or b"{}", type=shape)
    except (msgspec.MsgspecError, RecursionError, UnicodeError):
        # The slow way names the cause, and accepts null for "not given" and lone surrogates.
        value = jsontext.loads_trusted(jsontext.dumps_well_formed(jsontext.loads(body)))
    if isinstance(value, dict):
        value = {name: given for name, given in value.items() if given is not None}
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise bad_request(str(error)) from None


# The gateway's verb for the sessions of an agent that a history may go on from. No shard is mapped for it.
FIND = "find"
MAX_PATH_KEYS = 256


class FindRequest(msgspec.Struct, frozen=True, omit_defaults=True):
    keys: Annotated[list[str], Meta(max_length=MAX_PATH_KEYS)] = []
    # Also list what was erased from any of the agent's sessions.
    erased: bool = False


class FindReply(msgspec.Struct, frozen=True):
    # For each key that any session's path has, the names of some of those sessions.
    sessions: dict[str, list[str]]
    erased: list[Erased] = []


# The verb that settles a conditional publish whose ack was lost.
FOLLOWING = "following"


class Following(msgspec.Struct, frozen=True):
    """The session's first message after the request's `after`; `seq` is 0 if there is none."""

    seq: int = 0
    stamp: str = ""
    # The message is a stray ack, which is no event.
    stray: bool = False

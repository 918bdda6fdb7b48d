"""Requests, replies and pointers. A reader ignores fields that it does not know."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from keepline.schemas import jsontext
from keepline.schemas.errors import ErrorCode, KeeplineError, bad_request
from keepline.schemas.limits import (
    DEFAULT_PAGE_TOKENS,
    MAX_BUDGET,
    MAX_PAGE_TOKENS,
    MAX_QUERY_CHARS,
    MAX_REQUEST_BYTES,
    MAX_SEARCH_HITS,
)
from keepline.schemas.outline import Logged
from keepline.schemas.shares import Inherited
from keepline.schemas.vocabulary import Format, HalfLife, Idempotency, Level, Origin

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


class ExpandRequest(Request, frozen=True, kw_only=True, omit_defaults=True):
    ref: str | int
    cursor: str | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=MAX_PAGE_TOKENS)] = DEFAULT_PAGE_TOKENS
    raw: bool = False


class Page(msgspec.Struct, frozen=True):
    text: str
    next: str | None


class SearchRequest(Request, frozen=True, kw_only=True, omit_defaults=True):
    query: Annotated[str, Meta(min_length=1, max_length=MAX_QUERY_CHARS)]
    limit: Annotated[int, Meta(ge=1, le=MAX_SEARCH_HITS)] = 10
    cursor: str | None = None


class Hit(msgspec.Struct, frozen=True):
    ref: str
    snippet: str
    # Pass it to `expand` to read from the match on.
    cursor: str | None = None


class SearchReply(msgspec.Struct, frozen=True):
    hits: list[Hit]
    # Set when the search stopped before the session's start: the `cursor` that goes on from there.
    next: str | None = None


class LoadRequest(Request, frozen=True, kw_only=True, omit_defaults=True):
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


class ExplainRequest(AssembleRequest, frozen=True, kw_only=True, omit_defaults=True):
    cursor: str | None = None


class Placement(msgspec.Struct, frozen=True):
    """Where one part of the session stands in a prompt, and why."""

    ref: str
    kind: str
    level: Level
    tokens: int
    shown_tokens: int
    origin: Origin | None
    half_life: HalfLife | None
    idempotency: Idempotency | None
    reasons: list[str]
    why: str
    preview: str


class Explanation(msgspec.Struct, frozen=True):
    tokens: int
    history_tokens: int
    index_tokens: int
    evictions: int
    items: list[Placement]
    next: str | None = None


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

"""What a session has done so far: its totals, its steps, and the sessions that it deals with."""

from typing import Literal

import msgspec

from keepline.schemas.bodies import Parent
from keepline.schemas.usage import Asked, Usage


class Spend(msgspec.Struct, omit_defaults=True):
    """The usage of all a session's calls that have one price. Money is worked out from it when it is shown."""

    model: str | None = None
    answered_by: str | None = None
    # The calls' prompts had at least this many tokens, which some models charge more for.
    band: int = 0
    steps: int = 0
    usage: Usage = Usage()


class Activity(msgspec.Struct, omit_defaults=True):
    """A session's totals. Times are in Unix milliseconds, 0 if unknown."""

    events: int = 0
    steps: int = 0
    # Calls of keepline's own tools for reading what has left the prompt.
    recalls: int = 0
    # When the newest event of the agent's own happened, and when it was stored. They differ after an import.
    active_ms: int = 0
    stored_ms: int = 0
    history_tokens: int = 0
    # The newest prompt whose size is known.
    prompt_tokens: int | None = None
    # Over the steps that recorded both: the tokens of their prompts, and of the histories that those stood for.
    sent_tokens: int = 0
    whole_tokens: int = 0
    asked: Asked | None = None
    spent: list[Spend] = []
    parent: Parent | None = None
    # When its first event was stored. A session that is forgotten and begun again has another.
    began_ms: int = 0
    # The steps whose request the gateway sent on as it came. None if they were not counted from the session's start.
    sent_as_they_came: int | None = None


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    """One model call and what came of it."""

    number: int
    # Its first and last event, and the newest event in the prompt that it answered.
    ref: str
    last: str
    prompt_at: str
    time_ms: int = 0
    etag: str = ""
    asked: Asked | None = None
    usage: Usage | None = None
    # How its text starts, and its first calls.
    text: str = ""
    calls: list[str] = []
    failed_calls: int = 0


class Link(msgspec.Struct, frozen=True):
    """A share, as the event at `ref` in this session and the session at its other end."""

    kind: Literal["sent", "received"]
    ref: str
    agent: str
    session: str


class Listed(msgspec.Struct, frozen=True, array_like=True):
    """A session in a store's list. The names are subject tokens."""

    agent: str
    session: str
    # Events that wait for their tag, and how many of the newest were rejected.
    waiting: int
    rejected: int
    activity: Activity
    # Each is empty if it is not known.
    title: str = ""
    host: str = ""
    project: str = ""
    space: str = ""


class ListRequest(msgspec.Struct, frozen=True):
    # An agent's subject token, or * for all.
    agent: str = "*"
    cursor: bytes = b""
    # The list should reflect EVENTS up to this sequence.
    after: int = 0


class ListReply(msgspec.Struct, frozen=True):
    sessions: list[Listed] = []
    next: bytes | None = None
    error: str = ""


def list_subject(shard: int | None) -> str:
    """It names no agent, so no agent's account can reach it."""
    return "keepline.sessions" if shard is None else f"keepline.sessions.{shard}"

"""Requests and replies of `explain`, `weigh` and `timeline`. Tokens are the model's, as in an assemble reply."""

from typing import Literal

import msgspec

from keepline.schemas.requests import AssembleRequest
from keepline.schemas.vocabulary import HalfLife, Idempotency, Level, Origin

# `sent` and `pinned` are in the prompt whole; `loaded` and `recalled` came into it on demand. Of what is `listed`,
# only a name or a line is there; of what is `deferred`, nothing or a name. What is `left out` cannot be had.
Presence = Literal["sent", "pinned", "loaded", "recalled", "listed", "deferred", "left out"]


class WeighRequest(AssembleRequest, frozen=True, kw_only=True, omit_defaults=True):
    pass


class Weighed(msgspec.Struct, frozen=True):
    """A tool, a skill, a fact, or a part of the opening system text."""

    name: str
    standing: Presence
    # What it costs in this prompt, and what it costs whole.
    tokens: int
    full_tokens: int
    # What deferring it would take off this prompt.
    saving: int = 0
    # How often a tool was called.
    calls: int = 0
    server: str = ""


class PartWeight(msgspec.Struct, frozen=True):
    ref: str
    # The call, for a call or its result; otherwise how it starts.
    name: str
    kind: Literal["skill", "lasting", "shortened", "result", "turn"]
    tokens: int


class ServerWeight(msgspec.Struct, frozen=True):
    name: str
    tools: int
    sent: int
    tokens: int
    full_tokens: int
    saving: int
    calls: int


class Duplicate(msgspec.Struct, frozen=True):
    kind: Literal["tool", "skill", "fact"]
    # What they have in common.
    same: Literal["name", "definition", "text"]
    names: list[str]


class Weight(msgspec.Struct, frozen=True):
    head: str
    tokens: int
    # They add up to `tokens`. The section `index` is the work log and the open files.
    sections: dict[str, int]
    system: list[Weighed]
    tools: list[Weighed]
    servers: list[ServerWeight]
    skills: list[Weighed]
    facts: list[Weighed]
    # What the conversation shows, in its order.
    parts: list[PartWeight]
    duplicates: list[Duplicate]
    warnings: list[str]


class TimelineRequest(AssembleRequest, frozen=True, kw_only=True, omit_defaults=True):
    cursor: str | None = None


class Moment(msgspec.Struct, frozen=True, array_like=True):
    """The session just after one event."""

    position: int
    history_tokens: int
    prompt_tokens: int
    # The position of the event that brought on the latest eviction; 0 while the whole history fits.
    evicted_at: int


class Timeline(msgspec.Struct, frozen=True):
    moments: list[Moment]
    next: str | None = None


class ExplainRequest(AssembleRequest, frozen=True, kw_only=True, omit_defaults=True):
    cursor: str | None = None
    # Only the items at this ref or in this range.
    ref: str | int | None = None
    # Only the items that the newest eviction shortened or took, all in one reply.
    last_eviction: bool = False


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
    # The ref of the event that brought on the eviction that shortened or took it.
    left_at: str | None = None


class Reminder(msgspec.Struct, frozen=True):
    """Text that had left the prompt, and was quoted again after the event `after`."""

    after: str
    tokens: int
    # The events that it quotes from.
    refs: list[str]
    why: str


class Explanation(msgspec.Struct, frozen=True):
    tokens: int
    history_tokens: int
    # The work log and the open files.
    index_tokens: int
    # The ref of the event that brought on the latest eviction; None while the whole history fits.
    evicted_at: str | None
    items: list[Placement]
    next: str | None = None
    # Those in this prompt, oldest first. With a `ref`, only those that follow it or quote from it.
    reminders: list[Reminder] = []

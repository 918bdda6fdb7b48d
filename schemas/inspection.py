"""Requests and replies of `explain`, `weigh` and `timeline`. Tokens are the model's, as in an assemble reply."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from keepline.schemas.limits import MAX_QUERY_CHARS, MAX_SEARCH_HITS
from keepline.schemas.requests import AssembleRequest
from keepline.schemas.vocabulary import HalfLife, Idempotency, Level, Origin

# `sent` and `pinned` are in the prompt whole; `loaded` and `recalled` came into it on demand. Of what is `listed`,
# only a name or a line is there; of what is `deferred`, nothing or a name. What is `left out` cannot be had.
Presence = Literal["sent", "pinned", "loaded", "recalled", "listed", "deferred", "left out"]
# The places of a prompt that hold text of an item that has left, and all those that hold text of a file.
Quoter = Literal["the open files", "a reminder", "a recall"]
Holder = Literal["reads and edits", Quoter]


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
    # The same, for the eviction at this ref.
    eviction: Annotated[int, Meta(ge=1, le=2**53)] | None = None
    # Only this file: what the prompt has of its text, and the items that read or wrote it.
    file: Annotated[str, Meta(min_length=1, max_length=MAX_QUERY_CHARS)] | None = None
    # Only the levels of the items at these refs. That is quick, since it does not find out when they left.
    refs: Annotated[list[str], Meta(max_length=MAX_SEARCH_HITS)] | None = None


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
    # The first step that was asked after that eviction.
    left_before_step: int | None = None
    # Where the prompt has some of its text, although it does not show the item whole.
    quoted_in: list[Quoter] = []
    # The ref of the eviction after which the open files no longer had any of its text.
    text_left_at: str | None = None
    # The files that it reads or writes.
    files: list[str] = []
    # In an eviction's list: its level before, and how many fewer tokens it takes now.
    was: Level | None = None
    freed_tokens: int = 0


class LostText(msgspec.Struct, frozen=True):
    """What an eviction took of a file's text, or of a result that the open files had quoted."""

    eviction: str
    before_step: int
    # One of the two is set.
    path: str | None
    ref: str | None
    was_in: list[Holder]
    why: str
    # For a file: how many lines left, and how many the prompt still had.
    lines: int = 0
    lines_kept: int = 0


class Eviction(msgspec.Struct, frozen=True):
    ref: str
    # The first step that was asked after it.
    before_step: int
    # The refs of its neighbours, as far as they came before the prompt that was asked about.
    previous: str | None
    next: str | None
    texts: list[LostText]
    # How many reminders went, as all do at an eviction.
    reminders: int


class FileStory(msgspec.Struct, frozen=True):
    path: str
    # `full` if the prompt has all of its last known text, `excerpt` if it has some, and `folded` if it has none.
    level: Level
    # That in a sentence.
    verdict: str
    known_lines: int
    # How many of those lines each place in the prompt has.
    shown_lines: dict[Holder, int]
    # The latest evictions that took some of its text, oldest first.
    losses: list[LostText]
    # Other files whose paths end as the one that was asked for does.
    namesakes: list[str]
    # What was not looked at.
    limits: list[str]


class Seen(msgspec.Struct, frozen=True):
    """How the prompt that is explained compares with the one that its step was given."""

    step: int
    match: Literal["exact", "same content", "as it came", "rebuilt", "differs"]
    why: str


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
    # None for a prompt that no step has answered.
    seen: Seen | None = None
    # Each is set if the request asked for it.
    eviction: Eviction | None = None
    file: FileStory | None = None
    # With `refs`: the files that the prompt tells of.
    paths: list[str] = []

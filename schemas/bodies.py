"""Bodies of the events that are not provider messages."""

from typing import Annotated

import msgspec
from msgspec import Meta

MAX_SUMMARY_CHARS = 8000


class Target(msgspec.Struct, frozen=True):
    """The body of `pin`, `unpin`, `retract` and `rewind`."""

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
    """The body of `summary`: advice on how the index should describe a range."""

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

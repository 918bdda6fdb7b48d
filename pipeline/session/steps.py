"""A session's steps, numbered from 1 in the order of the log, so that no rewind or retract changes a number.

A step begins with the first event of an assistant turn. Each stored item carries the number of steps begun so far,
which makes finding one a binary search.
"""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec

from keepline.pipeline.session.log import SessionLog
from keepline.schemas import headers
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Item
from keepline.schemas.refs import Ref
from keepline.schemas.usage import Asked, Usage
from keepline.schemas.vocabulary import is_recall_tool


class Turn(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the events of an assistant turn have recorded so far."""

    position: int
    etag: str = ""
    asked: Asked | None = None
    usage: Usage | None = None
    # Whether all its calls are to keepline's recall tools. None until it has made one.
    only_recalls: bool | None = None


class Span(NamedTuple):
    number: int
    turn: Turn
    # The turn's events, then those with its results.
    items: list[Item]

    @property
    def said_at(self) -> int:
        """The turn's last event: any before it hold its reasoning, or other calls."""
        return max(item.position for item in self.items if item.reading.role == "assistant")

    @property
    def prompt_at(self) -> int:
        """A share may arrive while the model is answering, so the recorded head is not always the event before."""
        before, asked = self.turn.position - 1, self.turn.asked
        return min(int(asked.head), before) if asked and asked.head else before


def turn_after(turn: Turn | None, item: Item) -> Turn | None:
    """The one rule for where a turn begins. It gives the turn that is open after `item`: a new one has its position."""
    reading = item.reading
    if not _moves_on(item):
        return turn
    if reading.role != "assistant":
        return None
    asked, usage = None, None
    # A classifier that did not know these headers has let anything through.
    with suppress(KeeplineError):
        usage = headers.usage_of(item.headers)
        asked = headers.asked_of(item.headers)
    recalls = [is_recall_tool(part.name) for part in reading.parts if part.kind == "call"]
    only_recalls = all(recalls) if recalls else None
    # A Responses turn is several events, and some hosts log an Anthropic turn block by block.
    if (
        turn
        and reading.format != "openai-chat"
        and reading.prompt in ("", turn.etag)
        and not (usage and turn.usage and usage.prompt != turn.usage.prompt)
    ):
        if not recalls or turn.only_recalls is False:
            only_recalls = turn.only_recalls
        return Turn(turn.position, turn.etag, asked or turn.asked, usage or turn.usage, only_recalls)
    return Turn(item.position, reading.prompt, asked, usage, only_recalls)


def _moves_on(item: Item) -> bool:
    """Whether an item can begin a step, go on with one or end one."""
    return not item.rejected and not item.replaces and item.reading.kind in ("message", "rewind")


def spans(log: SessionLog, head: int, first: int) -> Iterator[Span]:
    """The steps from number `first` on."""
    number, start = first - 1, 1 + bisect_left(range(1, head + 1), first, key=partial(begun_by, log))
    turn, span = None, None
    for item in log.items(start, head):
        turn = turn_after(turn, item)
        if not _moves_on(item):
            continue
        begins = turn is not None and turn.position == item.position
        if span and not begins and (turn or any(part.kind == "result" for part in item.reading.parts)):
            span = span._replace(turn=turn or span.turn)
            span.items.append(item)
            continue
        if span and span.number >= first:
            yield span
        number += begins
        span = Span(number, turn, [item]) if turn else None
    if span and span.number >= first:
        yield span


def span_of(log: SessionLog, head: int, number: int) -> Span:
    if number < 1 or (span := next(spans(log, head, number), None)) is None:
        steps = begun_by(log, head)
        have = f"its steps are 1 to {steps}" if steps else "the model has not answered yet"
        raise KeeplineError("not_found", f"step {number} does not exist in this session; {have}")
    return span


def events_of(log: SessionLog, head: int, numbers: Ref) -> Ref:
    first = span_of(log, head, numbers.first)
    last = span_of(log, head, numbers.last) if numbers.is_range else first
    start, end = first.turn.position, last.items[-1].position
    return Ref(start, end, is_range=start != end)


def begun_by(log: SessionLog, position: int) -> int:
    """How many steps begin at or before a position."""
    return (log.item(position).step or 0) if position else 0

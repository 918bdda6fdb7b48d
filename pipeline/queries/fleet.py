"""Sessions as an operator compares them: priced, added up and sorted. None stands for what is not known."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Literal

import msgspec

from keepline.pipeline.prices import Prices
from keepline.pipeline.session.heading import Heading, read_heading
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.session.log import SessionLog
from keepline.pipeline.text.brief import one_line
from keepline.schemas.activity import Activity, Listed
from keepline.schemas.bodies import Parent
from keepline.schemas.errors import KeeplineError
from keepline.schemas.limits import MAX_HEADER_BYTES
from keepline.schemas.usage import Usage

Order = Literal[
    "name", "last_active", "steps", "history_tokens", "prompt_tokens", "saved", "cache_hit_rate", "recalls", "cost"
]


class Row(msgspec.Struct, gc=False):
    """One session, or the sum of several."""

    agent: str
    session: str
    # The number of messages in the log, which includes duplicates and each piece of a large event.
    messages: int = 0
    # In Unix milliseconds.
    last_active: int | None = None
    last_stored: int | None = None
    events: int | None = None
    steps: int | None = None
    history_tokens: int | None = None
    prompt_tokens: int | None = None
    # How many fewer tokens the prompts had than the whole histories would have had.
    saved_tokens: int | None = None
    saved: float | None = None
    cache_hit_rate: float | None = None
    recalls: int | None = None
    # In US dollars. It leaves out `unpriced_steps`, which have no usage or no price.
    cost: float | None = None
    unpriced_steps: int = 0
    usage: Usage | None = None
    model: str | None = None
    budget: int | None = None
    parent: Parent | None = None
    # Events that wait for a tag, and that were rejected.
    waiting: int = 0
    rejected: int = 0
    # These let `total` work out the figures of several sessions.
    sessions: int = 1
    whole_tokens: int = 0
    # The person's first request that still counts, the host's name and its folder. Each is one printable line.
    title: str | None = None
    host: str | None = None
    project: str | None = None
    # None for a session that is in no space.
    space: str | None = None
    # The steps whose request the gateway sent to the provider as it came. None if no gateway has counted them.
    as_it_came: int | None = None


def listed(ledger: Ledger, log: SessionLog) -> Listed:
    """It reads no event unless the tally has no heading."""
    tally, heading, host, project = ledger.tally, Heading(), "", ""
    # Until a session has been written anew, its text may hold an erased value.
    if ledger.may_be_served:
        # A session that is damaged, or forgotten at this moment, must not keep the others from being listed.
        with suppress(KeeplineError):
            heading = tally.heading or read_heading(log, ledger.head)
        # A host may have been told to work in another folder than the one that it was started in.
        host, project = (one_line(text, MAX_HEADER_BYTES) for text in (tally.host, heading.folder or tally.project))
    counts = (ledger.waiting, len(ledger.rejected))
    return Listed(ledger.agent, ledger.session, *counts, tally.activity, heading.title, host, project, ledger.space)


def describe_listed(row: Row, session: Listed, prices: Prices) -> Row:
    """Fill in the whole of a session's row."""
    row.waiting, row.rejected = session.waiting, session.rejected
    row.title, row.host, row.project = session.title or None, session.host or None, session.project or None
    row.space = session.space or None
    return describe(row, session.activity, prices)


def describe(row: Row, activity: Activity, prices: Prices) -> Row:
    """Fill in a session's figures."""
    row.last_active, row.last_stored = activity.active_ms or None, activity.stored_ms or None
    row.events, row.steps, row.recalls = activity.events, activity.steps, activity.recalls
    row.history_tokens, row.prompt_tokens = activity.history_tokens, activity.prompt_tokens
    row.parent, row.unpriced_steps = activity.parent, activity.steps
    if asked := activity.asked:
        row.model, row.budget = asked.model or asked.answered_by, asked.budget
        row.as_it_came = activity.sent_as_they_came if asked.sent else None
    if activity.whole_tokens:
        row.whole_tokens, row.saved_tokens = activity.whole_tokens, activity.whole_tokens - activity.sent_tokens
        row.saved = row.saved_tokens / row.whole_tokens
    row.cost = None if activity.steps else 0.0
    for spend in activity.spent:
        row.usage = row.usage + spend.usage if row.usage else spend.usage
        cost = prices.cost(prices.either(spend.answered_by, spend.model), spend.usage, spend.band)
        if cost is not None:
            row.cost = (row.cost or 0.0) + cost
            row.unpriced_steps -= spend.steps
    row.cache_hit_rate = row.usage.cache_hit_rate if row.usage else None
    return row


def total(rows: list[Row], agent: str = "") -> Row:
    def known(field: str) -> list[int]:
        return [value for value in map(attrgetter(field), rows) if value is not None]

    whole = Row(agent, "", sessions=len(rows), last_active=max(known("last_active"), default=None))
    added = ("events", "steps", "history_tokens", "saved_tokens", "recalls", "cost", "unpriced_steps", "whole_tokens")
    for field in (*added, "waiting", "rejected", "as_it_came"):
        if values := known(field):
            setattr(whole, field, sum(values))
    if usages := [msgspec.structs.astuple(row.usage) for row in rows if row.usage]:
        whole.usage = Usage(*map(sum, zip(*usages, strict=True)))
        whole.cache_hit_rate = whole.usage.cache_hit_rate
    if whole.saved_tokens is not None:
        whole.saved = whole.saved_tokens / whole.whole_tokens
    if whole.unpriced_steps and not whole.cost:
        whole.cost = None
    return whole


def by_agent(rows: Iterable[Row]) -> list[Row]:
    agents = defaultdict(list)
    for row in rows:
        agents[row.agent].append(row)
    return [total(own, agent) for agent, own in agents.items()]


def ordered(rows: Iterable[Row], order: Order, reverse: bool = False) -> list[Row]:
    """Names go from A to Z, and anything else from the largest or newest. What is unknown comes last either way."""
    named = sorted(rows, key=attrgetter("agent", "session"), reverse=reverse and order == "name")
    if order == "name":
        return named
    value = attrgetter(order)
    known = sorted((row for row in named if value(row) is not None), key=value, reverse=not reverse)
    return known + [row for row in named if value(row) is None]

"""Keeping a session's totals as its events are admitted, so that listing sessions reads none of their events."""

from contextlib import suppress

import msgspec

from keepline.pipeline.formats.bodies import checked
from keepline.pipeline.prices import size_band
from keepline.pipeline.session.heading import Heading, heading_after, outlasts
from keepline.pipeline.session.log import Edit, SessionLog
from keepline.pipeline.session.side_events import SIDE_KINDS
from keepline.pipeline.session.steps import Turn, turn_after
from keepline.schemas import headers, jsontext
from keepline.schemas.activity import Activity, Spend
from keepline.schemas.bodies import TaskChange
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Item
from keepline.schemas.usage import Asked
from keepline.schemas.vocabulary import is_recall_tool

# The usage of any further model is counted under no name, and so has no price.
MAX_SPENDS = 32
MAX_LINKS = 100


class Tally(msgspec.Struct, omit_defaults=True):
    activity: Activity = msgspec.field(default_factory=Activity)
    turn: Turn | None = None
    # The positions of the newest shares, sent or received.
    shares: list[int] = []
    # None where it has to be read from the events. See `read_heading`.
    heading: Heading | None = None
    # From the first event that has each header.
    host: str = ""
    project: str = ""
    # When its first event and its newest `follow` happened. See `_lasting_time`.
    first_ms: int | None = None
    followed_ms: int = 0


def count(tally: Tally, item: Item, edit: Edit | None, log: SessionLog) -> None:
    activity, reading = tally.activity, item.reading
    activity.events = item.position
    if item.position == 1:
        activity.began_ms, activity.sent_as_they_came, tally.heading = item.time_ms, 0, Heading()
    if item.position == 1 or tally.first_ms is None:
        tally.first_ms = _lasting_time(item if item.position == 1 else log.item(1))
    if tally.heading:
        tally.heading = heading_after(tally.heading, item) if not edit or outlasts(tally.heading, edit) else None
    if reading.kind not in SIDE_KINDS or item.position == 1:
        activity.active_ms, activity.stored_ms = time_of(item), item.time_ms
    if item.rejected:
        return
    tally.host = tally.host or item.headers.get(headers.HOST, "")
    tally.project = tally.project or item.headers.get(headers.PROJECT, "")
    before, turn = tally.turn, turn_after(tally.turn, item)
    tally.turn = turn
    if turn and turn != before:
        if before and before.position == turn.position:
            # A later event of the turn knows more, and the call is still one call.
            _add_call(activity, before, -1)
        else:
            activity.steps += 1
            if turn.asked and turn.asked.history_tokens is not None:
                activity.history_tokens = turn.asked.history_tokens
        _add_call(activity, turn, 1)
    activity.history_tokens += item.tokens
    activity.recalls += sum(part.kind == "call" and is_recall_tool(part.name) for part in reading.parts)
    if reading.kind == "share":
        tally.shares = [*tally.shares[1 - MAX_LINKS :], item.position]
    elif reading.kind == "follow":
        tally.followed_ms = _lasting_time(item)
    elif reading.kind == "task" and activity.parent is None and item.bytes < 4096:
        with suppress(KeeplineError):
            activity.parent = checked(jsontext.loads(log.payload(item)), TaskChange, "task").parent


def time_of(item: Item) -> int:
    """When the event happened: what its publisher says, but no later than it was stored."""
    if headers.TIME in item.headers:
        with suppress(KeeplineError):
            stated = headers.read_time(item.headers[headers.TIME])
            return min(stated, item.time_ms or stated)
    return item.time_ms


def _lasting_time(item: Item) -> int:
    """It stays the same when the session is written anew, since the copy then states it. 0 if it is not known."""
    with suppress(KeeplineError):
        return headers.read_time(item.headers[headers.TIME]) if headers.TIME in item.headers else item.time_ms
    return 0


def _add_call(activity: Activity, turn: Turn, sign: int) -> None:
    asked, usage = turn.asked or Asked(), turn.usage
    if turn.asked and (asked.budget or not (activity.asked and activity.asked.budget)):
        activity.asked = asked
    activity.prompt_tokens = (usage and usage.prompt) or asked.tokens or activity.prompt_tokens
    if asked.sent == "as-it-came" and activity.sent_as_they_came is not None:
        activity.sent_as_they_came += sign
    if asked.tokens and asked.history_tokens:
        activity.sent_tokens += sign * asked.tokens
        # Without keepline, a call that only recalls would not have been made.
        activity.whole_tokens += 0 if turn.only_recalls else sign * max(asked.history_tokens, asked.tokens)
    if usage:
        spend = _spend(activity.spent, Spend(asked.model, asked.answered_by, size_band(usage.prompt)))
        spend.steps += sign
        spend.usage = spend.usage + usage if sign > 0 else spend.usage - usage
        if not spend.steps:
            activity.spent.remove(spend)


def _spend(spent: list[Spend], wanted: Spend) -> Spend:
    for spend in spent:
        if (spend.model, spend.answered_by, spend.band) == (wanted.model, wanted.answered_by, wanted.band):
            return spend
    if len(spent) >= MAX_SPENDS and wanted != Spend():
        return _spend(spent, Spend())
    spent.append(wanted)
    return wanted

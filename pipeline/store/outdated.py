"""Restoring a session from a source that is older than a removal of some of its text.

The source still has that text, and the log has only hints of what it was. So nothing is restored that might hold it.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress

from keepline.pipeline.formats.bodies import checked
from keepline.pipeline.session import copies
from keepline.pipeline.session.erasing import cleaned, erasures_in
from keepline.pipeline.session.intake import LoggedEvent, merged
from keepline.pipeline.session.membership import erases_briefs
from keepline.pipeline.store.tombstones import Copy
from keepline.schemas import headers, jsontext
from keepline.schemas.bodies import DeliveredShare
from keepline.schemas.erasure import MARKER
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope


def senders_in(events: Sequence[LoggedEvent]) -> dict[int, Scope]:
    """By position, the session that each received share came from."""
    senders = {}
    for at, event in enumerate(events, 1):
        with suppress(KeeplineError):
            if _kind(event) == "share":
                sender = checked(jsontext.loads(event.body), DeliveredShare, "share").sender
                senders[at] = Scope.named(sender.agent, sender.session)
    return senders


def shows_a_removal(events: Sequence[LoggedEvent]) -> bool:
    return any(
        _kind(one) in ("erase", "withdraw") or (_kind(one) == "brief" and erases_briefs(one.body)) for one in events
    )


def brought_up_to_date(
    stored: list[LoggedEvent], logged: list[LoggedEvent], removals: Sequence[Copy | None], shares: Collection[int]
) -> list[LoggedEvent]:
    """`stored` without the removed text, to go before the rest of `logged`. Empty if the log lacks none of it.

    `removals` is what the tombstones since have promised, with None for one that was lost with an earlier log.
    `shares` are the positions of the shares whose senders have been forgotten, or have lost text, since.
    """
    erased, orders = erasures_in([*stored, *logged]), list(filter(None, removals))
    salts = {salt for order in orders for salt in order.everywhere}
    wanted = stored
    if any(order.withdrawals for order in orders):
        handles = copies.handles_in(b" ".join(event.body for event in stored))
        recalls = {at for handle in handles for at in copies.recalled_from(stored, handle)}
        wanted = _with_bodies(wanted, copies.emptied(stored, {*shares, *recalls}))
    if any(not order.everywhere for order in orders):
        # Nothing says whose words a brief had to lose.
        wanted = _with_bodies(wanted, {at: b"{}" for at, one in enumerate(stored, 1) if _kind(one) == "brief"})
    wanted = cleaned(wanted, [one for one in erased if one.salt in salts])

    kept = 0
    while kept < min(len(wanted), len(logged)) and _is_one_event(wanted[kept], logged[kept]):
        kept += 1
    if kept == len(wanted):
        return []
    if None in removals or not salts <= {one.salt for one in erased}:
        raise _cannot("the log no longer says what was removed from it since")
    moments, wanted = set(map(_moment, wanted[kept:])), [*logged[:kept], *wanted[kept:]]
    if any(_moment(one) in moments for one in (merged(wanted, logged) or [])[len(wanted) :]):
        raise _cannot("it has been written anew since, and what the log has left of that cannot be matched")
    return wanted


def _cannot(cause: str) -> KeeplineError:
    remedy = "`keepline export --store` gives the older events, with any text that was removed"
    return KeeplineError("conflict", f"the log lacks some of its events, but {cause}. {remedy}")


def _with_bodies(events: list[LoggedEvent], bodies: dict[int, bytes]) -> list[LoggedEvent]:
    return [event.with_body(bodies[at]) if at in bodies else event for at, event in enumerate(events, 1)]


def _is_one_event(old: LoggedEvent, new: LoggedEvent) -> bool:
    # Several events may have one time, and an id changes only by losing a value.
    new_id = new.headers.get(headers.ID, "")
    has_its_id = new_id == old.headers.get(headers.ID, "") or MARKER in new_id
    return has_its_id and (old.sha256 == new.sha256 or _moment(old) == _moment(new))


def _moment(event: LoggedEvent) -> str:
    """An event that is written anew may get other bytes and another id, but it keeps its time."""
    return event.headers.get(headers.TIME) or headers.time_text(event.time_ms)


def _kind(event: LoggedEvent) -> str | None:
    return event.headers.get(headers.KIND)

"""The `timeline` verb: history and prompt size after each event, a page at a time.

A page is short work, so a report on a long session does not hold up the agent that is writing it.
"""

import math

from keepline.pipeline.assemble.views import CachedView, Views
from keepline.pipeline.session.ledger import Ledger
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.inspection import Moment, Timeline, TimelineRequest

_PAGE_EVENTS = 500


def timeline(views: Views, ledger: Ledger, found: CachedView, request: TimelineRequest) -> Timeline:
    head, first = found.view.head, max(cursor_of(request.cursor), 1)
    # It is taken out while it changes, in case an item fails half-way.
    view, found.timeline, last = found.timeline, None, min(head, first + _PAGE_EVENTS - 1)
    if view is None or view.exact_budget != found.view.exact_budget or not first - _PAGE_EVENTS <= view.head < first:
        view = views.at_anchor(ledger, found, min(first - 1, head))
    moments = [
        Moment(item.position, view.history_tokens, math.ceil(view.page().cost * view.scale), view.last_cut)
        for item in view.items_to(last)
        if item.position >= first
    ]
    found.timeline = view
    return Timeline(moments, str(last + 1) if last < head else None)


def cursor_of(cursor: str | None) -> int:
    if cursor is not None and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 16):
        raise bad_request(f"{quoted(cursor)} is not a cursor; pass the `next` of the page before")
    return int(cursor or 1)

"""The `timeline` verb: history and prompt size after each event, a page at a time.

A page is short work, so a report on a long session does not hold up the agent that is writing it.
"""

import math

from keepline.pipeline.assemble.view import View
from keepline.pipeline.assemble.views import Views, usable_budget
from keepline.pipeline.caches import SizedCache
from keepline.pipeline.session.ledger import Ledger
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.inspection import Moment, Timeline, TimelineRequest

_PAGE_EVENTS = 500
_VIEWS_HELD = 8


class Timelines:
    def __init__(self, views: Views) -> None:
        self._source = views
        # Where each timeline has got to. A dashboard also comes back after the last page, for what the session adds.
        self._views: SizedCache[object, View] = SizedCache(_VIEWS_HELD)

    def page(self, ledger: Ledger, request: TimelineRequest, head: int) -> Timeline:
        budget, first = usable_budget(request), max(cursor_of(request.cursor), 1)
        if head <= _PAGE_EVENTS:
            # The prompt at `head` shows a budget that is too small, but a long session's first page cannot wait for it.
            self._source.find(ledger, request, head)
        edits = (ledger.last_edit, min(head, ledger.last_edit))
        key = (ledger.number, ledger.revision, edits, budget, request.format, request.model, request.recall)
        view, last = self._views.get(key), min(head, first + _PAGE_EVENTS - 1)
        # Out of the cache while it changes, in case an item fails half-way.
        self._views.discard(key)
        if view is None or not first - _PAGE_EVENTS <= view.head < first:
            view = self._source.at_anchor(ledger, request, head, min(first - 1, head))
        moments = [
            Moment(item.position, view.history_tokens, math.ceil(view.page().cost * view.scale), view.last_cut)
            for item in view.items_to(last)
            if item.position >= first
        ]
        self._views.put(key, view, 1)
        return Timeline(moments, str(last + 1) if last < head else None)


def cursor_of(cursor: str | None) -> int:
    if cursor is not None and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 16):
        raise bad_request(f"{quoted(cursor)} is not a cursor; pass the `next` of the page before")
    return int(cursor or 1)

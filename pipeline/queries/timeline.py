"""The `timeline` verb: history and prompt size after each event, a page at a time.

A page is short work, so a report on a long session does not hold up the agent that is writing it.
"""

from itertools import takewhile

from keepline.pipeline.assemble.fold import evict, step
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.assemble.view_cache import Views, usable_budget
from keepline.pipeline.caches import SizedCache
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.session.log import Lineage
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.inspection import Moment, Timeline, TimelineRequest

_PAGE_EVENTS = 500
_VIEWS_HELD = 8


class Timelines:
    def __init__(self, views: Views) -> None:
        self._source, self._milestones = views, views.milestones
        # Where each timeline has got to. A dashboard also comes back after the last page, for what the session adds.
        self._views: SizedCache[str, View] = SizedCache(_VIEWS_HELD)

    def page(self, ledger: Ledger, request: TimelineRequest, head: int) -> Timeline:
        cursor, budget = request.cursor, usable_budget(request)
        if cursor is not None and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 16):
            raise bad_request(f"{quoted(cursor)} is not a cursor; pass the `next` of the page before")
        # The prompt at `head` shows a budget that is too small, but a long session's first page cannot wait for it.
        is_short = head <= _PAGE_EVENTS
        fold = self._source.find(ledger, request, head)[0] if is_short else self._source.unfolded(ledger, request, head)
        name, frame = fold.name, fold.follower.frame
        first = max(int(cursor or 1), 1)
        last = min(head, first + _PAGE_EVENTS - 1)
        view = self._views.get(name)
        # Out of the cache while it changes, in case a step fails half-way.
        self._views.discard(name)
        if view is None or view.head >= first:
            view = step.start(frame)
        view = self._milestones.nearest(name, view.head, min(first - 1, head)) or view
        lineage, moments = Lineage(frame.log.edits(), head), []
        for item in takewhile(lambda item: item.position <= last, lineage.items(frame.log, view.head)):
            step.step(view, frame, item, lineage)
            self._milestones.note(name, view)
            if item.position >= first:
                history, prompt = (
                    round(n * view.scale) for n in (view.history_cost + view.startup.cost, evict.total(view))
                )
                # The fold's budget is rounded down, but a history that fits the exact one is sent whole.
                prompt, evictions = (history, 0) if view.evictions and history <= budget else (prompt, view.evictions)
                moments.append(Moment(item.position, history, prompt, evictions))
        self._views.put(name, view, 1)
        return Timeline(moments, str(last + 1) if last < head else None)

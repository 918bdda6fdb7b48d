"""The `timeline` verb: history and prompt size after each event, a page at a time.

A page is short work, so a report on a long session does not hold up the agent that is writing it.
"""

from collections.abc import Hashable
from itertools import takewhile

from keepline.pipeline.assemble import evict, fold
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.view import View
from keepline.pipeline.caches import SizedCache
from keepline.pipeline.ledger import Ledger
from keepline.pipeline.log import Lineage
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.weights import Moment, Timeline

_PAGE_EVENTS = 1000
_UNFINISHED = 4


class Timelines:
    def __init__(self) -> None:
        self._views: SizedCache[Hashable, View] = SizedCache(_UNFINISHED)

    def page(self, ledger: Ledger, frame: Frame, head: int, cursor: str | None) -> Timeline:
        if cursor is not None and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 16):
            raise bad_request(f"{quoted(cursor)} is not a cursor; pass the `next` of the page before")
        first = max(int(cursor or 1), 1)
        last = min(head, first + _PAGE_EVENTS - 1)
        key = (ledger.number, ledger.revision, head, frame.budget, frame.format, frame.profile, frame.recall)
        view = self._views.get(key)
        # Out of the cache while it changes, in case a step fails half-way.
        self._views.discard(key)
        if view is None or view.head >= first:
            view = fold.start(frame)
        lineage, moments = Lineage(frame.log.edits(), head), []
        for item in takewhile(lambda item: item.position <= last, lineage.items(frame.log, view.head)):
            fold.step(view, frame, item, lineage)
            if item.position >= first:
                history, prompt = (
                    round(n * view.scale) for n in (view.history_cost + view.startup.cost, evict.total(view))
                )
                moments.append(Moment(item.position, history, prompt, view.evictions))
        if last >= head:
            return Timeline(moments)
        self._views.put(key, view, 1)
        return Timeline(moments, str(last + 1))

"""A store's sessions, a page at a time. Replicas list them in the same order, so any may serve the next page."""

from collections.abc import Callable
from itertools import islice

from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.store import layout
from keepline.pipeline.store.reader import Store

_PAGE_SESSIONS = 2000
# Of sessions that were stored without a tally, whose events must be read.
_PAGE_EVENTS = 20_000


def ledger_page(store: Store, cursor: bytes, wanted: Callable[[Ledger], bool]) -> tuple[list[Ledger], bytes | None]:
    """The wanted sessions from `cursor` on, and the cursor of the next page, if there is one."""
    with store.files.read() as txn:
        table = txn.cursor(db=store.files.tables.sessions)
        stored = list(islice(table, _PAGE_SESSIONS + 1)) if table.set_range(cursor or b"\0") else []
    found, uncounted = list[Ledger](), 0
    for number, (key, value) in enumerate(stored):
        if number == _PAGE_SESSIONS or uncounted > _PAGE_EVENTS:
            return found, key
        if wanted(ledger := layout.decode_ledger(value)):
            found.append(ledger)
            uncounted += ledger.head - ledger.tally.activity.events
    return found, None

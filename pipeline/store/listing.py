"""A store's sessions, a page at a time. Replicas list them in the same order, so any may serve the next page."""

from collections.abc import Callable
from itertools import islice

from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import decode_ledger

_PAGE_SESSIONS = 2000


def ledger_page(store: Store, cursor: bytes, wanted: Callable[[Ledger], bool]) -> tuple[list[Ledger], bytes | None]:
    """The wanted sessions from `cursor` on, and the cursor of the next page, if there is one."""
    with store.files.read() as txn:
        table = txn.cursor(db=store.files.tables.sessions)
        stored = list(islice(table, _PAGE_SESSIONS + 1)) if table.set_range(cursor or b"\0") else []
    ledgers = (decode_ledger(value) for _, value in stored[:_PAGE_SESSIONS])
    return list(filter(wanted, ledgers)), stored[-1][0] if len(stored) > _PAGE_SESSIONS else None

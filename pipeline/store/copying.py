"""Copying a store record by record. LMDB's own copy takes whole pages, whose unused ends may hold deleted text."""

from collections.abc import Callable
from dataclasses import fields

from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.tables import Tables, Transaction
from keepline.pipeline.store.writer import writing

_COMMIT_BYTES, _COMMIT_RECORDS = 32 * 1024 * 1024, 100_000


def copy_records(source: Transaction, tables: Tables, target: StoreFiles, go_on: Callable[[], None]) -> None:
    """Into a new store. `go_on` is called between commits, and may raise to end the work."""
    # A store of version 1 has one table fewer.
    for field in (one for one in fields(tables) if getattr(tables, one.name) is not None):
        table, cursor = getattr(target.tables, field.name), source.cursor(db=getattr(tables, field.name))
        with writing(target) as txn:
            txn.drop(table, delete=False)
        more = cursor.first()
        while more:
            go_on()
            records, size = list[tuple[bytes, bytes]](), 0
            while more and size < _COMMIT_BYTES and len(records) < _COMMIT_RECORDS:
                records.append(cursor.item())
                size, more = size + len(records[-1][1]), cursor.next()
            with writing(target) as txn:
                txn.cursor(db=table).putmulti(records, append=True)

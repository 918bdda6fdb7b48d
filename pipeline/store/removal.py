"""Taking a session out of a store."""

from keepline.pipeline.store import paths, spaces
from keepline.pipeline.store.reader import read_ledger, with_prefix
from keepline.pipeline.store.tables import NUMBER, PAIR, Tables, Transaction, decode_item, decode_waiting
from keepline.schemas.errors import KeeplineError


def remove_session(txn: Transaction, tables: Tables, key: bytes) -> tuple[dict[int, bytes], list[int]]:
    """Returns its items' numbers by position, and the positions too damaged to say which payload they used."""
    ledger = read_ledger(txn, tables, key)
    assert ledger is not None
    prefix = NUMBER.pack(ledger.number)
    numbers = {PAIR.unpack(at)[1]: number for at, number in with_prefix(txn, tables.order, prefix)}
    unreadable = []
    for position, number in numbers.items():
        try:
            release_payload(txn, tables, decode_item(txn.pop(number, db=tables.items)).sha256)
        except KeeplineError:
            unreadable.append(position)
    for sha256 in [decode_waiting(value).sha256 for _, value in with_prefix(txn, tables.waiting, prefix)]:
        release_payload(txn, tables, sha256)
    for table in (tables.order, tables.edits, tables.ids, tables.waiting, tables.pieces):
        cursor = txn.cursor(db=table)
        while cursor.set_range(prefix) and cursor.key().startswith(prefix):
            cursor.delete()
    paths.remove_entries(txn, tables, ledger)
    spaces.remove_member(txn, tables, ledger)
    txn.delete(key, db=tables.sessions)
    return numbers, unreadable


def release_payload(txn: Transaction, tables: Tables, sha256: bytes) -> None:
    """Equal payloads are stored once, so one goes only with the last event that uses it."""
    if known := txn.get(sha256, db=tables.hashes):
        payload_id, users = PAIR.unpack(known)
        if users > 1:
            txn.put(sha256, PAIR.pack(payload_id, users - 1), db=tables.hashes)
        else:
            txn.delete(sha256, db=tables.hashes)
            txn.delete(NUMBER.pack(payload_id), db=tables.payloads)

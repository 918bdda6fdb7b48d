"""The table in which the gateway looks up a conversation that names no session.

It has the keys of each session's newest path and no older ones, so it grows with the sessions and shrinks with them.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.store.reader import read_ledger, with_prefix
from keepline.pipeline.store.tables import SCOPE_KEY_BYTES, Tables, Transaction, scope_key, short_hash
from keepline.schemas.limits import MAX_HEADER_BYTES

# Keys beside those of its path: of a session from which a value was erased, and of one whose new copy is not yet whole.
ERASED, BEING_COPIED = "erased", "being-copied"


def note_erasures(txn: Transaction, tables: Tables, ledger: Ledger) -> None:
    if ledger.erased or ledger.awaited:
        erased, being_copied = _entries(ledger, [ERASED, BEING_COPIED])
        txn.put(erased, b"", db=tables.paths)
        if ledger.head < ledger.awaited:
            txn.put(being_copied, b"", db=tables.paths)
        else:
            txn.delete(being_copied, db=tables.paths)


def remove_entries(txn: Transaction, tables: Tables, ledger: Ledger) -> None:
    for entry in _entries(ledger, [ERASED, BEING_COPIED, *ledger.path.split()]):
        txn.delete(entry, db=tables.paths)


def set_path(txn: Transaction, tables: Tables, ledger: Ledger, path: str) -> None:
    for entry in _entries(ledger, ledger.path.split()):
        txn.delete(entry, db=tables.paths)
    ledger.path = path[:MAX_HEADER_BYTES]
    for entry in _entries(ledger, ledger.path.split()):
        txn.put(entry, b"", db=tables.paths)


def sessions_with(txn: Transaction, tables: Tables, agent: str, key: str, most: int) -> list[Ledger]:
    entries = islice(with_prefix(txn, tables.paths, _prefix(agent, key)), most)
    return [ledger for entry, _ in entries if (ledger := read_ledger(txn, tables, entry[-SCOPE_KEY_BYTES:]))]


def _entries(ledger: Ledger, keys: Iterable[str]) -> Iterator[bytes]:
    return (_prefix(ledger.agent, key) + scope_key(ledger.scope) for key in keys)


def _prefix(agent: str, key: str) -> bytes:
    return short_hash(f"{agent} {key}")

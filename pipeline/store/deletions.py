"""What a store remembers of the sessions that it has dropped, so that a deletion outlives the loss of the log.

It holds no name and no text: only the hash of the session's names, as a tombstone does, and times.
"""

from collections.abc import Iterator

import msgspec

from keepline.pipeline.store.reader import Store, with_prefix
from keepline.pipeline.store.tables import Tables, Transaction, decoder, encode

_PREFIX = b"deleted:"
# A session's copies beyond this many are too old to be in the end of a log that has lost its tail.
_BEGINNINGS = 128


class Deletion(msgspec.Struct, array_like=True):
    # When the session was last forgotten or had a value erased, by the server's clock.
    time_ns: int = 0
    # When the log stored the first event of each copy that was dropped. It tells them from namesakes.
    began_ms: list[int] = []


_decode = decoder(Deletion, "the record of a deletion")


def note_deletion(txn: Transaction, tables: Tables, key: bytes, time_ns: int, began_ms: int = 0) -> None:
    stored = txn.get(_PREFIX + key, db=tables.meta)
    known = _decode(stored) if stored else Deletion()
    beginnings = [*known.began_ms, began_ms] if began_ms else known.began_ms
    txn.put(_PREFIX + key, encode(Deletion(max(known.time_ns, time_ns), beginnings[-_BEGINNINGS:])), db=tables.meta)


def deletions_in(store: Store) -> Iterator[tuple[bytes, Deletion]]:
    """Each with its session's scope key."""
    with store.files.read() as txn:
        stored = list(with_prefix(txn, store.files.tables.meta, _PREFIX))
    found = ((key.removeprefix(_PREFIX), _decode(value)) for key, value in stored)
    return ((key, deletion) for key, deletion in found if deletion.time_ns)

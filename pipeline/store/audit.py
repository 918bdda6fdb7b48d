"""Checking a store against itself: every record decodes, every payload has its hash, and the counts agree."""

from collections import Counter
from collections.abc import Callable, Iterator

from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import PAIR, Progress, damage_of
from keepline.schemas.errors import KeeplineError


class Audit:
    def __init__(self, store: Store) -> None:
        self.sessions = self.events = 0
        self._store = store
        self._uses: Counter[int] = Counter()

    def problems(self, report: Callable[[int, int], None]) -> Iterator[str]:
        try:
            before = self._store.progress()
            is_whole = True
            for ledger in self._store.ledgers():
                self.sessions += 1
                for problem in self._of_session(ledger, lambda: report(self.events, before.items)):
                    is_whole = False
                    yield f"{ledger.scope}: {problem}"
            if is_whole:
                yield from self._of_payloads(before)
        except KeeplineError as error:
            yield error.message

    def _of_session(self, ledger: Ledger, tick: Callable[[], None]) -> Iterator[str]:
        log, size, seq, readable = self._store.log(ledger), 0, 0, True
        for position in range(1, ledger.head + 1):
            self.events += 1
            tick()
            try:
                item = log.item(position)
                size += len(log.payload(item))
            except KeeplineError as error:
                if not self._store.is_current(ledger):
                    return
                readable = False
                yield f"ref {position}: {damage_of(error)}"
                continue
            if item.position != position or item.seq <= seq:
                yield f"ref {position}: its record is out of place"
            seq = item.seq
            self._uses[item.payload_id] += 1
        if readable and size != ledger.bytes:
            yield f"its events hold {size:,} bytes, but its record says {ledger.bytes:,}"
        log.edits()
        for waiting in self._store.waiting(ledger):
            self._uses[waiting.payload_id] += 1
            try:
                log.payload(waiting)
            except KeeplineError as error:
                yield f"sequence {waiting.seq}: {damage_of(error)}"

    def _of_payloads(self, before: Progress) -> Iterator[str]:
        """A wrong count would make `forget` leave a payload behind, or take one that is still in use."""
        tables = self._store.files.tables
        with self._store.files.read() as txn:
            counted = dict(map(PAIR.unpack, txn.cursor(db=tables.hashes).iternext(keys=False)))
            stored = txn.stat(tables.payloads)["entries"]
        # The counts of a store that was written meanwhile cannot be compared.
        if self._store.progress() == before and (counted != self._uses or stored != len(counted)):
            yield "the payloads' counts of use do not match the events"

"""A space's search index: one for all its sessions on a store, so that their number hardly slows a search.

Like a session's own, it has every event as it was published, and each search applies the edits. It is a database on
disk, to which any process adds. When one of its sessions is removed, the whole of it goes.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from keepline.pipeline.queries.reach import OwnBranch
from keepline.pipeline.queries.search_index import LENGTH, SEGMENT_BYTES, TEXT, Passages, joined
from keepline.pipeline.queries.search_window import Reachable, shown_in
from keepline.pipeline.session.allowance import Meter
from keepline.pipeline.session.tally import time_of
from keepline.pipeline.spaces.crossing import crossing_texts
from keepline.pipeline.spaces.members import Member, Space, SpaceStore
from keepline.pipeline.text.word_index import Numbers, WordIndex

# Raise it with any change to what the index holds, or to what crosses.
SPACE_INDEX_VERSION = 1
# Each chunk is some events of one session. The passages are numbered through all chunks in order.
_TABLE = """CREATE TABLE IF NOT EXISTS chunks (
    id INTEGER PRIMARY KEY, session INTEGER, revision INTEGER, last INTEGER, time INTEGER, texts BLOB, lengths BLOB)"""
_EVENTS_A_COMMIT = 512
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class StaleIndex(Exception):
    """It has a session that is no longer in the space as it was."""


@dataclass
class _IndexedSession:
    """What the index has of one session."""

    revision: int
    began_ms: int
    last: int = 0
    # The session's last edit and its last indexed event, when its texts were last checked against its edits.
    checked: tuple[int, int] = (0, 0)


class SpaceIndex:
    """One thread at a time may use it."""

    def __init__(self, store: SpaceStore, space: Space) -> None:
        self._store = store
        self._db, self.database_id = store.database(space)
        self.words = WordIndex(db=self._db)
        self._db.execute(_TABLE)
        self._sessions: dict[int, _IndexedSession] = {}
        self._chunks = 0
        self.texts, self.lengths = np.zeros(0, TEXT), np.zeros(0, LENGTH)
        # For each text: its session's number, and what `Reachable` says of it.
        self.sessions: Numbers = np.zeros(0, np.int64)
        self._places: Numbers = np.zeros(0, np.int64)
        self._titled = np.zeros(0, bool)

    @property
    def size(self) -> int:
        return self.words.size + 2 * self.texts.nbytes + self.lengths.nbytes + 300 * len(self._sessions)

    def catch_up(self, members: list[Member], meter: Meter) -> None:
        """Raises `LongWork` if much is missing, and `StaleIndex`."""
        self._load()
        while due := self._due(members):
            meter.check_behind(sum(member.head - self._last_of(member) for member in due))
            self._add(due)
            meter.check_time()

    @contextmanager
    def reading(self, members: list[Member]) -> Iterator[None]:
        """No other process adds passages meanwhile, whose numbers this one would not know."""
        with self._db:
            self._db.execute("BEGIN")
            self._load()
            self._due(members)
            yield

    def shown(self, members: list[Member], without: str) -> Reachable:
        """With nothing of the session whose handle is `without`."""
        for member in members:
            if member.last_edit and (indexed := self._sessions.get(member.number)):
                self._apply_edits(member, indexed)
        own = [member.number for member in members if member.handle == without]
        places = np.where(np.isin(self.sessions, own), 0, self._places)
        numbers = np.array(sorted(self._sessions), np.int64)
        began = np.array([self._sessions[number].began_ms for number in numbers.tolist()], np.int64)
        ranks = np.argsort(np.argsort(began, kind="stable"))[np.searchsorted(numbers, self.sessions)]
        return Reachable(places, self._titled, np.zeros(len(places), bool), ranks)

    def _apply_edits(self, member: Member, indexed: _IndexedSession) -> None:
        if indexed.checked != (member.last_edit, indexed.last):
            ledger, own = self._store.ledger_of(member), np.flatnonzero(self.sessions == member.number)
            shown = shown_in(OwnBranch(self._store.log(ledger), ledger.head), self.texts[own], 1, ledger.head)
            self._places[own], self._titled[own] = shown.places, shown.titled
            indexed.checked = (member.last_edit, indexed.last)

    def _last_of(self, member: Member) -> int:
        return indexed.last if (indexed := self._sessions.get(member.number)) else 0

    def _due(self, members: list[Member]) -> list[Member]:
        due, known = list[Member](), 0
        for member in members:
            indexed = self._sessions.get(member.number)
            known += indexed is not None and indexed.revision == member.revision
            if indexed is None or indexed.last < member.head:
                due.append(member)
        if known < len(self._sessions):
            raise StaleIndex
        return due

    def _add(self, due: list[Member]) -> None:
        """One commit's worth. If another process has added something meanwhile, this adds nothing."""
        chunks, passages, events, size = list[tuple[object, ...]](), list[tuple[str, str, str]](), 0, 0
        for member in due:
            log, first = self._store.log(self._store.ledger_of(member)), self._last_of(member) + 1
            own, times = Passages(), list[int]()
            for item in log.items(first, min(member.head, first + _EVENTS_A_COMMIT - 1)):
                passages += own.of(item, crossing_texts(item, log))
                times, events, size = [*times[:1], time_of(item)], events + 1, size + item.bytes
                last = item.position
                if size >= SEGMENT_BYTES:
                    break
            chunks.append((member.number, member.revision, last, min(times), *(one.tobytes() for one in own.arrays())))
            if events >= _EVENTS_A_COMMIT or size >= SEGMENT_BYTES:
                break
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if self._load():
                return
            self._db.executemany("INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?, ?, ?)", chunks)
            self.words.add(len(self.lengths), passages)
        self._load(are_own=True)

    def _load(self, are_own: bool = False) -> bool:
        """Take in the chunks that are new, and say whether there were any."""
        rows = self._db.execute("SELECT * FROM chunks WHERE id > ? ORDER BY id", (self._chunks,)).fetchall()
        if not rows:
            return False
        for _, number, revision, last, time, _, _ in rows:
            self._sessions.setdefault(number, _IndexedSession(revision, time)).last = last
        texts = np.frombuffer(b"".join(row[5] for row in rows), TEXT)
        owners = np.repeat([row[1] for row in rows], [len(row[5]) // TEXT.itemsize for row in rows])
        self.texts, self.sessions = joined([self.texts, texts]), np.concatenate([self.sessions, owners])
        self.lengths = np.concatenate([self.lengths, np.frombuffer(b"".join(row[6] for row in rows), LENGTH)])
        self._places = np.concatenate([self._places, texts["position"]])
        self._titled = np.concatenate([self._titled, np.ones(len(texts), bool)])
        self._chunks = rows[-1][0]
        if not are_own:
            self.words.forget_vocabulary()
        return True


def is_damage(error: sqlite3.Error) -> bool:
    """As opposed to a disk that is full or a lock that another process holds."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE

"""Snapshots: stores that nothing writes to again. One of a sharded deployment has a folder for each shard.

A snapshot gets its name only when it is whole, has been read back and is on the disk.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

import msgspec

from keepline.pipeline.store.audit import Audit
from keepline.pipeline.store.copying import copy_records
from keepline.pipeline.store.files import DATA, SNAPSHOT, StoreFiles, sync_folder
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError

_ATTEMPTS, _PAUSE_SECONDS = 30, 1.0
# Abandoned drafts are deleted by this name, in a folder that may hold other programs' files.
_DRAFT = ".keepline-partial-"


class Contents(msgspec.Struct):
    sessions: int
    events: int
    # When the log stored the newest of them, in Unix milliseconds.
    until_ms: int


class Draft:
    """A snapshot that is being written. It is named after the moment at which it was begun."""

    def __init__(self, path: Path, folder: Path, max_bytes: int) -> None:
        self.path, self._folder, self._max_bytes = path, folder, max_bytes
        self.stores: list[Contents] = []

    def place(self, shard: int | None) -> Path:
        return self._folder if shard is None else self._folder / f"shard-{shard}"

    def settled_at(self, shard: int | None) -> int | None:
        """How far its store has read the log. None while a session is being written anew, and so may be in part."""
        with StoreFiles(self.place(shard), write=False, max_bytes=self._max_bytes) as files:
            store = Store(files)
            is_settled = not any(one.is_half_written or one.holds_erased for one in store.ledgers())
            return store.progress().events.seq if is_settled and not store.awaits_a_copy() else None

    def seal(self, shard: int | None, report: Callable[[int, int], None]) -> None:
        folder = self.place(shard)
        with StoreFiles(folder, write=True, max_bytes=self._max_bytes) as files:
            store = Store(files)
            if problem := next(Audit(store).problems(report), None):
                raise KeeplineError("corrupt", f"no snapshot was written, because its source is damaged: {problem}")
            files.env.sync(True)
            totals, until_ms = store.totals(), store.progress().furthest.time_ns // 1_000_000
        self.stores.append(Contents(totals["sessions"], totals["events"] + totals["untagged"], until_ms))
        for path in folder.iterdir():
            if path.is_file() and path.name != DATA:
                path.unlink()
        with (folder / SNAPSHOT).open("wb") as file:
            file.write(msgspec.json.encode(self.stores[-1]))
            file.flush()
            os.fsync(file.fileno())
        sync_folder(folder)


@contextmanager
def new_snapshot(parent: Path, max_bytes: int) -> Iterator[Draft]:
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    while (path := parent / time.strftime("keepline-%Y%m%dT%H%M%SZ", time.gmtime())).exists():
        time.sleep(0.1)
    with _rid_of_abandoned_drafts(parent):
        folder = Path(mkdtemp(prefix=_DRAFT, dir=parent))
        try:
            yield Draft(path, folder, max_bytes)
            sync_folder(folder)
            folder.rename(path)
            sync_folder(parent)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _rid_of_abandoned_drafts(parent: Path) -> Iterator[None]:
    """A run that was killed leaves sessions in a hidden folder. Every run that is alive shares a lock on `parent`."""
    lock = os.open(parent, os.O_RDONLY)
    try:
        # Nothing is deleted while another run is alive, or on a file system that cannot tell.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for abandoned in parent.glob(f"{_DRAFT}*"):
                shutil.rmtree(abandoned)
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield
    finally:
        os.close(lock)


def attempts() -> Iterator[float]:
    """The pause before each attempt at a settled store. After the last it raises."""
    yield from (0, *[_PAUSE_SECONDS] * (_ATTEMPTS - 1))
    raise KeeplineError(
        "behind", "sessions keep being deleted or written anew. Let any erase, restore or reshard finish, and try again"
    )


def snapshot_of(source: StoreFiles, parent: Path, report: Callable[[int, int], None]) -> Draft:
    """The store as it is at one moment, whatever is written to it meanwhile."""
    with new_snapshot(parent, source.max_bytes) as draft:
        for pause in attempts():
            time.sleep(pause)
            source.follow()
            with StoreFiles(draft.place(None), write=True, max_bytes=source.max_bytes) as copy, source.read() as moment:
                copy_records(moment, source.tables, copy, lambda: None)
            if draft.settled_at(None) is not None:
                break
            # The free pages of this file would keep the value that is being erased.
            shutil.rmtree(draft.place(None))
        draft.seal(None, report)
    return draft


def is_snapshot(folder: Path) -> bool:
    return bool(_stores_in(folder))


def stores_of(snapshot: Path) -> list[Path]:
    if stores := _stores_in(snapshot):
        return stores
    newest = max(filter(is_snapshot, snapshot.glob("keepline-*")), default=None)
    hint = f". Name one in it, such as the newest, {newest}" if newest else "; a store goes after --store"
    raise KeeplineError("not_found", f"{snapshot} is not a snapshot{hint}")


def _stores_in(folder: Path) -> list[Path]:
    return sorted(mark.parent for pattern in (SNAPSHOT, f"shard-*/{SNAPSHOT}") for mark in folder.glob(pattern))

"""The record's snapshots and the search index on disk: a cache of files beside the store. A damaged one is ignored."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.store.files import shelf_folder
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import compress, decompress, scope_key, short_hash
from keepline.schemas.errors import KeeplineError

# An edit gives a position another snapshot. The one before stays too, for prompts of the past.
_MOST_VARIANTS = 2
_MAX_UNWRITTEN = 64
_RETRY_SECONDS = 60

logger = logging.getLogger("keepline")


def clear_shelves(folder: Path, keys: Iterable[bytes]) -> None:
    for key in keys:
        shutil.rmtree(folder / key.hex(), ignore_errors=True)


class DiskShelf:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._folder = shelf_folder(store.files.path)
        self._store_id = store.progress().store_id
        self._unwritten: dict[Path, tuple[Ledger, bytes]] = {}
        self._flushed = 0.0
        self.is_writable = True
        self._lock = threading.Lock()

    def load(self, ledger: Ledger, name: str, variant: str) -> bytes | None:
        path = self._path(ledger, name, variant)
        if unwritten := self._unwritten.get(path):
            return unwritten[1]
        try:
            return decompress(path.read_bytes(), "a snapshot of the record")
        except (OSError, KeeplineError):
            return None

    def save(self, ledger: Ledger, name: str, variant: str, snapshot: bytes) -> None:
        """Written by the next `flush`, unless the session has been removed by then."""
        with self._lock:
            self._unwritten[self._path(ledger, name, variant)] = (ledger, snapshot)
        if len(self._unwritten) > 2 * _MAX_UNWRITTEN:
            self.flush()

    def due(self, every_seconds: float) -> bool:
        return bool(self._unwritten) and time.monotonic() - self._flushed >= every_seconds

    def flush(self) -> None:
        with self._lock:
            unwritten, self._flushed = dict(self._unwritten), time.monotonic()
        failed = []
        for path, (ledger, snapshot) in unwritten.items():
            try:
                if self._is_current(ledger):
                    self._write(path, snapshot)
                # The externalizer clears a session's shelf as it removes the session, and may have just done so.
                if not self._is_current(ledger):
                    path.unlink(missing_ok=True)
                    with suppress(OSError):
                        path.parent.rmdir()
            except OSError as error:
                failed.append(path)
                cause = error.strerror
        with self._lock:
            # Without a disk, the newest stay in memory.
            for path in unwritten.keys() - failed[-_MAX_UNWRITTEN:]:
                self._unwritten.pop(path, None)
        self.is_writable = not failed
        if failed:
            self._flushed += _RETRY_SECONDS
            logger.warning("cannot write snapshots of the record to %s: %s", self._folder, cause)

    def _is_current(self, ledger: Ledger) -> bool:
        self._store.files.follow()
        with suppress(KeeplineError):
            return self._store.is_current(ledger)
        return False

    def _write(self, path: Path, snapshot: bytes) -> None:
        for folder in (self._folder, path.parent):
            folder.mkdir(mode=0o700, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        partial.write_bytes(compress(snapshot))
        partial.replace(path)
        # Another assembler may be tidying the same folder.
        with suppress(FileNotFoundError):
            variants = sorted(path.parent.glob(f"{path.stem}.*"), key=lambda file: file.stat().st_mtime)
            for oldest in variants[:-_MOST_VARIANTS]:
                oldest.unlink()

    def _path(self, ledger: Ledger, name: str, variant: str) -> Path:
        return (
            self._folder / scope_key(ledger.scope).hex() / f"{name}.{short_hash(f'{self._store_id} {variant}').hex()}"
        )

"""Saved views, so that a cold session does not fold its whole history again.

They are a cache beside the store: one file a view, replaced atomically. A damaged or missing one is ignored.
"""

import logging
import os
import shutil
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from keepline.pipeline.store.files import checkpoint_folder
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import compress, decompress, scope_key, short_hash
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope

_MAX_A_SESSION = 8
_MAX_UNWRITTEN = 256

log = logging.getLogger("keepline")


def remove_checkpoints(folder: Path, keys: Iterable[bytes]) -> None:
    for key in keys:
        shutil.rmtree(folder / key.hex(), ignore_errors=True)


class _Saved(NamedTuple):
    scope: Scope
    number: int
    view: bytes


class Checkpoints:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._folder = checkpoint_folder(store.files.path)
        self._store_id = store.progress().store_id
        self._unwritten: dict[Path, _Saved] = {}
        self._flushed = 0.0
        self._lock = threading.Lock()

    def load(self, scope: Scope, name: str) -> bytes | None:
        path = self._path(scope, name)
        if unwritten := self._unwritten.get(path):
            return unwritten.view
        try:
            return decompress(path.read_bytes(), "a checkpoint")
        except (OSError, KeeplineError):
            return None

    def save(self, scope: Scope, number: int, name: str, view: bytes) -> None:
        """Written by the next `flush`, unless the session with this `number` has been removed by then."""
        with self._lock:
            self._unwritten[self._path(scope, name)] = _Saved(scope, number, view)
            crowded = len(self._unwritten) > _MAX_UNWRITTEN
        if crowded:
            self.flush()

    def due(self, every_seconds: float) -> bool:
        return bool(self._unwritten) and time.monotonic() - self._flushed >= every_seconds

    def flush(self) -> None:
        with self._lock:
            unwritten, self._unwritten, self._flushed = self._unwritten, {}, time.monotonic()
        try:
            for path, saved in unwritten.items():
                if self._is_current(saved):
                    self._write(path, saved.view)
                # The externalizer removes a session's checkpoints as it removes the session, and may have just done so.
                if not self._is_current(saved):
                    path.unlink(missing_ok=True)
                    with suppress(OSError):
                        path.parent.rmdir()
        except OSError as error:
            log.warning("cannot write checkpoints to %s: %s", self._folder, error.strerror)

    def _is_current(self, saved: _Saved) -> bool:
        self._store.files.follow()
        with suppress(KeeplineError):
            ledger = self._store.ledger(saved.scope)
            return ledger is not None and ledger.number == saved.number
        return False

    def _write(self, path: Path, view: bytes) -> None:
        for folder in (self._folder, path.parent):
            folder.mkdir(mode=0o700, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        partial.write_bytes(compress(view))
        partial.replace(path)
        # Another assembler may be tidying the same folder.
        with suppress(FileNotFoundError):
            for oldest in sorted(path.parent.iterdir(), key=lambda file: file.stat().st_mtime)[:-_MAX_A_SESSION]:
                oldest.unlink()

    def _path(self, scope: Scope, name: str) -> Path:
        return self._folder / scope_key(scope).hex() / short_hash(f"{self._store_id} {name}").hex()

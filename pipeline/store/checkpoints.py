"""Saved views, so that a cold session does not fold its whole history again.

They are a cache beside the store: one file a view, replaced atomically. A damaged or missing one is ignored.
"""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from keepline.pipeline.store import layout
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope

_MAX_A_SESSION = 8
_MAX_UNWRITTEN = 256

log = logging.getLogger("keepline")


def checkpoint_folder(store: Path) -> Path:
    return store / "views"


def remove_checkpoints(folder: Path, key: bytes) -> None:
    shutil.rmtree(folder / key.hex(), ignore_errors=True)


class Checkpoints:
    def __init__(self, folder: Path, store_id: str) -> None:
        self._folder = folder
        self._store_id = store_id
        self._unwritten: dict[Path, bytes] = {}
        self._flushed = 0.0
        self._lock = threading.Lock()

    def load(self, scope: Scope, name: str) -> bytes | None:
        path = self._path(scope, name)
        if unwritten := self._unwritten.get(path):
            return unwritten
        try:
            return layout.decompress(path.read_bytes(), "a checkpoint")
        except (OSError, KeeplineError):
            return None

    def save(self, scope: Scope, name: str, view: bytes) -> None:
        """Written by the next `flush`."""
        with self._lock:
            self._unwritten[self._path(scope, name)] = view
            crowded = len(self._unwritten) > _MAX_UNWRITTEN
        if crowded:
            self.flush()

    def keep_only(self, is_stored: Callable[[bytes], bool]) -> None:
        """Remove what is saved of sessions that were forgotten. `is_stored` takes a scope key."""
        with self._lock:
            self._unwritten = {
                path: view for path, view in self._unwritten.items() if is_stored(bytes.fromhex(path.parent.name))
            }
        for folder in self._folder.glob("[0-9a-f]" * 2 * layout.SCOPE_KEY_BYTES):
            if not is_stored(key := bytes.fromhex(folder.name)):
                remove_checkpoints(self._folder, key)

    def due(self, every_seconds: float) -> bool:
        return bool(self._unwritten) and time.monotonic() - self._flushed >= every_seconds

    def flush(self) -> None:
        with self._lock:
            unwritten, self._unwritten, self._flushed = self._unwritten, {}, time.monotonic()
        try:
            for path, view in unwritten.items():
                self._write(path, view)
        except OSError as error:
            log.warning("cannot write checkpoints to %s: %s", self._folder, error.strerror)

    def _write(self, path: Path, view: bytes) -> None:
        for folder in (self._folder, path.parent):
            folder.mkdir(mode=0o700, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        partial.write_bytes(layout.compress(view))
        partial.replace(path)
        # Another assembler may be tidying the same folder.
        with suppress(FileNotFoundError):
            for oldest in sorted(path.parent.iterdir(), key=lambda file: file.stat().st_mtime)[:-_MAX_A_SESSION]:
                oldest.unlink()

    def _path(self, scope: Scope, name: str) -> Path:
        return self._folder / layout.scope_key(scope).hex() / layout.short_hash(f"{self._store_id} {name}").hex()

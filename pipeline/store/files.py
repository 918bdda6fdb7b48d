"""Opening a store's files."""

import os
import secrets
from pathlib import Path

import lmdb

from keepline.pipeline.store import layout
from keepline.pipeline.store.layout import NUMBER, STORE_VERSION, Progress, Tables, Transaction
from keepline.pipeline.store.locks import lock_folder
from keepline.schemas.errors import KeeplineError

# Address space, not disk: the file holds only the pages in use.
DEFAULT_MAX_BYTES = 1 << 40
_MAX_READERS = 1024


class StoreFiles:
    """A store's LMDB environment. LMDB allows one in a process: share it, and never open its files another way."""

    def __init__(self, path: Path, *, write: bool, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.path = path
        busy = f"another process is writing the store in {path}"
        self._lock = lock_folder(path, "writer.lock", busy) if write else None
        try:
            self.env = _open_environment(path, write, max_bytes)
        except BaseException:
            self._release_lock()
            raise
        try:
            self.tables = self._open_tables(write)
            self._inode = (path / "data.mdb").stat().st_ino
        except BaseException:
            self.close()
            raise

    def read(self) -> Transaction:
        try:
            return self.env.begin()
        except lmdb.MapResizedError:
            self.env.set_mapsize(0)
            return self.env.begin()

    def was_replaced(self) -> bool:
        try:
            return (self.path / "data.mdb").stat().st_ino != self._inode
        except FileNotFoundError:
            return True

    def close(self) -> None:
        self.env.close()
        self._release_lock()

    def _release_lock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _open_tables(self, write: bool) -> Tables:
        try:
            if write:
                self._initialise()
            self._check_version()
            return Tables(*(self.env.open_db(name.encode(), create=False) for name in Tables._fields))
        except lmdb.NotFoundError:
            raise _no_store(self.path) from None
        except lmdb.Error as error:
            raise layout.damaged(str(error)) from None

    def _initialise(self) -> None:
        with self.env.begin(write=True) as txn:
            meta = self.env.open_db(b"meta", txn=txn)
            if txn.get(layout.VERSION_KEY, db=meta) is None:
                for name in Tables._fields:
                    self.env.open_db(name.encode(), txn=txn)
                txn.put(layout.VERSION_KEY, NUMBER.pack(STORE_VERSION), db=meta)
                txn.put(layout.PROGRESS_KEY, layout.encode(Progress(secrets.token_hex(8))), db=meta)

    def _check_version(self) -> None:
        meta = self.env.open_db(b"meta", create=False)
        with self.read() as txn:
            stored = txn.get(layout.VERSION_KEY, db=meta)
        if stored is None or len(stored) != NUMBER.size:
            raise layout.damaged("it has no format version")
        (version,) = NUMBER.unpack(stored)
        if version > STORE_VERSION:
            raise KeeplineError(
                "unsupported_version",
                f"the store in {self.path} has format {version}; this keepline reads up to {STORE_VERSION}. Upgrade it",
            )


def _open_environment(path: Path, write: bool, max_bytes: int) -> lmdb.Environment:
    if not write and not (path / "data.mdb").exists():
        raise _no_store(path)
    try:
        # Without metasync a power cut can undo the last commit, which the log then supplies, but never tears one.
        return lmdb.open(
            str(path),
            map_size=max_bytes,
            max_dbs=len(Tables._fields),
            max_readers=_MAX_READERS,
            readonly=not write,
            create=False,
            metasync=False,
            readahead=False,
            mode=0o600,
        )
    except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.VersionMismatchError) as error:
        raise layout.damaged(str(error)) from None
    except lmdb.Error as error:
        raise KeeplineError("unavailable", f"cannot open the store: {error}") from None


def _no_store(path: Path) -> KeeplineError:
    return KeeplineError("not_found", f"there is no store in {path}")

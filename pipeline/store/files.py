"""Opening a store's files."""

import fcntl
import os
import secrets
import shutil
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import lmdb

from keepline.pipeline.store.tables import (
    NUMBER,
    PROGRESS_KEY,
    STORE_VERSION,
    TABLE_NAMES,
    VERSION_KEY,
    Progress,
    Tables,
    Transaction,
    damaged,
    encode,
)
from keepline.schemas.errors import KeeplineError, bad_request

# Address space, not disk: the file holds only the pages in use.
DEFAULT_MAX_BYTES = 1 << 40
_MAX_READERS = 1024
_RESIZE_SECONDS = 5
_WALK = (
    "import lmdb, os, resource, sys; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
    "lmdb.open(sys.argv[1], readonly=True).copyfd(os.open(os.devnull, os.O_WRONLY), compact=True)"
)
DATA = "data.mdb"
# A store with this file beside it is never written.
SNAPSHOT = "snapshot.json"
# Lists the inodes of the data files that were equal copies of each other, the newest last.
_COPIES, _COPIES_LISTED = "copies", 4096
DAMAGE = (
    lmdb.CorruptedError,
    lmdb.PageNotFoundError,
    lmdb.PanicError,
    lmdb.BadTxnError,
    lmdb.KeyExistsError,
    struct.error,
)


class StoreFiles:
    """A store's LMDB environment. LMDB allows one in a process: share it, and never open its files another way."""

    def __init__(self, path: Path, *, write: bool, max_bytes: int = DEFAULT_MAX_BYTES, alone: bool = True) -> None:
        """A writer that is not `alone` may change single sessions beside the one that follows the streams."""
        self.path, self.max_bytes, self._writes = path, max_bytes, write
        self._open = _OpenTransactions()
        if not write and not (path / DATA).exists():
            raise _no_store(path)
        with ExitStack() as undo:
            if write:
                refuse_snapshot(path)
                busy = f"another process is writing the store in {path}"
                undo.callback(os.close, lock_folder(path, "writer.lock", busy) if alone else lock_repairs(path))
            with _folder_held(path, fcntl.LOCK_SH):
                self._open_file()
                undo.callback(lambda: self.env.close())
                _check_length(self.env, path)
            self.tables = self._open_tables(write)
            self._undo = undo.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self) -> "_Reading":
        return _Reading(self._begin(write=False), self._open)

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        txn = self._begin(write=True)
        try:
            with txn:
                yield txn
        finally:
            self._open.leave()

    def _begin(self, write: bool) -> Transaction:
        while True:
            self._open.enter()
            try:
                return self.env.begin(write=write)
            except BaseException as error:
                self._open.leave()
                if not isinstance(error, lmdb.MapResizedError):
                    raise
            # A writer with a larger store.max_bytes has grown the file past this process's map.
            with self._open.none():
                self.env.set_mapsize(0)

    def was_replaced(self) -> bool:
        """Whether the store was deleted, or another put in its place. An equal copy is followed, and does not count."""
        self.follow()
        own, now = self._inode, self._inode_on_disk()
        return now != own and not {str(now), str(own)} <= set(self._copies())

    def follow(self) -> None:
        """Change over to the equal copy that has taken the file's place, if one has."""
        if self._inode_on_disk() != self._inode:
            # If a long read is under way, the next call does it.
            with suppress(KeeplineError), _folder_held(self.path, fcntl.LOCK_SH), self._open.none():
                if self._has_a_copy():
                    self.env.close()
                    self._open_again()

    def exchange_for(self, copy: "StoreFiles") -> None:
        """For the writer: close an equal copy, and put it in this store's place."""
        copy.env.sync(True)
        copy.close()
        with _folder_held(self.path, fcntl.LOCK_EX), self._open.none():
            if self._inode_on_disk() != self._inode:
                raise KeeplineError("unavailable", f"the store in {self.path} was deleted or replaced")
            earlier = self._copies() if str(self._inode) in self._copies() else [str(self._inode)]
            listed = copy.path / _COPIES
            listed.write_text(" ".join([*earlier[-_COPIES_LISTED:], str(copy._inode)]))
            listed.replace(self.path / _COPIES)
            self.env.close()
            try:
                _move_file(copy.path, self.path)
            finally:
                self._open_again()

    def bytes_used(self) -> int:
        with self.read() as txn:
            sizes = [txn.stat(getattr(self.tables, name)) for name in TABLE_NAMES]
        return sum(one["psize"] * (one["branch_pages"] + one["leaf_pages"] + one["overflow_pages"]) for one in sizes)

    def close(self) -> None:
        self._undo.close()

    def _open_file(self) -> None:
        self.env = _open_environment(self.path, self._writes, self.max_bytes)
        self._inode = (self.path / DATA).stat().st_ino

    def _open_again(self) -> None:
        """Readers and logs hold `tables`, so that stays the same object."""
        self._open_file()
        for name in TABLE_NAMES:
            setattr(self.tables, name, self.env.open_db(name.encode(), create=False))

    def _inode_on_disk(self) -> int | None:
        try:
            return (self.path / DATA).stat().st_ino
        except FileNotFoundError:
            return None

    def _copies(self) -> list[str]:
        try:
            return (self.path / _COPIES).read_text().split()
        except FileNotFoundError:
            return []

    def _has_a_copy(self) -> bool:
        now = self._inode_on_disk()
        return now != self._inode and {str(now), str(self._inode)} <= set(self._copies())

    def _open_tables(self, write: bool) -> Tables:
        try:
            if write:
                self._initialise()
            self.version = self._checked_version()
            # A store of version 1 lacks the last table until a writer opens it.
            names = TABLE_NAMES if write or self.version > 1 else TABLE_NAMES[:-1]
            return Tables(*(self.env.open_db(name.encode(), create=False) for name in names))
        except lmdb.NotFoundError:
            raise _no_store(self.path) from None
        except (lmdb.MapFullError, lmdb.DiskError) as error:
            raise KeeplineError("full", f"there is no room for a store in {self.path}: {error}") from None
        except lmdb.Error as error:
            raise damaged(str(error)) from None

    def _initialise(self) -> None:
        with self.env.begin(write=True) as txn:
            meta = self.env.open_db(b"meta", txn=txn)
            version = txn.get(VERSION_KEY, db=meta)
            if version in (None, NUMBER.pack(1)):
                for name in TABLE_NAMES:
                    self.env.open_db(name.encode(), txn=txn)
            if version is None:
                txn.put(VERSION_KEY, NUMBER.pack(STORE_VERSION), db=meta)
                txn.put(PROGRESS_KEY, encode(Progress(secrets.token_hex(8))), db=meta)

    def _checked_version(self) -> int:
        meta = self.env.open_db(b"meta", create=False)
        with self.read() as txn:
            stored = txn.get(VERSION_KEY, db=meta)
        if stored is None or len(stored) != NUMBER.size:
            raise damaged("it has no format version")
        (version,) = NUMBER.unpack(stored)
        if version > STORE_VERSION:
            raise KeeplineError(
                "unsupported_version",
                f"the store in {self.path} has format {version}; this keepline reads up to {STORE_VERSION}. Upgrade it",
            )
        return int(version)


class _OpenTransactions:
    """Counts them, because growing the map or changing files invalidates every open one, in any thread."""

    def __init__(self) -> None:
        self._count = 0
        self._lock = threading.Lock()

    def enter(self) -> None:
        with self._lock:
            self._count += 1

    def leave(self) -> None:
        with self._lock:
            self._count -= 1

    @contextmanager
    def none(self) -> Iterator[None]:
        """Waits until all have ended. No new one can begin until the block is left."""
        deadline = time.monotonic() + _RESIZE_SECONDS
        while time.monotonic() < deadline:
            with self._lock:
                if not self._count:
                    yield
                    return
            time.sleep(0.001)
        raise KeeplineError("behind", "the store has changed, and a long read keeps this process from following it")


class _Reading:
    """A read transaction in which a damaged page gives keepline's own error."""

    __slots__ = ("_open", "_txn")

    def __init__(self, txn: Transaction, open_transactions: _OpenTransactions) -> None:
        self._txn, self._open = txn, open_transactions

    def __enter__(self) -> Transaction:
        return self._txn

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._txn.abort()
        self._open.leave()
        if isinstance(error, DAMAGE):
            raise damaged(str(error)) from None


def refuse_snapshot(path: Path) -> None:
    if (path / SNAPSHOT).exists():
        raise bad_request(f"{path} is a snapshot, which is never changed. Give it to `keepline restore`")


def shelf_folder(store: Path) -> Path:
    """Earlier versions kept a session's text here too, so the name stays, and `forget` reaches both."""
    return store / "views"


def move_store(source: Path, target: Path) -> None:
    """Put a closed store in another's place. Workers that hold the old one notice, and start again."""
    with _folder_held(target, fcntl.LOCK_EX):
        (target / _COPIES).unlink(missing_ok=True)
        _move_file(source, target)
    for folder in (source, shelf_folder(target)):
        shutil.rmtree(folder, ignore_errors=True)


def _move_file(source: Path, target: Path) -> None:
    # LMDB's lock file describes one data file, and must not outlive it.
    (target / "lock.mdb").unlink(missing_ok=True)
    (source / DATA).replace(target / DATA)
    sync_folder(target)


def sync_folder(folder: Path) -> None:
    """Put the names of its files on the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _folder_held(path: Path, mode: int) -> Iterator[None]:
    """Nobody opens a store's two files while they are being exchanged."""
    try:
        folder = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(folder, mode)
            yield
        finally:
            os.close(folder)
    except FileNotFoundError:
        raise _no_store(path) from None
    except OSError as error:
        raise KeeplineError("unavailable", f"cannot open the store in {path}: {error.strerror}") from None


def _open_environment(path: Path, write: bool, max_bytes: int) -> lmdb.Environment:
    # A writer that has just created the file has yet to fill it.
    if not write and not (path / DATA).stat().st_size:
        raise _no_store(path)
    try:
        # Without metasync a power cut can undo the last commit, which the log then supplies, but never tears one.
        return lmdb.open(
            str(path),
            map_size=max_bytes,
            max_dbs=len(TABLE_NAMES),
            max_readers=_MAX_READERS,
            readonly=not write,
            create=False,
            # A snapshot has no writer, and its folder may be write-protected.
            lock=not (path / SNAPSHOT).exists(),
            metasync=False,
            readahead=False,
            mode=0o600,
        )
    except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.VersionMismatchError) as error:
        raise damaged(str(error)) from None
    except lmdb.Error as error:
        raise KeeplineError("unavailable", f"cannot open the store: {error}") from None


def _check_length(env: lmdb.Environment, path: Path) -> None:
    """Reading past the end of a file that was cut short kills the process, with no word of why.

    A sound file may lack unused pages at its end, so another process tries to read all the used ones.
    """
    if (env.info()["last_pgno"] + 1) * env.stat()["psize"] > (path / DATA).stat().st_size:
        walk = subprocess.run([sys.executable, "-P", "-c", _WALK, str(path)], capture_output=True, check=False)
        if walk.returncode:
            raise damaged(f"{path / DATA} is cut short")


def _no_store(path: Path) -> KeeplineError:
    hint = f"; did you mean {path / 'store'}?" if (path / "store" / DATA).exists() else ""
    return KeeplineError("not_found", f"there is no store in {path}{hint}")


def lock_repairs(store: Path) -> int:
    """Held while single sessions are written beside the externalizer, and while the store is being copied."""
    return lock_folder(store, "repair.lock", f"another process is repairing or copying the store in {store}")


def lock_folder(folder: Path, name: str, when_busy: str) -> int:
    """Create `folder`, private to its owner, and lock it until the returned descriptor is closed."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(folder / name, os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        raise KeeplineError("unavailable", f"cannot write to {folder}: {error.strerror}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise KeeplineError("conflict", when_busy) from None
    return lock

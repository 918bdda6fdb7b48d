"""One process to a data folder."""

import fcntl
import os
from pathlib import Path

from keepline.schemas.errors import KeeplineError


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

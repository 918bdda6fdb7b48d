"""Folders that hold users' text are closed to everyone but their owner."""

import os
from pathlib import Path

from keepline.schemas.errors import KeeplineError


def make_private(folder: Path, *, create: bool = True) -> None:
    """Only the folder changes: opening a live store's files would drop its locks."""
    try:
        if create:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A folder of another owner, such as the root of a volume, is that owner's to close.
        if folder.is_dir() and folder.stat().st_uid == os.geteuid():
            folder.chmod(0o700)
    except OSError as error:
        raise KeeplineError("unavailable", f"cannot make {folder} a private folder: {error.strerror}") from None

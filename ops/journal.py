"""Where `restore` and `reshard` keep what is, for a moment, whole nowhere else. An interruption then loses nothing."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from keepline.pipeline.session.intake import LoggedEvent
from keepline.pipeline.store.files import sync_folder
from keepline.pipeline.store.tables import compress, decompress, encode, scope_key
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope


class SavedSession(NamedTuple):
    scope: Scope
    events: list[LoggedEvent]
    # When the name was last forgotten, as far as the log showed. The events came after that.
    forgotten_at: int = 0


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def scopes(self) -> Iterator[Scope]:
        return (self._read(path).scope for path in self._folder.glob("*.session"))

    def load(self, scope: Scope) -> SavedSession | None:
        return self._read(path) if (path := self._path(scope)).exists() else None

    def remove(self, scope: Scope) -> None:
        self._path(scope).unlink(missing_ok=True)

    def close(self) -> None:
        with suppress(OSError):
            self._folder.rmdir()

    def save(self, session: SavedSession) -> None:
        """Returns only when the file and its name are on the disk, and it has been read back."""
        path = self._path(session.scope)
        partial, content = path.with_suffix(".partial"), compress(encode(session))
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if partial.read_bytes() != content:
                raise KeeplineError("corrupt", f"{partial} does not read back as it was written")
            partial.replace(path)
            sync_folder(self._folder)
        except OSError as error:
            raise KeeplineError("unavailable", f"cannot write to {self._folder}: {error.strerror}") from None

    def _read(self, path: Path) -> SavedSession:
        return msgspec.msgpack.decode(decompress(path.read_bytes(), str(path)), type=SavedSession)

    def _path(self, scope: Scope) -> Path:
        return self._folder / f"{scope_key(scope).hex()}.session"

"""Faults of a disk: no room left, and what a power cut does to the end of a file."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from keepline.schemas.errors import KeeplineError

_MOUNT = 'mount -t tmpfs -o "size=$2,mode=700" tmpfs "$1" && echo mounted && read _'
_MOST_DAMAGED_BYTES = 64 * 1024


class PrivateDisk:
    """A tmpfs on `folder`, in a mount namespace of its own. It is gone after `close`, or when this process ends.

    Only processes started through `command` see it there. It needs Linux, and a kernel that allows user namespaces.
    """

    def __init__(self, folder: Path, size: int | str = "50%") -> None:
        if not (shutil.which("unshare") and shutil.which("nsenter")):
            raise KeeplineError("unavailable", "cannot make a private disk without unshare and nsenter")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder, self._size = folder.absolute(), size
        unshare = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", _MOUNT, "sh", self.folder, str(size)]
        self._holder = subprocess.Popen(
            list(map(str, unshare)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        assert self._holder.stdout
        if (said := self._holder.stdout.readline().strip()) != "mounted":
            self.close()
            raise KeeplineError("unavailable", f"cannot make a private disk: {said}")

    def close(self) -> None:
        self._holder.communicate()

    def command(self, command: Sequence[str]) -> list[str]:
        return ["nsenter", f"--target={self._holder.pid}", "--user", "--mount", "--preserve-credentials", *command]

    def from_outside(self, path: Path) -> Path:
        return Path(f"/proc/{self._holder.pid}/root{path.absolute()}")

    def fill(self) -> None:
        """By shrinking the disk to what it holds, which takes no memory. That fails if a write comes between."""
        spare = 0
        while not self._resize(shutil.disk_usage(self.from_outside(self.folder)).used + spare):
            if (spare := spare + 65536) > 1 << 24:
                raise KeeplineError("unavailable", "cannot shrink the private disk")

    def make_room(self) -> None:
        if not self._resize(self._size):
            raise KeeplineError("unavailable", "cannot enlarge the private disk")

    def _resize(self, size: int | str) -> bool:
        remount = self.command(["mount", "--options-mode=ignore", "-o", f"remount,size={size}", str(self.folder)])
        return subprocess.run(remount, capture_output=True, check=False).returncode == 0


def damage_tail(server_folder: Path, stream: str, *, zeroed: bool) -> None:
    """Lose the end of a stream's newest file, from the middle of a message on. A zeroed file keeps its size."""
    blocks = (path for path in server_folder.glob(f"jetstream/*/streams/{stream}/msgs/*.blk") if path.stat().st_size)
    newest = max(blocks, key=lambda path: int(path.stem))
    size = newest.stat().st_size
    os.truncate(newest, size - min(size // 2, _MOST_DAMAGED_BYTES) | 1)
    if zeroed:
        os.truncate(newest, size)

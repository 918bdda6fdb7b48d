"""What a process uses, from Linux's /proc."""

import os
from collections.abc import Mapping
from pathlib import Path

_PROC = Path("/proc")


def can_be_watched() -> bool:
    return (_PROC / "self" / "status").exists()


def anonymous_bytes(pid: int) -> int:
    """Resident or swapped out. The store's mapped pages are not anonymous: the kernel can drop them."""
    lines = (_PROC / str(pid) / "status").read_text(errors="replace").splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(("RssAnon:", "VmSwap:")))


def cpu_seconds(pids: Mapping[str, int]) -> dict[str, float]:
    """User and system time so far, of the processes that can be read."""
    used = {}
    for name, pid in pids.items():
        try:
            fields = (_PROC / str(pid) / "stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            continue
        used[name] = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return used

"""The nats-server of a local stack: finding it, configuring it, and telling when it needs a restart."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

from keepline.bus.access import Access
from keepline.bus.connection import OLDEST_SERVER
from keepline.schemas.errors import KeeplineError
from keepline.workers.settings import ServerSettings

SERVER = "nats-server"

# Where Debian puts the server, which is on root's PATH only.
_SYSTEM_FOLDER = "/usr/sbin"
# Free space below which the disk counts as full, and from which it has room again.
_FULL_BYTES, _ROOM_BYTES = 2 * 1024 * 1024, 4 * 1024 * 1024
# From the start of a line, since the log also quotes the names that clients give.
_WRITE_FAILED = re.compile(rb"^\[\d+\] \S+ \S+ \[ERR\] JetStream failed to store a msg", re.MULTILINE)


def find_nats_server() -> str:
    """The first that is recent enough, starting beside keepline's own command."""
    folders, unfit = [sysconfig.get_path("scripts"), *os.get_exec_path(), _SYSTEM_FOLDER], ""
    for found in filter(None, (shutil.which(SERVER, path=folder) for folder in folders)):
        said = subprocess.run([found, "--version"], capture_output=True, text=True, errors="replace").stdout
        version = said.strip().rpartition(" ")[2]
        if tuple(map(int, re.findall(r"\d+", version))) >= OLDEST_SERVER:
            return found
        unfit = unfit or (f"{found} is {version}" if version else f"{found} does not run")
    remedy = f"In keepline's clone, run `scripts/get-nats-server {folders[0]}`"
    raise KeeplineError(
        "unavailable", f"keepline needs nats-server 2.11 or later, and {unfit or 'found none'}. {remedy}"
    )


def shared_config(settings: ServerSettings, jetstream: str) -> str:
    """What every server that keepline configures has. `jetstream` is the rest of that block."""
    return (
        f'jetstream {{ sync_interval: "{settings.sync_interval}", {jetstream} }}\n'
        # These pings take a frozen assembler out of its queue group before a client's first retry.
        f'ping_interval: "{settings.ping_interval}"\nping_max: 3\n'
    )


class LocalServer:
    """A server that meets a full disk stores nothing more until it is restarted, and answers no publisher.

    So while there is no room it runs with a limit that it is already past, and refuses events with an error.
    """

    def __init__(self, folder: Path, output: Path, settings: ServerSettings, *, may_refuse: bool) -> None:
        self._binary = find_nats_server()
        self._folder, self._output, self._settings, self._may_refuse = folder, output, settings, may_refuse
        self._refuses_events = False
        self._output_read = 0

    def command(self, host: str, port: int, access: Access, mappings: str) -> list[str]:
        self._refuses_events = self._is_short_of_room()
        self._output_read = self._output.stat().st_size if self._output.exists() else 0
        # Left alone, it would use only three quarters of the disk.
        room = 1 if self._refuses_events else shutil.disk_usage(self._folder).total
        text = shared_config(self._settings, f"max_file_store: {room}") + mappings
        if access.user or access.token:
            # In a file, since any user can read a command line.
            names = ("user", "password") if access.user else ("token",)
            fields = ", ".join(f"{name}: {json.dumps(getattr(access, name), ensure_ascii=False)}" for name in names)
            text += f"authorization {{ {fields} }}\n"
        config = self._folder / "server.conf"
        # Writing it anew could fail on a full disk, where the server can still be read from.
        if not config.exists() or config.read_bytes() != text.encode():
            config.write_bytes(text.encode())
        return [self._binary, "-js", "-sd", str(self._folder), "-a", host, "-p", str(port), "-c", str(config)]

    def reason_to_restart(self) -> str:
        """Only the disk's free space and the server's own word count. Silence does not, since it may just be slow."""
        if self._is_short_of_room() != self._refuses_events:
            return "the disk has room" if self._refuses_events else "the disk is full"
        with suppress(FileNotFoundError), self._output.open("rb") as file:
            file.seek(min(self._output_read, self._output.stat().st_size))
            lines = file.read()
            self._output_read = file.tell() - len(lines.rpartition(b"\n")[2])
            if _WRITE_FAILED.search(lines):
                return "nats-server could not write to its disk"
        return ""

    def _is_short_of_room(self) -> bool:
        least = _ROOM_BYTES if self._refuses_events else _FULL_BYTES
        return self._may_refuse and shutil.disk_usage(self._folder).free < least

"""A whole keepline on one machine: nats-server on loopback and the workers, supervised."""

import os
import shutil
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from keepline.client import BlockingClient
from keepline.pipeline.store.locks import lock_folder
from keepline.schemas.errors import KeeplineError
from keepline.workers.settings import Settings, load_settings
from keepline.workers.supervisor import Supervisor

WORKERS = ("classifier", "externalizer", "assembler")
SERVER = "nats-server"

_HOST = "127.0.0.1"
_START_SECONDS = 120


def find_nats_server() -> str:
    found = shutil.which(SERVER, path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))
    if not found:
        raise KeeplineError(
            "unavailable",
            "nats-server is not on PATH or in /usr/sbin. "
            "Install it with `sudo apt-get install nats-server` or `brew install nats-server`",
        )
    return found


def claim_port(port: int = 0) -> int:
    """`port` if it is free, or any free one for 0."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((_HOST, port))
        except OSError as error:
            raise KeeplineError("conflict", f"cannot listen on port {port}: {error.strerror}") from None
        return int(probe.getsockname()[1])


def workers_for(settings: Settings) -> tuple[str, ...]:
    # The workers' own imports are slow, and most commands need none of them.
    from keepline.workers.roles import ROLES

    return tuple(role for role in ROLES if not settings.missing_for(role))


class Stack:
    """`with Stack(data) as stack:` serves at `stack.url`. `environment` adds KEEPLINE_* settings for the workers."""

    def __init__(
        self, data: Path, port: int = 0, *, environment: Mapping[str, str] | None = None, log_to_files: bool = True
    ) -> None:
        self._binary = find_nats_server()
        self.data = data.absolute()
        self.store = self.data / "store"
        self.port = claim_port(port)
        self.url = f"nats://{_HOST}:{self.port}"
        self._environment = {**os.environ, **(environment or {})}
        self._log_to_files = log_to_files
        self._settings = load_settings(environment=self._environment)
        self.workers = workers_for(self._settings)

    def __enter__(self) -> Self:
        self._lock = lock_folder(self.data, "up.lock", f"another keepline is running in {self.data}")
        for name in ("nats", "logs"):
            (self.data / name).mkdir(mode=0o700, exist_ok=True)
        self.supervisor = Supervisor()
        try:
            self.start(SERVER, *self.workers)
            self.wait_until_serving()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(*self.workers)
        self.supervisor.close()
        os.close(self._lock)

    def start(self, *names: str) -> None:
        for name in names:
            if name == SERVER:
                command = [self._binary, "-js", "-sd", str(self.data / "nats"), "-a", _HOST, "-p", str(self.port)]
            else:
                command = [sys.executable, "-P", "-m", "keepline.cli", "worker", name, "--url", self.url]
                command += ["--store", str(self.store)]
            to_file = self._log_to_files or name == SERVER
            self.supervisor.start(name, command, self._environment, self.log_path(name) if to_file else None)

    def stop(self, *names: str) -> None:
        self.supervisor.stop(*names)

    def log_path(self, name: str) -> Path:
        return self.data / "logs" / f"{name}.log"

    def wait_until_serving(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            try:
                with BlockingClient.connect(self.url, retry_for=0.5) as client:
                    client.session("_", "_").state()
                return
            except KeeplineError as error:
                for name in (SERVER, *self.workers):
                    if self.supervisor.has_died(name):
                        raise KeeplineError("unavailable", f"{name} did not start{self._last_words(name)}") from None
                if time.monotonic() > deadline:
                    raise KeeplineError(
                        "unavailable", f"not serving after {_START_SECONDS} s: {error.message}"
                    ) from None

    def _last_words(self, name: str) -> str:
        path = self.log_path(name)
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        return f": {lines[-1]}" if lines else ""

"""A whole keepline on one machine: nats-server on loopback and the workers, supervised."""

import json
import os
import shutil
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import nats.errors

from keepline.client.connection import connect
from keepline.client.transport import Transport
from keepline.pipeline.store.locks import lock_folder
from keepline.schemas import wire
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.subjects import Scope
from keepline.workers.health import STARTING
from keepline.workers.loop import run_loop
from keepline.workers.presence import call_roll
from keepline.workers.private import make_private
from keepline.workers.settings import Settings, load_settings
from keepline.workers.supervisor import Supervisor

SERVER = "nats-server"
# Where Debian puts the server, which is on root's PATH only.
SYSTEM_FOLDER = "/usr/sbin"

_HOST = "127.0.0.1"
_START_SECONDS = 120
_LOCK_SECONDS = 4


def find_nats_server() -> str:
    found = shutil.which(SERVER, path=os.pathsep.join([os.environ.get("PATH", ""), SYSTEM_FOLDER]))
    if not found:
        raise KeeplineError(
            "unavailable",
            f"nats-server is not on PATH or in {SYSTEM_FOLDER}. "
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
        self._environment = {**os.environ, **(environment or {})}
        self._settings = load_settings(environment=self._environment)
        _refuse_unsuited(self._settings)
        self._log_to_files = log_to_files
        self.data = data.absolute()
        self.store = self.data / "store"
        self.port = port or claim_port()
        self.url = f"nats://{_HOST}:{self.port}"
        self.workers = workers_for(self._settings)

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            lock = self._lock_data()
            undo.callback(os.close, lock)
            claim_port(self.port)
            for name in ("nats", "logs"):
                make_private(self.data / name)
            self.supervisor = Supervisor(lock)
            undo.callback(self.supervisor.close)
            # The workers go first, since they need the server to drain.
            undo.callback(self.stop, *self.workers)
            self.start(SERVER, *self.workers)
            self.wait_until_serving()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def start(self, *names: str) -> None:
        for name in names:
            command = self._server_command() if name == SERVER else self._worker_command(name)
            to_file = self._log_to_files or name == SERVER
            self.supervisor.start(name, command, self._environment, self.log_path(name) if to_file else None)

    def stop(self, *names: str) -> None:
        self.supervisor.stop(*names, seconds=self._settings.drain_seconds + 5)

    def log_path(self, name: str) -> Path:
        return self.data / "logs" / f"{name}.log"

    def wait_until_serving(self) -> None:
        """Until every worker that should run has started, and a request has been answered."""
        deadline = time.monotonic() + _START_SECONDS
        deaths = {name: self.supervisor.deaths(name) for name in (SERVER, *self.workers) if name in self.supervisor}
        while cause := run_loop(self._why_not_serving):
            for name, before in deaths.items():
                if self.supervisor.deaths(name) > before + 1:
                    raise KeeplineError("unavailable", f"{name} did not start{self._last_words(name)}")
            if time.monotonic() > deadline:
                raise KeeplineError("unavailable", f"not serving after {_START_SECONDS} s: {cause}")

    async def _why_not_serving(self) -> str:
        try:
            connection = await connect(self.url, self._settings.nats, 1, reconnect_time_wait=0.05)
        except KeeplineError as error:
            return error.message
        try:
            present = {one.pid: one.unready for one in await call_roll(connection, 0.1)}
            for name in self.workers:
                if name in self.supervisor and STARTING in present.get(self.supervisor.pid(name), STARTING):
                    return f"the {name} has not started"
            await Transport(connection, 0.2).ask(Scope("_", "_"), "state", wire.StateRequest(), wire.State)
        except (KeeplineError, nats.errors.Error) as error:
            # The commands that mend these need the server to stay up.
            return "" if isinstance(error, KeeplineError) and error.code in ("diverged", "corrupt") else str(error)
        finally:
            await connection.close()
        return ""

    def _lock_data(self) -> int:
        """The children of a keepline that was killed hold the folder until they have ended."""
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                return lock_folder(self.data, "up.lock", f"another keepline is running in {self.data}")
            except KeeplineError as error:
                if error.code != "conflict" or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def _server_command(self) -> list[str]:
        command = [self._binary, "-js", "-sd", str(self.data / "nats"), "-a", _HOST, "-p", str(self.port)]
        access = self._settings.nats
        if not (access.user or access.token):
            return command
        # In a file, since any user can read a command line.
        names = ("user", "password") if access.user else ("token",)
        fields = ", ".join(f"{name}: {json.dumps(getattr(access, name), ensure_ascii=False)}" for name in names)
        config = self.data / "nats" / "server.conf"
        config.write_text(f"authorization {{ {fields} }}\n", encoding="utf-8")
        return [*command, "-c", str(config)]

    def _worker_command(self, name: str) -> list[str]:
        command = [sys.executable, "-P", "-m", "keepline.cli", "worker", name, "--url", self.url]
        if self._settings.http.listen and name in self.workers:
            host, first = self._settings.http.address
            command += ["--listen", f"{host}:{first + self.workers.index(name)}"]
        return [*command, "--store", str(self.store)]

    def _last_words(self, name: str) -> str:
        path = self.log_path(name)
        if name != SERVER and not self._log_to_files:
            return "; its log is above"
        lines = path.read_text(errors="replace").splitlines()
        if not lines:
            return ""
        return f": {json.loads(lines[-1])['message'] if lines[-1].startswith('{') else lines[-1]} (see {path})"


def _refuse_unsuited(settings: Settings) -> None:
    given = {
        "shard": settings.shard is not None,
        "streams.replicas": settings.streams.replicas > 1,
        **{f"nats.{name}": getattr(settings.nats, name) for name in ("credentials", "tls_ca", "tls_cert")},
    }
    if unsuited := [key for key, is_set in given.items() if is_set]:
        raise bad_request(f"`keepline up` runs one plain server on loopback, so {unsuited[0]} cannot be set")

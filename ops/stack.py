"""A whole keepline on one machine: nats-server on loopback and the workers, supervised."""

import errno
import json
import logging
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import nats.errors

from keepline.bus import local_token
from keepline.bus.access import Access
from keepline.bus.connection import connect
from keepline.bus.transport import Transport
from keepline.ops.accounts import partition_mappings
from keepline.ops.server import SERVER, LocalServer
from keepline.ops.supervisor import Supervisor
from keepline.pipeline.store.files import StoreFiles, lock_folder
from keepline.schemas import requests
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.subjects import Scope
from keepline.schemas.verbs import PARTITIONED_VERBS
from keepline.workers.runtime.health import STARTING, UPGRADING
from keepline.workers.runtime.loop import run_loop
from keepline.workers.runtime.roll_call import call_roll
from keepline.workers.settings import Settings, load_settings

_PORT_TAKEN = (
    ". If keepline is not running already, choose another --port. Debian's package starts a server of its own on "
    "port 4222, which `sudo systemctl disable --now nats-server` stops"
)

_HOST = "127.0.0.1"
_START_SECONDS = 120
_LOCK_SECONDS = 4
_TELL_SECONDS = 5

logger = logging.getLogger("keepline")


def claim_port(port: int = 0) -> int:
    """`port` if it is free, or any free one for 0."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((_HOST, port))
        except OSError as error:
            hint = _PORT_TAKEN if error.errno == errno.EADDRINUSE else ""
            raise KeeplineError("conflict", f"cannot listen on port {port}: {error.strerror}{hint}") from None
        return int(probe.getsockname()[1])


def workers_for(settings: Settings) -> tuple[str, ...]:
    # The workers' own imports are slow, and most commands need none of them.
    from keepline.workers.roles import ROLES

    return tuple(role for role in ROLES if not settings.missing_for(role))


class Stack:
    """`with Stack(data) as stack:` serves at `stack.url`. `environment` adds KEEPLINE_* settings for the workers."""

    def __init__(
        self,
        data: Path,
        port: int = 0,
        *,
        environment: Mapping[str, str] | None = None,
        log_to_files: bool = True,
        copies: int = 1,
        private: bool = False,
    ) -> None:
        """`copies` is the number of classifiers, and of assemblers.

        A `private` stack makes a token and demands it, unless the settings give another way to sign in.
        """
        self._copies = copies
        self._environment = {**os.environ, **(environment or {})}
        self._settings = load_settings(environment=self._environment)
        _refuse_unsuited(self._settings)
        access = self._settings.nats
        self._token = secrets.token_hex(24) if private and not (access.user or access.token) else ""
        self._log_to_files = log_to_files
        self.data = data.absolute()
        self.store = self.data / "store"
        # A server whose limit is below a stream's max_bytes does not load that stream.
        may_refuse = self._settings.streams.max_bytes <= 0
        self._server = LocalServer(
            self.data / "nats", self.log_path(SERVER), self._settings.server, may_refuse=may_refuse
        )
        self.port = port or claim_port()
        self.url = f"nats://{_HOST}:{self.port}"
        more = (f"{role}-{number}" for role in ("classifier", "assembler") for number in range(1, copies))
        self.workers = (*workers_for(self._settings), *more)

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            lock = self._lock_data()
            undo.callback(os.close, lock)
            claim_port(self.port)
            undo.enter_context(local_token.keeping(self.port, self._token))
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
            role, _, number = name.partition("-")
            own = {"KEEPLINE_ASSEMBLER_PARTITION": number or "0"} if role == "assembler" and self._copies > 1 else {}
            self.supervisor.start(name, command, self._environment | own, self.log_path(name) if to_file else None)

    def keep_serving(self, until: Callable[[], bool] = lambda: False) -> None:
        while not until():
            if reason := self._server.reason_to_restart():
                logger.warning("%s; starting nats-server again", reason)
                self.stop(SERVER)
                self.start(SERVER)
            time.sleep(0.2)

    def stop(self, *names: str) -> None:
        self.supervisor.stop(*names, seconds=self._settings.drain_seconds + 5)

    def log_path(self, name: str) -> Path:
        return self.data / "logs" / f"{name}.log"

    def wait_until_serving(self) -> None:
        """Until every worker that should run has started, and a request has been answered."""
        deadline, tell_at = time.monotonic() + _START_SECONDS, 0.0
        deaths = {name: self.supervisor.deaths(name) for name in (SERVER, *self.workers) if name in self.supervisor}
        while cause := run_loop(self._why_not_serving):
            for name, before in deaths.items():
                if self.supervisor.deaths(name) > before + 1:
                    if name != SERVER and (damage := self._damage_of_store()):
                        # The rebuild that mends it needs the server to stay up.
                        logger.error("%s", damage)
                        return
                    raise KeeplineError("unavailable", f"{name} did not start{self._last_words(name)}")
            if UPGRADING in cause:
                deadline = time.monotonic() + _START_SECONDS
                # Without files, the externalizer says so itself.
                if self._log_to_files and time.monotonic() > tell_at:
                    logger.warning("%s", cause)
                    tell_at = time.monotonic() + _TELL_SECONDS
            elif time.monotonic() > deadline:
                raise KeeplineError("unavailable", f"not serving after {_START_SECONDS} s: {cause}")

    def _damage_of_store(self) -> KeeplineError | None:
        try:
            StoreFiles(self.store, write=False, max_bytes=self._settings.store.max_bytes).close()
        except KeeplineError as error:
            return error if error.code == "corrupt" else None
        return None

    async def _why_not_serving(self) -> str:
        try:
            connection = await connect(self.url, self._settings.nats, 1, reconnect_time_wait=0.05)
        except KeeplineError as error:
            return error.message
        try:
            present = {one.pid: one.unready for one in await call_roll(connection, 0.1)}
            if upgrade := next((reason for reason in present.values() if UPGRADING in reason), None):
                return upgrade
            for name in self.workers:
                if name in self.supervisor and STARTING in present.get(self.supervisor.pid(name), STARTING):
                    return f"the {name} has not started"
            await Transport(connection, 0.2).ask(Scope("_", "_"), "state", requests.StateRequest(), requests.State)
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
        access = Access(token=self._token) if self._token else self._settings.nats
        mappings = partition_mappings(self._copies, PARTITIONED_VERBS) if self._copies > 1 else ""
        return self._server.command(_HOST, self.port, access, mappings)

    def _worker_command(self, name: str) -> list[str]:
        command = [sys.executable, "-P", "-m", "keepline.cli", "worker", name.partition("-")[0], "--url", self.url]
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
        "assembler.partition": settings.assembler.partition is not None,
        "streams.replicas": settings.streams.replicas > 1,
        **{f"nats.{name}": getattr(settings.nats, name) for name in ("credentials", "tls_ca", "tls_cert")},
    }
    if unsuited := [key for key, is_set in given.items() if is_set]:
        raise bad_request(f"`keepline up` runs one plain server on loopback, so {unsuited[0]} cannot be set")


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

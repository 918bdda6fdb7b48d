"""Child processes that are restarted when they die, and that never outlive their parent."""

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# Leads the children's process group. Its input closes when the parent ends, even by SIGKILL.
_REAPER = "trap '' TERM HUP INT; read _; kill -TERM 0; sleep 2; kill -KILL 0"
_STOP_SECONDS = 15
_STEADY_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 5

logger = logging.getLogger("keepline")


@dataclass
class _Child:
    command: Sequence[str]
    environment: Mapping[str, str] | None
    output: Path | None
    process: subprocess.Popen[bytes]
    started: float
    pause: float = 0.05
    due: float | None = None
    deaths: int = 0


class Supervisor:
    def __init__(self, lock: int | None = None) -> None:
        """The descriptor `lock` stays open until the last child is gone, however this process ends."""
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
            pass_fds=() if lock is None else (lock,),
        )
        self._children: dict[str, _Child] = {}
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def start(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        output: Path | None = None,
    ) -> None:
        """Without `output`, the child writes to this process's standard error."""
        self.stop(name)
        with self._lock:
            process = self._spawn(command, environment, output)
            self._children[name] = _Child(command, environment, output, process, time.monotonic())

    def __contains__(self, name: str) -> bool:
        return name in self._children

    def pid(self, name: str) -> int:
        return self._children[name].process.pid

    def deaths(self, name: str) -> int:
        return self._children[name].deaths

    def has_died(self, name: str) -> bool:
        """Whether the child ended at any time since `start`."""
        child = self._children[name]
        return child.deaths > 0 or child.process.poll() is not None

    def stop(self, *names: str, seconds: float = _STOP_SECONDS) -> None:
        with self._lock:
            processes = [self._children.pop(name).process for name in names if name in self._children]
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + seconds
        for process in processes:
            try:
                process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()
        self.stop(*self._children)
        # The whole group, for the children's own children.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._reaper.pid, signal.SIGKILL)
        self._reaper.communicate()

    def _spawn(
        self, command: Sequence[str], environment: Mapping[str, str] | None, output: Path | None
    ) -> subprocess.Popen[bytes]:
        sink = output.open("ab") if output else None
        try:
            return subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=sink or subprocess.DEVNULL,
                stderr=sink,
                process_group=self._reaper.pid,
            )
        finally:
            if sink:
                sink.close()

    def _watch(self) -> None:
        while not self._closing.wait(0.05):
            with self._lock:
                for name, child in self._children.items():
                    self._revive(name, child, time.monotonic())

    def _revive(self, name: str, child: _Child, now: float) -> None:
        if child.process.poll() is None:
            return
        if child.due is None:
            steady = now - child.started > _STEADY_SECONDS
            child.pause = min(2 * (_Child.pause if steady else child.pause), _LONGEST_PAUSE_SECONDS)
            child.due = now + child.pause
            child.deaths += 1
            logger.warning("%s ended with status %d; starting it again", name, child.process.returncode)
        elif now >= child.due:
            try:
                child.process = self._spawn(child.command, child.environment, child.output)
            except OSError as error:
                logger.error("cannot start %s: %s", name, error.strerror)
            child.started, child.due = now, None

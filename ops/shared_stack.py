"""A local stack that any number of commands share, and that ends when the last of them does.

A process of its own keeps it, so it outlives the command that started it. Each user holds a shared lock on one file,
and the keeper waits to lock that file alone. The kernel frees the locks of a process that is killed.
"""

import fcntl
import logging
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from keepline.ops.stack import Stack, claim_port, make_private
from keepline.schemas.errors import KeeplineError

_USERS, _STARTING, _KEEPER, _URL = "users.lock", "starting.lock", "keeper.lock", "url"


@contextmanager
def shared_stack(data: Path, environment: Mapping[str, str], port: int = 0) -> Iterator[str]:
    """The URL of the stack in `data`.

    If none runs there, one is started with the settings in `environment`: on `port` if that is free, or else on any.
    """
    make_private(data)
    with _locked(data / _USERS, fcntl.LOCK_SH):
        with _locked(data / _STARTING, fcntl.LOCK_EX):
            if not is_kept(data):
                _start_keeper(data, environment, port)
            url = (data / _URL).read_text()
        yield url


@contextmanager
def offered(stack: Stack) -> Iterator[None]:
    """Let commands find a running stack by its folder. They cannot make it last."""
    with ExitStack() as held:
        # On a full disk it must still serve those who know its URL.
        with suppress(OSError), _locked(stack.data / _STARTING, fcntl.LOCK_EX):
            held.enter_context(_keeping(stack))
        yield


def has_data(data: Path) -> bool:
    return (data / "nats").is_dir()


def url_of_stack(data: Path) -> str | None:
    """Of the one that is starting, serving or stopping there."""
    return (data / _URL).read_text() if is_kept(data) else None


def is_kept(data: Path) -> bool:
    try:
        with (data / _KEEPER).open() as keeper:
            return not _locks(keeper, fcntl.LOCK_SH)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _locks(file: IO[str], how: int) -> bool:
    try:
        fcntl.flock(file, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _locked(path: Path, how: int) -> Iterator[IO[str]]:
    with path.open("a") as file:
        fcntl.flock(file, how)
        yield file


@contextmanager
def _keeping(stack: Stack) -> Iterator[None]:
    # The URL comes first, so that whoever finds the lock taken reads the right one.
    (stack.data / _URL).write_text(stack.url)
    with _locked(stack.data / _KEEPER, fcntl.LOCK_EX):
        yield


def _start_keeper(data: Path, environment: Mapping[str, str], port: int) -> None:
    # The shell leaves at once, so the keeper is no one's child to wait for. It closes its output when it has started.
    command = ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-P", "-m", __name__, str(data.absolute()), str(port)]
    said = ""
    with (
        (data / "keeper.log").open("w") as errors,
        subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
            text=True,
        ) as keeper,
    ):
        # Whole lines tell of its progress, and what is left is the outcome.
        for said in keeper.stdout or ():
            if said.endswith("\n"):
                print(f"keepline: {said}", end="", file=sys.stderr, flush=True)
    if said != "ready":
        raise KeeplineError("unavailable", f"the local stack did not start: {said or f'see {errors.name}'}")


def _keep(data: Path, port: int) -> None:
    os.umask(0o077)
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    try:
        port = claim_port(port)
    except KeeplineError:
        port = 0
    stack = Stack(data, port, private=True)
    with (data / _USERS).open("a") as users, _keeping(stack), stack:
        print("ready", end="", flush=True)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        # The lock is held until the stack has stopped, so a new user waits and then starts another.
        stack.keep_serving(until=lambda: _locks(users, fcntl.LOCK_EX))


if __name__ == "__main__":
    try:
        _keep(Path(sys.argv[1]), int(sys.argv[2]))
    except KeeplineError as error:
        print(error.message, end="")

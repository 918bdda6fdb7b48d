"""How a user's programs find the token of a stack that the same user runs on this machine.

The stack keeps it in a file that is named after its port, and makes a new one at each start. So a token that was shown
to some other server, while the stack was down, opens nothing. The place follows from the home folder alone, because
hosts start their tools with few other variables.
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from keepline.schemas.errors import KeeplineError

LOOPBACK_HOSTS = ("127.0.0.1", "localhost")


def token_file(port: int) -> Path:
    return Path("~/.local/state/keepline").expanduser() / f"{port}.token"


def read_token(port: int) -> str:
    """Empty if no stack of this user has one on the port."""
    with suppress(OSError, RuntimeError):
        return token_file(port).read_text()
    return ""


def is_served(port: int) -> bool:
    """Whether a stack of this user runs on the port. The file of one that was killed is no longer locked."""
    with suppress(OSError, RuntimeError), token_file(port).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextmanager
def keeping(port: int, token: str) -> Iterator[None]:
    """For as long as a stack serves. One that made no token leaves the file empty."""
    try:
        path = token_file(port)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        file = path.open("r+")
    except (OSError, RuntimeError) as error:
        if not token:
            yield
            return
        remedy = "Set nats.token to one of your own, or let every user of this machine in with `keepline up --open`"
        raise KeeplineError("unavailable", f"cannot keep the server's token: {error}. {remedy}") from None
    with file:
        if is_served(port):
            raise KeeplineError("conflict", f"another keepline of yours uses port {port}; choose another --port")
        fcntl.flock(file, fcntl.LOCK_EX)
        file.truncate()
        file.write(token)
        file.flush()
        try:
            yield
        finally:
            path.unlink(missing_ok=True)

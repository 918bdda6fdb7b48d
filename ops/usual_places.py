"""Where a user's keepline is when nothing names it: on one port of this machine, or in one folder."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from keepline.bus import local_token
from keepline.bus.access import Access
from keepline.bus.connection import DEFAULT_URL
from keepline.ops.shared_stack import url_of_stack
from keepline.workers.settings import Settings

_HOST, PORT = urlsplit(DEFAULT_URL).hostname or "", urlsplit(DEFAULT_URL).port or 0


def data_folder() -> Path:
    """That of `keepline run`. As XDG's rules say, a relative path in the variable does not count."""
    base = Path(os.environ.get("XDG_DATA_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".local/share") / "keepline"


def is_ours_on_the_port(settings: Settings, beside: Path) -> bool:
    """Any user can listen there. A server counts if this user started it, or has been given a way to sign in.

    The stack of the folder `beside` does not count: it must be joined, or it would end under the command.
    """
    # That stack may start or end between two looks, so there is one on each side.
    return (
        url_of_stack(beside) != DEFAULT_URL
        and (local_token.is_served(PORT) or (settings.nats != Access() and accepts(_HOST, PORT)))
        and url_of_stack(beside) != DEFAULT_URL
    )


def is_anothers_on_the_port(beside: Path) -> bool:
    """Whether something listens there that is no stack of this user's."""
    return url_of_stack(beside) != DEFAULT_URL and not local_token.is_served(PORT) and accepts(_HOST, PORT)


def accepts(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False

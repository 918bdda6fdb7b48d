"""Forgetting sessions by age.

A session's age is that of its last message in the log, by the server's clock. It is forgotten only on the condition
that this is still its last message, which the server checks as it stores the tombstone.
"""

import asyncio
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import anyio.to_thread

from keepline.pipeline.spaces.members import is_among
from keepline.pipeline.store.files import sync_folder
from keepline.pipeline.store.tables import scope_key
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import EVERY_SESSION, Scope, has_wildcard, unescape
from keepline.workers.jetstream.listing import sessions_in
from keepline.workers.jetstream.session import SessionInLog
from keepline.workers.jetstream.streams import Streams
from keepline.workers.jetstream.withdrawal import Tombstones, forget_everywhere, quiet_since_ms

_LOOKS_AT_ONCE = 32


class Quiet(NamedTuple):
    """A session, and its last message."""

    scope: Scope
    shard: int | None
    seq: int
    # In seconds since the epoch.
    since: float


class Expiry:
    """The sessions of one shard, of agents that match a pattern in `agents`, that have been quiet for `seconds`."""

    def __init__(self, streams: Streams, seconds: float, agents: Sequence[str]) -> None:
        self._streams = streams
        self._seconds = seconds
        self._agents = agents
        # A session's last message only gets newer, so one that was too young need not be looked at again soon.
        self._active_at: dict[Scope, float] = {}

    async def due(self) -> list[Quiet]:
        """The oldest first."""
        cutoff = time.time() - self._seconds
        listed = filter(self._applies_to, await sessions_in(self._streams, self._streams.shard, EVERY_SESSION))
        self._active_at = {scope: self._active_at.get(scope, cutoff) for scope in listed}
        unsure = [SessionInLog(self._streams, scope) for scope, at in self._active_at.items() if at <= cutoff]
        found: list[Quiet] = []
        for start in range(0, len(unsure), _LOOKS_AT_ONCE):
            found += filter(None, await asyncio.gather(*map(_last_activity, unsure[start : start + _LOOKS_AT_ONCE])))
        self._active_at |= {quiet.scope: quiet.since for quiet in found}
        return sorted((quiet for quiet in found if quiet.since <= cutoff), key=lambda quiet: quiet.since)

    def _applies_to(self, scope: Scope) -> bool:
        agent = unescape(scope.agent)
        # The server takes a literal * in a subject. As a filter, it would reach other agents' sessions.
        return not has_wildcard(scope) and is_among(agent, self._agents)


async def expire(streams: Streams, quiet: Quiet, export_to: Path | None, erase: bool) -> Tombstones:
    """Export a session if asked to, and forget it. There are no tombstones if it woke and was kept."""
    session = SessionInLog(streams.of_shard(quiet.shard), quiet.scope)
    if export_to is not None:
        await _export(session, quiet, export_to)
    return await forget_everywhere(session, if_last=quiet.seq, erase=erase)


async def _last_activity(session: SessionInLog) -> Quiet | None:
    if (last := await session.last_message()) is None:
        return None
    return Quiet(session.scope, session.streams.shard, last.seq, quiet_since_ms(last) / 1000)


async def _export(session: SessionInLog, quiet: Quiet, folder: Path) -> None:
    """The file is whole and on the disk before this returns."""
    start = await session.start()
    if start > quiet.seq:
        # An earlier attempt exported it, and was cut short while deleting.
        return
    path = folder / _file_name(quiet)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".partial", delete=False) as file:
            try:
                async for line in session.export_lines(start):
                    file.write(line)
                file.flush()
                await anyio.to_thread.run_sync(os.fsync, file.fileno())
                # Another worker may have begun to delete it meanwhile, and then has the whole of it.
                if await session.start() == start:
                    Path(file.name).replace(path)
                    sync_folder(folder)
            finally:
                Path(file.name).unlink(missing_ok=True)
    except OSError as error:
        raise KeeplineError("unavailable", f"cannot write {path}, so the session is kept: {error.strerror}") from None


def _file_name(quiet: Quiet) -> str:
    """The hash tells apart names that are cut short here, and the time tells apart the lives of one name."""
    agent, name = (quote(unescape(token), safe="", errors="surrogatepass")[:80] for token in quiet.scope)
    when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(quiet.since))
    return f"{when}_{agent}_{name}_{scope_key(quiet.scope).hex()[:8]}-{quiet.seq}.jsonl"

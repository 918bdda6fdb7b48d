"""Making the log hold a session's events, in their order and ahead of any that it has received since."""

import hashlib
import os
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio
import msgspec

from keepline.client.requester import NoAnswer, read_ack
from keepline.pipeline.intake import has_wildcard
from keepline.pipeline.sifting import Event, merged
from keepline.pipeline.store import layout
from keepline.schemas import conditions, jsontext, pieces
from keepline.schemas import headers as header_names
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import TAG_HEADER, TAG_VERSION
from keepline.schemas.subjects import Scope
from keepline.workers.session_log import SessionInLog, patiently

Report = Callable[[int, int], None]

_ATTEMPTS = 8
_SESSIONS_AT_ONCE = 8
# The headers' first and last lines, and the condition.
_FRAMING_BYTES = 128


class Refilled(msgspec.Struct):
    sessions: int = 0
    events: int = 0
    problems: list[str] = []


class _Saved(NamedTuple):
    scope: Scope
    events: list[Event]


class Journal:
    """A session is on disk here for as long as it is whole nowhere else, so an interruption loses nothing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def scopes(self) -> Iterator[Scope]:
        return (self._read(path).scope for path in self._folder.glob("*.session"))

    def load(self, scope: Scope) -> list[Event] | None:
        return self._read(path).events if (path := self._path(scope)).exists() else None

    def save(self, scope: Scope, events: list[Event]) -> None:
        partial = self._path(scope).with_suffix(".partial")
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(layout.compress(layout.encode(_Saved(scope, events))))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._path(scope))
        except OSError as error:
            raise KeeplineError("unavailable", f"cannot write to {self._folder}: {error.strerror}") from None

    def remove(self, scope: Scope) -> None:
        self._path(scope).unlink(missing_ok=True)

    def close(self) -> None:
        with suppress(OSError):
            self._folder.rmdir()

    def _read(self, path: Path) -> _Saved:
        return msgspec.msgpack.decode(layout.decompress(path.read_bytes(), str(path)), type=_Saved)

    def _path(self, scope: Scope) -> Path:
        return self._folder / f"{layout.scope_key(scope).hex()}.session"


async def for_each_session(
    scopes: Iterable[Scope], work: Callable[[Scope], Awaitable[int]], report: Report
) -> Refilled:
    """`work` returns the number of events that it wrote. One session's failure does not stop the others."""
    listed, done, finished = list(dict.fromkeys(scopes)), Refilled(), 0
    left = iter(listed)

    async def take_turns() -> None:
        nonlocal finished
        for scope in left:
            try:
                # No request can read such a session, and its name would match others.
                events = 0 if has_wildcard(scope) else await work(scope)
            except KeeplineError as error:
                done.problems.append(f"{scope}: {error.message}")
            except NoAnswer as silence:
                raise KeeplineError("unavailable", f"JetStream did not answer: {silence}") from None
            else:
                done.sessions += bool(events)
                done.events += events
            finished += 1
            report(finished, len(listed))

    async with anyio.create_task_group() as tasks:
        for _ in range(_SESSIONS_AT_ONCE):
            tasks.start_soon(take_turns)
    return done


async def refill(session: SessionInLog, wanted: list[Event], journal: Journal) -> int:
    """Returns the number of events written: none if the log has all of `wanted` in place.

    A stream cannot insert, so the session is written whole behind a tombstone.
    """
    scope, written = session.scope, 0
    if saved := journal.load(scope):
        wanted = merged(saved, wanted) or wanted
    for _ in range(_ATTEMPTS):
        last = await session.last_seq()
        if merged(wanted, [event async for event in session.events(await session.start())]) is None:
            journal.remove(scope)
            return written
        # An attempt that was cut short may have left newer events before its tombstone.
        removals = [record.seq for record in await session.tombstones() if record.body != b"rewritten"]
        logged = await session.tagged_events(max(removals, default=0))
        wanted = merged(wanted, logged) or logged
        await anyio.to_thread.run_sync(journal.save, scope, wanted)
        tombstone = await session.bury("rewritten")
        if await session.last_seq() != last:
            continue
        await session.remove_derived()
        await session.remove_events(tombstone)
        try:
            written = len(wanted)
            await _publish(session, wanted)
        except NoAnswer:
            continue
        except KeeplineError as error:
            if error.code != "conflict":
                raise
            continue
        journal.remove(scope)
        return written
    raise KeeplineError("conflict", "the session keeps changing; stop its agent, and run this again")


async def _publish(session: SessionInLog, events: list[Event]) -> None:
    """Each message is conditional on the one before, so nothing can come between them or arrive twice."""
    streams, scope, seq = session.streams, session.scope, 0
    for event in events:
        for headers, body in _messages(event, streams.connection.max_payload, seq):
            conditional = {**headers, conditions.CONDITION: str(seq)}
            seq = read_ack(await streams.requester.ask(scope.subject("events"), body, conditional))
        if event.tag:
            # One generation on, it wins over the tag that a classifier makes with today's rules.
            tag = msgspec.structs.replace(event.tag, seq=seq, generation=event.tag.generation + 1)
            await publish_tag(session, layout.encode(tag))


async def publish_tag(session: SessionInLog, tag: bytes) -> None:
    subject = session.scope.subject("tags", session.streams.shard)

    async def attempt() -> None:
        read_ack(await session.streams.requester.ask(subject, tag, {TAG_HEADER: str(TAG_VERSION)}))

    await patiently(attempt)


def _messages(event: Event, max_payload: int, after: int) -> Iterator[tuple[dict[str, str], bytes]]:
    framing = _FRAMING_BYTES + sum(len(name) + len(value.encode()) + 4 for name, value in event.headers.items())
    if len(event.body) + framing <= max_payload:
        yield event.headers, event.body
        return
    upload, parts = secrets.token_hex(12), pieces.split(event.body, max_payload)
    for number, part in enumerate(parts, 1):
        yield {header_names.PART: str(pieces.PieceName(upload, number))}, part
    closing = pieces.Closing(len(parts), hashlib.sha256(event.body).hexdigest(), after + 1)
    yield {**event.headers, header_names.PART: str(pieces.PieceName(upload, None))}, jsontext.dumps(closing)

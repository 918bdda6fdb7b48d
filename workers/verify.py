"""Holding a store against itself, against the log, and against the pointers that were emitted."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from keepline.pipeline.ledger import Ledger
from keepline.pipeline.sifting import Event, Sifter
from keepline.pipeline.store.audit import Audit
from keepline.pipeline.store.layout import scope_key
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.writer import Record, read_tombstone
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope, verb_of
from keepline.schemas.wire import Pointer
from keepline.workers.history import check_history, has_reached, stream_ends
from keepline.workers.reader import each_message
from keepline.workers.refill import Report
from keepline.workers.session_log import patiently
from keepline.workers.streams import POINTERS, Streams

MAX_LISTED = 100

_CATCH_UP_SECONDS = 5


class Verdict(msgspec.Struct):
    ok: bool = True
    sessions: int = 0
    events: int = 0
    untagged: int = 0
    log_messages: int = 0
    pointers: int = 0
    problem_count: int = 0
    problems: list[str] = []

    def fault(self, problem: str) -> None:
        self.ok = False
        self.problem_count += 1
        if len(self.problems) < MAX_LISTED:
            self.problems.append(problem)


def verify_store(store: Store, report: Report) -> Verdict:
    verdict, audit = Verdict(), Audit(store)
    for problem in audit.problems(report):
        verdict.fault(problem)
    verdict.sessions, verdict.events = audit.sessions, audit.events
    if verdict.ok:
        verdict.untagged = store.waiting_count()
    return verdict


async def verify_log(streams: Streams, store: Store, verdict: Verdict, stage: Callable[[str], Report]) -> None:
    try:
        await patiently(lambda: check_history(streams, store.progress()))
        pointers_end = (await patiently(lambda: streams.state(POINTERS)))["last_seq"]
        if not await _catches_up(streams, store):
            verdict.fault("the store is behind the log. Start its externalizer, or run `keepline replay`")
        await _compare_events(streams, store, verdict, stage("log"))
        await _compare_pointers(streams, store, verdict, pointers_end, stage("pointers"))
    except* KeeplineError as group:
        for error in group.exceptions:
            if not isinstance(error, KeeplineError) or error.code not in ("diverged", "corrupt"):
                raise error from None
            verdict.fault(error.message)


async def _catches_up(streams: Streams, store: Store) -> bool:
    ends, deadline = await patiently(lambda: stream_ends(streams)), time.monotonic() + _CATCH_UP_SECONDS
    while not await patiently(lambda: has_reached(streams, store.progress(), ends)):
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.1)
    return True


@dataclass
class _Followed:
    scope: Scope
    sifter: Sifter
    events: int = 0
    # The first difference. Those after it would follow from it.
    problem: str = ""


async def _compare_events(streams: Streams, store: Store, verdict: Verdict, report: Report) -> None:
    end, sessions = store.progress().events.seq, dict[bytes, _Followed]()

    def visit(record: Record) -> None:
        verdict.log_messages += 1
        report(record.seq, end)
        if verb_of(record.subject) != "events":
            sessions.pop(read_tombstone(record) or b"", None)
            return
        scope = Scope.of(record.subject)
        followed = sessions.get(key := scope_key(scope)) or sessions.setdefault(key, _Followed(scope, Sifter(scope)))
        if event := followed.sifter.sift(record.seq, record.headers, record.body):
            followed.events += 1
            followed.problem = followed.problem or _difference(store, scope, followed.events, event)

    await each_message(streams, streams.events, end, visit)
    for ledger in store.ledgers():
        followed = sessions.setdefault(scope_key(ledger.scope), _Followed(ledger.scope, Sifter(ledger.scope)))
        extra = _stored_at(store, ledger.scope, followed.events + 1)
        if not followed.problem and extra and 0 < extra.seq <= end:
            followed.problem = f"ref {followed.events + 1} is in the store, but not in the log. Run `keepline restore`"
    for followed in sessions.values():
        if followed.problem:
            verdict.fault(f"{followed.scope}: {followed.problem}")


def _difference(store: Store, scope: Scope, position: int, event: Event) -> str:
    stored = _stored_at(store, scope, position)
    if stored is None or stored.seq > event.seq:
        return f"sequence {event.seq} is in the log, but not in the store. Run `keepline replay` for this session"
    if 0 < stored.seq < event.seq:
        return f"ref {position} is in the store, but not in the log. Run `keepline restore`"
    if stored.seq and (stored.sha256, stored.headers) != (event.sha256, event.headers):
        return f"ref {position} differs from sequence {event.seq} of the log"
    return ""


def _stored_at(store: Store, scope: Scope, position: int) -> Event | None:
    """Without its body. The sequence is 0 for a damaged record, which the audit has reported."""
    for _ in range(2):
        ledger: Ledger | None = store.ledger(scope)
        if ledger is None or position > ledger.head + ledger.waiting:
            return None
        if position > ledger.head:
            waiting = store.waiting(ledger)
            if (now := store.ledger(scope)) and now.head == ledger.head:
                held = waiting[position - ledger.head - 1]
                return Event(held.seq, held.sha256, held.headers, b"")
            continue
        with suppress(KeeplineError):
            item = store.log(ledger).item(position)
            return Event(item.seq, item.sha256, item.headers, b"")
    return Event(0, b"", {}, b"")


async def _compare_pointers(streams: Streams, store: Store, verdict: Verdict, end: int, report: Report) -> None:
    """POINTERS is shared by all shards, so a session that is not in this store is another's to check."""
    reached, decode = store.progress().events.seq, msgspec.json.Decoder(Pointer).decode

    def visit(record: Record) -> None:
        report(record.seq, end)
        scope = Scope.of(record.subject)
        try:
            pointer = decode(record.body)
        except msgspec.MsgspecError:
            return
        ledger = store.ledger(scope)
        if ledger is None or pointer.seq > reached or not pointer.ref.isdecimal():
            return
        first = _stored_at(store, scope, 1)
        # An older one is of a session that had this name before it was forgotten.
        if first and pointer.seq >= first.seq:
            verdict.pointers += 1
            stored = _stored_at(store, scope, int(pointer.ref))
            if stored is None or (stored.seq and stored.sha256.hex() != pointer.sha256):
                verdict.fault(f"{scope}: the pointer to ref {pointer.ref} does not resolve to its bytes")

    await each_message(streams, POINTERS, end, visit)

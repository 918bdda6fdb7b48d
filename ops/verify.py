"""Holding a store against itself, against the log, and against the pointers that were emitted."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import anyio
import msgspec

from keepline.ops.refill import OnProgress
from keepline.pipeline.session.intake import Intake, LoggedEvent
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.store.audit import Audit
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import scope_key
from keepline.pipeline.store.tombstones import read_tombstone
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import Pointer
from keepline.schemas.stream_messages import StreamMessage
from keepline.schemas.subjects import Scope, verb_of
from keepline.workers.jetstream.divergence import check_history, has_reached, stream_ends
from keepline.workers.jetstream.ordered import each_message
from keepline.workers.jetstream.streams import POINTERS, Streams, through_election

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


def verify_store(store: Store, report: OnProgress) -> Verdict:
    verdict, audit = Verdict(), Audit(store)
    for problem in audit.problems(report):
        verdict.fault(problem)
    verdict.sessions, verdict.events = audit.sessions, audit.events
    if verdict.ok:
        verdict.untagged = store.waiting_count()
    return verdict


async def verify_log(streams: Streams, store: Store, verdict: Verdict, stage: Callable[[str], OnProgress]) -> None:
    try:
        await through_election(lambda: check_history(streams, store.progress()))
        pointers_end = await through_election(lambda: streams.end(POINTERS))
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
    ends, deadline = await through_election(lambda: stream_ends(streams)), time.monotonic() + _CATCH_UP_SECONDS
    while not await through_election(lambda: has_reached(streams, store.progress(), ends)):
        if time.monotonic() > deadline:
            return False
        await anyio.sleep(0.1)
        store.files.follow()
    return True


@dataclass
class _Followed:
    scope: Scope
    intake: Intake
    events: int = 0
    # The first difference. Those after it would follow from it.
    problem: str = ""


async def _compare_events(streams: Streams, store: Store, verdict: Verdict, report: OnProgress) -> None:
    end, sessions = store.progress().events.seq, dict[bytes, _Followed]()

    def visit(record: StreamMessage) -> None:
        verdict.log_messages += 1
        report(record.seq, end)
        if verb_of(record.subject) != "events":
            sessions.pop(read_tombstone(record) or b"", None)
            return
        scope = Scope.of(record.subject)
        followed = sessions.get(key := scope_key(scope)) or sessions.setdefault(key, _Followed(scope, Intake(scope)))
        if event := followed.intake.receive(record.seq, record.headers, record.body):
            followed.events += 1
            followed.problem = followed.problem or _difference(store, scope, followed.events, event)

    await each_message(streams, streams.events, end, visit)
    for ledger in store.ledgers():
        followed = sessions.setdefault(scope_key(ledger.scope), _Followed(ledger.scope, Intake(ledger.scope)))
        extra = stored_at(store, ledger.scope, followed.events + 1)
        if not followed.problem and extra and 0 < extra.seq <= end:
            followed.problem = f"ref {followed.events + 1} is in the store, but not in the log. Run `keepline restore`"
    for followed in sessions.values():
        if followed.problem:
            verdict.fault(f"{followed.scope}: {followed.problem}")


def _difference(store: Store, scope: Scope, position: int, event: LoggedEvent) -> str:
    stored = stored_at(store, scope, position)
    if stored is None or stored.seq > event.seq:
        return f"sequence {event.seq} is in the log, but not in the store. Run `keepline replay` for this session"
    if 0 < stored.seq < event.seq:
        return f"ref {position} is in the store, but not in the log. Run `keepline restore`"
    if stored.seq and (stored.sha256, stored.headers) != (event.sha256, event.headers):
        return f"ref {position} differs from sequence {event.seq} of the log"
    return ""


def stored_at(store: Store, scope: Scope, position: int) -> LoggedEvent | None:
    """Without its body. The sequence is 0 for a damaged record, which the audit has reported."""
    for _ in range(2):
        ledger: Ledger | None = store.ledger(scope)
        if ledger is None or position > ledger.head + ledger.waiting:
            return None
        if position > ledger.head:
            waiting = store.waiting(ledger)
            if (now := store.ledger(scope)) and now.head == ledger.head:
                held = waiting[position - ledger.head - 1]
                return LoggedEvent(held.seq, held.sha256, held.headers, b"")
            continue
        with suppress(KeeplineError):
            item = store.log(ledger).item(position)
            return LoggedEvent(item.seq, item.sha256, item.headers, b"")
    return LoggedEvent(0, b"", {}, b"")


async def _compare_pointers(streams: Streams, store: Store, verdict: Verdict, end: int, report: OnProgress) -> None:
    """POINTERS is shared by all shards, so a session that is not in this store is another's to check."""
    reached, decode = store.progress().events.seq, msgspec.json.Decoder(Pointer).decode

    def visit(record: StreamMessage) -> None:
        report(record.seq, end)
        scope = Scope.of(record.subject)
        try:
            pointer = decode(record.body)
        except msgspec.MsgspecError:
            return
        ledger = store.ledger(scope)
        if ledger is None or pointer.seq > reached or not pointer.ref.isdecimal():
            return
        first = stored_at(store, scope, 1)
        # An older one is of a session that had this name before it was forgotten.
        if first and pointer.seq >= first.seq:
            verdict.pointers += 1
            stored = stored_at(store, scope, int(pointer.ref))
            if stored is None or (stored.seq and stored.sha256.hex() != pointer.sha256):
                verdict.fault(f"{scope}: the pointer to ref {pointer.ref} does not resolve to its bytes")

    await each_message(streams, POINTERS, end, visit)

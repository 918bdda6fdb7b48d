"""Admitting a tagged event to its session: its refs are checked, it is joined, and the totals go up."""

import msgspec
from msgspec.structs import replace

from keepline.pipeline.session import erasing, joining, membership, side_events, steps
from keepline.pipeline.session.log import Edit, SessionLog, result_indexes
from keepline.pipeline.session.old_tags import as_read_now
from keepline.pipeline.session.rewind import SAVED_EVERY
from keepline.pipeline.session.tally import Tally, count
from keepline.schemas.bodies import Erased
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.headers import REPLACES
from keepline.schemas.records import Item, Reading
from keepline.schemas.refs import Ref, parse_ref, parse_steps
from keepline.schemas.subjects import Scope

MAX_REJECTIONS_LISTED = 100
_TAKE_A_RANGE = frozenset({"retract", "drop", "summary", "score"})


class Ledger(msgspec.Struct, array_like=True):
    """What the store knows of a session as a whole."""

    number: int
    agent: str
    session: str
    head: int = 0
    # Of the session's last message in EVENTS, be it an event, a duplicate or a piece.
    seq: int = 0
    # Events that wait for their tag, or for an earlier event's.
    waiting: int = 0
    bytes: int = 0
    tokens: int = 0
    # Changes whenever stored items are relabelled.
    revision: int = 0
    last_edit: int = 0
    # See `joining.JoinState`.
    tools: int = 0
    turn: int = 0
    pending: list[joining.Pending] = []
    rejected: list[int] = []
    # See `side_events.SideState`.
    own_head: int = 0
    shares: list[int] = []
    tally: Tally = msgspec.field(default_factory=Tally)
    follows: int = 0
    # The newest Keepline-Path of its events, whether or not that event has its item yet.
    path: str = ""
    # See `erasing.ErasureState`.
    erased: list[Erased] = []
    holds_erased: bool = False
    # While the session is being written anew: how many events it will have. It is not served with fewer.
    awaited: int = 0
    # See `membership.MemberState`.
    space: str = ""
    is_subagent: bool = False
    brief: int = 0
    quoted: list[str] = []

    @property
    def scope(self) -> Scope:
        return Scope(self.agent, self.session)

    @property
    def is_half_written(self) -> bool:
        """A copy of it was promised, and some of that copy's events have yet to come."""
        return self.head + self.waiting < self.awaited

    @property
    def may_be_served(self) -> bool:
        return self.head >= self.awaited and not self.holds_erased


def admit(ledger: Ledger, item: Item, log: SessionLog) -> tuple[Item, Edit | None]:
    """Make `item` the session's head. Returns it as it is to be stored, and the edit that it makes."""
    edit = None
    item = side_events.with_head_resolved(ledger, as_read_now(item, log))
    directive = item.reading.directive
    if not item.rejected and directive and directive.ref:
        try:
            ref = _checked_ref(item, directive.ref, log)
            edit = _edit_of(item, ref)
            if parse_steps(directive.ref):
                item = replace(item, reading=replace(item.reading, directive=replace(directive, ref=str(ref))))
        except KeeplineError as error:
            item = replace(item, refused=f"{item.reading.kind}: {error.message}")
    if REPLACES in item.headers and not item.refused:
        # Even a replacement that cannot be read takes the place, since the old text is no longer wanted.
        try:
            item = replace(item, replaces=_replaced_place(item, log))
            edit = Edit(item.position, "replace", item.replaces, item.replaces)
        except KeeplineError as error:
            item, edit = replace(item, refused=f"{REPLACES}: {error.message}"), None
    item = erasing.entered(ledger, side_events.entered(ledger, item), log)
    item, replaced_brief = membership.entered(ledger, item, log)
    if edit := edit or replaced_brief:
        ledger.last_edit = item.position
        if edit.kind == "rewind":
            joining.resume_from(ledger, edit.last, log)
    if item.rejected:
        ledger.rejected = [*ledger.rejected[1 - MAX_REJECTIONS_LISTED :], item.position]
    else:
        item = joining.joined(ledger, item, log)
    if item.position % SAVED_EVERY == 0 or (edit and edit.kind == "rewind"):
        item = replace(item, join_state=joining.saved_state(ledger))
    if item.reading.kind in ("rewind", "share"):
        item = replace(item, share_before=ledger.tally.shares[-1] if ledger.tally.shares else 0)
    ledger.head = item.position
    ledger.bytes += item.bytes
    ledger.tokens += item.tokens
    count(ledger.tally, item, edit, log)
    return replace(item, step=ledger.tally.activity.steps, turn=item.turn or 0), edit


def as_tagged(reading: Reading) -> Reading:
    """An item's reading as its tag gave it, without what `admit` joined."""
    return replace(reading, parts=tuple(replace(part, joined=None, call_at=0) for part in reading.parts))


def existing_ref(text: str, head: int, log: SessionLog) -> Ref:
    if numbers := parse_steps(text):
        return steps.events_of(log, head, numbers)
    ref = parse_ref(text, head)
    if ref.first < 1 or ref.last > head:
        have = f"its refs are 1 to {head}" if head else "it has no events"
        raise KeeplineError("not_found", f"ref {text} does not exist in this session; {have}")
    if ref.result is not None:
        results = len(result_indexes(log.item(ref.first)))
        if not 1 <= ref.result <= results:
            raise KeeplineError("not_found", f"ref {text} does not exist: event {ref.first} holds {results} results")
    return ref


def _checked_ref(item: Item, text: str, log: SessionLog) -> Ref:
    kind, head = item.reading.kind, item.position - 1
    if kind == "rewind" and text == "0":
        return Ref(0, 0)
    ref = existing_ref(text, head, log)
    if (numbers := parse_steps(text)) and not numbers.is_range and kind not in _TAKE_A_RANGE:
        # A rewind keeps the whole step. Anything else means what the model said in it.
        position = ref.last if kind == "rewind" else steps.span_of(log, head, numbers.first).said_at
        return Ref(position, position)
    if ref.is_range and kind not in _TAKE_A_RANGE:
        raise bad_request(f"the ref must name one event, not the range {text}")
    if kind in ("rewind", "drop") and ref.result is not None:
        raise bad_request(f"the ref must name a whole event, not the result {text}")
    return ref


def _replaced_place(item: Item, log: SessionLog) -> int:
    ref = existing_ref(item.headers[REPLACES], item.position - 1, log)
    old = log.item(ref.first)
    if ref != Ref(ref.first, ref.first) or old.replaces or {item.reading.kind, old.reading.kind} != {"message"}:
        raise bad_request("only a message can replace another, which it names by the first ref that it had")
    return ref.first


def _edit_of(item: Item, ref: Ref) -> Edit | None:
    kind = item.reading.kind
    if kind == "retract" or kind == "rewind" or kind == "drop":
        return Edit(item.position, kind, ref.first, ref.last, ref.result)
    return None

"""Keeping a tree up with its session's log."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from keepline.client.sync.carrying import GIVEN, OWING, Order
from keepline.client.sync.echoes import Gist, Label, gist_of, labels_of
from keepline.client.sync.fingerprints import Fingerprint, fingerprint_of
from keepline.client.sync.tree import DATES, MessageTree, Place, StoredMessage
from keepline.schemas import jsontext
from keepline.schemas.refs import Ref, parse_ref
from keepline.schemas.requests import Logged, State

LISTS = ("tools", "skills", "memory")

_OWN_ID = re.compile(
    rf"sync:(?P<digest>[0-9a-f]{{24}}|{DATES}):(?P<dates>[0-9a-f]{{24}}|)(?::(?P<label>[^:]+))?:[0-9]+"
)
_OWN_LIST_ID = re.compile(r"sync:(list-[0-9a-f]{24}):[0-9]+")
_READS_AT_ONCE = 16
_LIKE_NO_MESSAGE = Fingerprint("rejected")


class TreeReader:
    def __init__(
        self,
        state_from: Callable[[int, int | None], Awaitable[State]],
        read_raw: Callable[[str], Awaitable[bytes]],
    ) -> None:
        """`state_from` takes a position, and the sequence that its reply must reflect if that is not the last."""
        self._state_from = state_from
        self._read_raw = read_raw
        # For a writer whose messages are kept even if they cannot be read. It replaces another's rejected copy, once.
        self.renews_rejected = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.tree = MessageTree()
        # The sequence of the last message that the tree reflects, and the session's path by then.
        self.seq, self.path = 0, ""
        # From their ids where possible, since what is stored may have been redacted.
        self.list_names: dict[int, str] = {}
        # Of each event, by its position.
        self.seqs = [0]
        # Of all its events, on any branch.
        self.kinds: set[str] = set()
        self.retracts: list[Ref] = []
        # By their positions, the pins and unpins that no `sync` has merely repeated.
        self.pins: dict[int, Order] = {}
        # The last event of each branch that a `sync` has left without giving all its orders again.
        self.owed: list[int] = []
        self._newest: Logged | None = None
        # The messages that were published by hand since the last that a host would hold.
        self._by_hand: list[tuple[Place, Gist]] = []

    async def catch_up(self) -> None:
        after = None
        while True:
            state = await self._state_from(max(self.tree.head, 1), after)
            if self._newest is not None and state.events[:1] != [self._newest]:
                # The session was forgotten or written anew since it was last read.
                self._start_afresh()
                continue
            unread = state.events[self._newest is not None :]
            for start in range(0, len(unread), _READS_AT_ONCE):
                batch = unread[start : start + _READS_AT_ONCE]
                foreign = [event.ref for event in batch if _is_foreign_message(event)]
                bodies = dict(zip(foreign, await asyncio.gather(*map(self._read_raw, foreign)), strict=True))
                for event in batch:
                    self._note(event, bodies.get(event.ref))
                    self._newest = event
                    self.seqs.append(event.seq)
                    self.kinds.add(event.kind)
            if self.tree.head < int(state.head):
                continue
            # `seq` may be that of an event which has no ref yet. If it is no event at all, asking again shows that.
            if state.seq in (self.seqs[-1], self.seq, after):
                self.seq, self.path = state.seq, state.path
                return
            after = state.seq

    def _note_order(self, event: Logged) -> None:
        event_id = event.id or ""
        if event.names and event.kind == "retract":
            self.retracts.append(parse_ref(event.names, 0))
        elif event.names and not event_id.startswith("sync:"):
            self.pins[int(event.ref)] = event.kind, event.names
        if event_id.startswith(f"sync:{OWING}"):
            self.owed.append(int(event.ref) - 1)
        elif event_id.startswith(f"sync:{GIVEN}"):
            self.owed.clear()

    def _note(self, event: Logged, body: bytes | None) -> None:
        self._note_order(event)
        tree, own = self.tree, _OWN_ID.fullmatch(event.id or "")
        if body is not None:
            message = jsontext.loads_trusted(body)
            self._note_by_hand(event, fingerprint_of(message), gist_of(message))
        elif own and self.renews_rejected and event.rejected and event.replaces is None:
            self._note_message(event, _LIKE_NO_MESSAGE, Label(), False)
        elif own:
            label = Label.read(own["label"] or "") or Label()
            self._note_message(event, Fingerprint(own["digest"], own["dates"]), label, own["digest"] == DATES)
        elif event.rewinds_to is not None:
            tree.add(tree.after_event[int(event.rewinds_to)])
        elif gone := event.drops or event.replaces:
            tree.revise(*parse_ref(gone, 0)[:2], None)
        elif event.kind in LISTS and not event.rejected:
            if named := _OWN_LIST_ID.fullmatch(event.id or ""):
                self.list_names[int(event.ref)] = named[1]
            tree.add(tree.now._replace(lists={**tree.now.lists, event.kind: int(event.ref)}))
        elif event.names and event.kind != "retract":
            tree.add(tree.now._replace(pins=(*tree.now.pins, (event.kind, event.names))))
        else:
            tree.add(tree.now)

    def _note_message(self, event: Logged, fingerprint: Fingerprint, label: Label, aside: bool) -> Place | None:
        """None for one that takes an earlier message's place."""
        if event.replaces is None:
            return self.tree.append(fingerprint, label, aside, event.prompted)
        place = int(event.replaces)
        self.tree.revise(place, place, StoredMessage(int(event.ref), fingerprint, label, aside))
        return None

    def _note_by_hand(self, event: Logged, fingerprint: Fingerprint, gist: Gist) -> None:
        """A turn may come as several events, and only the last shows whether it is a recall round."""
        (alone,), run = labels_of([gist], from_history=True), self._by_hand
        if not (place := self._note_message(event, fingerprint, alone, _is_aside(event))):
            return
        if run and run[-1][0] is not place.parent:
            run.clear()
        run.append((place, gist))
        for (each, _), label in zip(run, labels_of([gist for _, gist in run], from_history=False), strict=True):
            if label != each.first.label:
                self.tree.set_label(each, label)
        if not (gist.is_turn or place.first.label.hidden):
            run.clear()


def _is_aside(event: Logged) -> bool:
    """A slot, a message with a stated origin, or what a child session starts with."""
    return bool(event.key or event.origin or (event.id or "").startswith("child/"))


def _is_foreign_message(event: Logged) -> bool:
    return event.kind == "message" and not event.rejected and not _OWN_ID.fullmatch(event.id or "")

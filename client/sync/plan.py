"""What must be published so that a session holds a host's history, and nothing that the host has taken out. No I/O.

A stored reply may have more than the host's copy of it: recall rounds, and thinking that the host does not send back.
Those may quote anything before them. So where an earlier message goes, they go too, and the host's copy takes over.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import NamedTuple

from msgspec import Struct

from keepline.client.sync.echoes import Label, labels_of, rest_of
from keepline.client.sync.fingerprints import Fingerprint
from keepline.client.sync.kept import match
from keepline.client.sync.matching import Handed, HandedPiece, History, Matching, Pair, StoredPiece
from keepline.client.sync.tree import DATES, MessageTree, Slot, StoredMessage

# A history may return to another branch. So many of those are compared with it, found by so many of its last pieces.
_BRANCHES_TRIED, _PIECES_TRIED = 3, 64


class Entry(NamedTuple):
    """A message that the session should hold."""

    # Its bytes, or the position of a stored copy.
    source: bytes | int
    fingerprint: Fingerprint
    label: Label
    # The indexes of the host's copy in its history.
    copy: range | None = None


class Copy(Struct, frozen=True, gc=False):
    """Where a history has a message of the session's branch."""

    ref: int
    # The indexes in the history. None if the host has no copy that can take its place, and empty if it needs none.
    span: range | None
    is_turn: bool
    # It has thinking that was made under a prompt of keepline's.
    thought_on_prompt: bool = False


@dataclass
class Plan:
    # The event from which the session goes on. Any but its newest takes a rewind.
    base: int
    # By the ref of the place that each takes.
    replacements: dict[int, Entry] = field(default_factory=dict)
    dropped: list[int] = field(default_factory=list)
    # Those refs of the two above that go only because they may quote something else that goes.
    spoiled: set[int] = field(default_factory=set)
    added: list[Entry] = field(default_factory=list)
    # The index in the history of the first message that is added.
    added_from: int = 0
    # Pieces of the history that the branch does not have, and the positions of messages that the history does not.
    unknown: list[HandedPiece] = field(default_factory=list)
    lacking: list[int] = field(default_factory=list)
    # System text that stays as it is stored, with the host's copy, which may have other dates.
    dated: list[tuple[StoredMessage, Handed]] = field(default_factory=list)
    # The dates of which the model was last told.
    dates: str = ""
    # Events that the history's own changes take, and whether it rests on turns that the history lacks.
    cost: int = 0
    keeps_more: bool = False
    # The branch as far as it stays, and those of its pieces that the history has.
    branch: Sequence[Slot] = ()
    paired: list[tuple[StoredPiece, HandedPiece]] = field(default_factory=list)
    # For a plan that was made from the end of a branch: the copies of the messages before that end.
    earlier_copies: Sequence[Copy] = ()

    def revisions(self) -> Iterator[tuple[int, int, Entry | None]]:
        """Each replacement, and each range that is dropped, in the order in which they must be published.

        What is spoiled goes first. If the publishing is cut short, the message that spoiled it is then still there, and
        the next plan comes to the same. Replacements come before drops, so that a call which waits for its result can
        move to its new message.
        """
        for is_spoiled in (True, False):
            yield from ((at, at, one) for at, one in self.replacements.items() if (at in self.spoiled) is is_spoiled)
            refs = sorted(at for at in self.dropped if (at in self.spoiled) is is_spoiled)
            starts = [n for n in range(len(refs)) if not n or refs[n - 1] + 1 != refs[n]]
            yield from ((refs[start], refs[end - 1], None) for start, end in pairwise([*starts, len(refs)]))

    def only_appends_to(self, tree: MessageTree) -> bool:
        return self.base == tree.head and not (self.replacements or self.dropped or self.keeps_more)


def entries_of(messages: Sequence[Handed], labels: Sequence[Label]) -> list[Entry]:
    return [Entry(one.body, one.fingerprint, label) for one, label in zip(messages, labels, strict=True)]


def plan_for(tree: MessageTree, history: History, has_other_tools: bool = False) -> Plan:
    """The plan that publishes least. Of equals, the one that stays on the current branch."""

    def cheapest(position: int, rewinds: int, branch: Sequence[Slot] | None = None) -> Plan:
        branch = tree.branch(position) if branch is None else branch
        matching = match(branch, history)
        whole = _Planner(branch, matching, history, position, has_other_tools, matching.pairs)
        start = _unbroken_start(matching.pairs)
        planner = whole
        if len(start) < len(matching.pairs):
            # A rewind also takes back what was published beside the history, so it wins a tie.
            planner = _Planner(branch, matching, history, position, has_other_tools, start)
            planner = min(planner, whole, key=lambda one: one.plan.cost if one.cut is None else one.plan.cost + 1)
        if planner.cut is None:
            planner.plan.cost += rewinds
            if rewinds:
                _revise_again(planner.plan, tree.branch(position), branch)
            return planner.plan
        before = branch[planner.cut - 1].place if planner.cut else tree.after_event[0].place
        # The branch had other drops and replacements then, so it is compared again as it was. But where messages are
        # kept that the history lacks, that would bring back those that the host has since removed.
        plan = cheapest(before.until, 1, branch[: planner.cut] if history.may_lack_messages else None)
        plan.unknown, plan.lacking = whole.plan.unknown, whole.plan.lacking
        return plan

    plan = cheapest(tree.head, 0)
    if plan.keeps_more:
        return plan
    others = (cheapest(until, 1) for until in islice(_other_branches(tree, history, plan), _BRANCHES_TRIED))
    return min([plan, *(other for other in others if not other.keeps_more)], key=lambda one: one.cost)


def plan_to_append(tree: MessageTree, branch: Sequence[Slot], history: History) -> Plan | None:
    """For the end of the current branch and of a history. None if the whole of them might have another plan."""
    matching = match(branch, history)
    planner = _Planner(branch, matching, history, tree.head, False, matching.pairs)
    plan = planner.plan
    is_plain = planner.cut is None and plan.only_appends_to(tree)
    return plan if is_plain and next(_other_branches(tree, history, plan), None) is None else None


def _revise_again(plan: Plan, then: Sequence[Slot], wanted: Sequence[Slot]) -> None:
    """Add the drops and replacements that a rewind undoes."""
    revised = {*plan.replacements, *plan.dropped}
    for old, new in zip(then, wanted, strict=True):
        if (shown := new.shown) is not old.shown and old.ref not in revised:
            if old.shown and (old.shown.label.hidden or (shown and old.shown.label.rests)):
                plan.spoiled.add(old.ref)
            if shown:
                plan.replacements[old.ref] = Entry(shown.position, shown.fingerprint, shown.label)
            else:
                plan.dropped.append(old.ref)


def _unbroken_start(pairs: Sequence[Pair]) -> Sequence[Pair]:
    handed = 0
    for n, pair in enumerate(pairs):
        if pair.stored != n or pair.handed != handed:
            # What is kept cannot be published again, since the history lacks it.
            return pairs if any(one.is_kept for one in pairs[n:]) else pairs[:n]
        if not pair.is_kept:
            handed += 1
    return pairs


def _other_branches(tree: MessageTree, history: History, plan: Plan) -> Iterator[int]:
    """The ends of those on which the newest of the messages to be added are stored already."""
    seen: set[int] = set()
    for piece in reversed(history.pieces[-_PIECES_TRIED:]):
        if piece.start < plan.added_from and not plan.replacements:
            return
        for place in islice(tree.newest_places(piece.names[0]), _BRANCHES_TRIED):
            seen = seen or {0, *(slot.ref for slot in tree.branch(tree.head))}
            if place.first.position not in seen:
                seen.add(place.first.position)
                until = place.until
                # Results of recall calls that the turn made come after it.
                while until < tree.head and (after := tree.after_event[until + 1].place).first.label.hidden:
                    if after.parent is not tree.after_event[until].place:
                        break
                    until = after.until
                yield until


class _Planner:
    """Goes along a branch, and keeps the `pairs` in their places for as long as what comes between them fits there."""

    def __init__(
        self,
        branch: Sequence[Slot],
        matching: Matching,
        history: History,
        position: int,
        has_other_tools: bool,
        pairs: Sequence[Pair],
    ) -> None:
        self.plan = plan = Plan(position, keeps_more=any(pair.is_kept for pair in pairs))
        self._branch, self._matching = branch, matching
        self._copies = {pair.handed: matching.stored[pair.stored] for pair in matching.pairs if not pair.is_kept}
        # The position of the oldest message that goes. With other tools a stranger may have come, who must not see what
        # was read of the last one's.
        self._removed_from = 0 if has_other_tools and not history.is_certain else position
        self._has_new_system = False
        stored, handed = self._keep(pairs)
        # The index in the branch from which it is left behind.
        self.cut = matching.stored[stored].start if stored < len(matching.stored) else None
        plan.branch = branch[: self.cut]
        if self._is_spoiled(matching.last_hidden):
            self._spoil(matching.last_hidden)
        self._settle_dates()
        plan.added = [entry for n in range(handed, len(matching.handed)) for entry in self._entries(n)]
        if plan.added and matching.summary:
            plan.added[0] = plan.added[0]._replace(label=plan.added[0].label._replace(summary=matching.summary))
        plan.added_from = matching.handed[handed].start if plan.added else len(history.messages)
        plan.cost += len(plan.added)
        paired = {pair.stored for pair in matching.pairs}
        plan.unknown = [piece for n, piece in enumerate(matching.handed) if n not in self._copies]
        lacking = (piece for n, piece in enumerate(matching.stored) if n not in paired)
        plan.lacking = [self._shown(at).position for piece in lacking for at in piece.shown]

    def _keep(self, pairs: Sequence[Pair]) -> tuple[int, int]:
        """Returns how many stored pieces, and how many handed ones, have been dealt with."""
        matching, stored, handed = self._matching, 0, 0
        for pair in pairs:
            if (pair.stored, pair.handed) != (stored, handed) and not self._fill_gap(stored, handed, pair):
                break
            stored, handed = pair.stored, pair.handed
            piece = matching.stored[stored]
            if pair.is_kept:
                self._spoil(piece.hidden if self._is_spoiled(piece.hidden) else [])
            elif self._settle(piece, handed):
                self.plan.paired.append((piece, matching.handed[handed]))
                handed += 1
            else:
                break
            stored += 1
        return stored, handed

    def _fill_gap(self, stored: int, handed: int, pair: Pair) -> bool:
        """Put the history's pieces before `pair` in place of the branch's. False if there are too few places."""
        pieces = self._matching.stored
        old = sorted(at for piece in pieces[stored : pair.stored] for at in (*piece.shown, *piece.hidden))
        new = [entry for n in range(handed, pair.handed) for entry in self._entries(n)]
        between = range(pieces[stored - 1].end if stored else 0, pieces[pair.stored].start)
        places = old if len(new) <= len(old) else sorted([*old, *(at for at in between if not self._branch[at].shown)])
        if len(new) > len(places):
            return False
        for n in range(stored, pair.stored):
            self._removed_from = min(self._removed_from, self._shown(pieces[n].shown[0]).position)
            self._has_new_system |= pieces[n].label.role in ("s", "")
        self._remove(old, dict(zip(places, new, strict=False)))
        self.plan.cost += len(new)
        if len(old) > len(new):
            # For the event that drops the rest.
            self.plan.cost += 1
        return True

    def _is_spoiled(self, hidden: Sequence[int]) -> bool:
        """Whether recall rounds were made after a message that goes."""
        return bool(hidden) and self._shown(hidden[-1]).position > self._removed_from

    def _settle(self, piece: StoredPiece, n: int) -> bool:
        """For a piece that both have. False if the host's copy must take over, and does not fit its places."""
        handed, stored = self._matching.handed[n], piece.last
        if handed.messages[0].fingerprint.dates:
            self.plan.dated.append((stored, handed.messages[0]))
        removed_from = self._removed_from
        if removed_from == self.plan.base or max(stored.position, self._shown(piece.end - 1).position) <= removed_from:
            return True
        is_own = handed.is_own_turn
        # A label without a role is an older release's, which says nothing of thinking.
        has_more = is_own and (
            not piece.label.role or (bool(piece.label.rests) and rest_of(handed.gists) not in piece.label.rests)
        )
        if not has_more and not self._is_spoiled(piece.hidden):
            return True
        if not is_own or (not has_more and handed.names[0] in piece.label.keys[:1]):
            self._spoil(piece.hidden)
            return True
        new, old = self._entries(n), sorted([*piece.shown, *piece.hidden])
        places = [at for at in old if at <= piece.shown[-1]][-len(new) :]
        if len(places) == len(new):
            self._spoil(old, dict(zip(places, new, strict=True)))
        return len(places) == len(new)

    def _settle_dates(self) -> None:
        """A note of new dates quotes the system text, and goes with it."""
        notes = [at for at, slot in enumerate(self._branch) if slot.shown and slot.shown.fingerprint.digest == DATES]
        if self._has_new_system:
            self._spoil(notes)
        elif notes:
            self.plan.dates = self._shown(notes[-1]).fingerprint.dates

    def _spoil(self, indexes: Sequence[int], instead: dict[int, Entry] | None = None) -> None:
        self._remove(indexes, instead)
        self.plan.spoiled.update(self._branch[at].ref for at in indexes)

    def _remove(self, indexes: Sequence[int], instead: dict[int, Entry] | None = None) -> None:
        instead = instead or {}
        self.plan.replacements |= {self._branch[at].ref: entry for at, entry in instead.items()}
        self.plan.dropped += [self._branch[at].ref for at in indexes if at not in instead]

    def _entries(self, n: int) -> list[Entry]:
        """The host's own copy of a piece, unless that only names items of which the session has the content."""
        piece = self._matching.handed[n]
        if n in self._copies and piece.has_reference:
            stored = map(self._shown, self._copies[n].shown)
            return [Entry(one.position, one.fingerprint, one.label, piece.span) for one in stored]
        entries = entries_of(piece.messages, labels_of(piece.gists, from_history=True))
        return [entry._replace(copy=range(at, at + 1)) for at, entry in enumerate(entries, piece.start)]

    def _shown(self, at: int) -> StoredMessage:
        shown = self._branch[at].shown
        assert shown is not None
        return shown

"""The retracts, pins and unpins that a message needs again when a `sync` gives it another ref. No I/O.

They can only follow the messages that they name, and the `sync` may be cut short before that. So the id of its rewind
says that orders are owed, and the id of its last event says that they are given. Until then, each `sync` also compares
its history with the branch that this rewind has left.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from keepline.client.sync.copies import copies_of
from keepline.client.sync.kept import match
from keepline.client.sync.matching import HandedPiece, History, StoredPiece
from keepline.client.sync.plan import Plan
from keepline.client.sync.tree import MessageTree, Slot
from keepline.schemas.refs import Ref

# The start of an event's name in its id.
OWING, GIVEN = "owing-", "given-"

# Its kind, and the ref that it names.
Order = tuple[str, str]


class Stored(NamedTuple):
    ref: int
    # Of the event that is shown under that ref. It is another for a replacement.
    position: int


class Move(NamedTuple):
    """One message of the history, as a branch that was left had it and as the plan has it."""

    # The last event of the branch that was left.
    source: int
    old: Stored
    new: Stored
    results: int

    @property
    def result_numbers(self) -> range:
        return range(1, self.results + 1)


def moves_of(
    tree: MessageTree, sources: Sequence[int], history: History, plan: Plan, replaced_at: Mapping[int, int], head: int
) -> list[Move]:
    """`head` is the newest event once the plan is carried out, and `replaced_at` has each replacement's position."""
    gone = {*plan.dropped, *plan.replacements}
    news = {
        at: [one for one in stored if one.ref not in gone] for at, stored in _by_index(plan.branch, plan.paired).items()
    }
    added = enumerate(plan.added, head - len(plan.added) + 1)
    for ref, entry in [*plan.replacements.items(), *added]:
        for at in entry.copy or ():
            news.setdefault(at, []).append(Stored(ref, replaced_at.get(ref, ref)))
    moves = []
    for source in sources:
        matching = match(branch := tree.branch(source), history)
        pairs = [
            (matching.stored[one.stored], matching.handed[one.handed]) for one in matching.pairs if not one.is_kept
        ]
        for at, olds in _by_index(branch, pairs).items():
            results = len(history.messages[at].gist.answers)
            moves += [Move(source, old, new, results) for new in news.get(at, ()) if new not in olds for old in olds]
    return moves


def retractions(moves: Sequence[Move], retracts: Sequence[Ref], quoting: set[tuple[int, int]]) -> list[Order]:
    """`quoting` has the ref and the number of each old result that is hidden for what it quotes."""
    results = quoting | {(ref.first, ref.result) for ref in retracts if ref.result}
    ranges = [ref for ref in retracts if ref.result is None]

    def is_retracted(message: Stored) -> bool:
        return any(ref.first <= at <= ref.last for ref in ranges for at in message)

    def refs(move: Move) -> Iterator[str]:
        old, new = move.old, move.new
        hidden = [n for n in move.result_numbers if (old.ref, n) in results and (new.ref, n) not in results]
        # A replacement's ref is also that of another message on other branches, so it can only be hidden whole.
        if is_retracted(old) or (hidden and new.ref != new.position):
            yield str(new.position)
        else:
            yield from (f"{new.ref}.{n}" for n in hidden)

    due = dict.fromkeys(ref for move in moves if not is_retracted(move.new) for ref in refs(move))
    return [("retract", ref) for ref in due]


def pins(given: Sequence[Order], kept: Sequence[Order], moves: Sequence[Move], plan: Plan, head: int) -> list[Order]:
    """Those of the `given` pins and unpins whose messages the history still has, unless the branch has `kept` them."""
    new_refs = {copy.ref: {copy.ref} for copy in copies_of(plan, head)}
    kept = [order for order in kept if int(order[1].partition(".")[0]) in new_refs]
    for move in moves:
        new_refs.setdefault(move.old.ref, set()).add(move.new.ref)
    due = []
    for kind, named in given:
        old_ref, dot, result = named.partition(".")
        due += [(kind, f"{ref}{dot}{result}") for ref in sorted(new_refs.get(int(old_ref), ()))]
    # A later order overrides an earlier one, so those that the branch has are given again once any is missing.
    shared = sum(takewhile(bool, (one == other for one, other in zip(due, kept, strict=False))))
    return due[shared:]


def _by_index(branch: Sequence[Slot], pairs: Sequence[tuple[StoredPiece, HandedPiece]]) -> dict[int, list[Stored]]:
    """If a turn comes back as more or fewer messages than it was stored as, each may hold any of those."""
    found: dict[int, list[Stored]] = {}
    for piece, handed in pairs:
        stored = [Stored(branch[at].ref, shown.position) for at in piece.shown if (shown := branch[at].shown)]
        span = handed.span
        found |= {at: [stored[at - span.start]] if len(stored) == len(span) else stored for at in span}
    return found
